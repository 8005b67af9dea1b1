"""Time each workload beside its peers, and print the table.

    python benchmarks/speed.py [WORKLOAD ...] [--peers FOLDER] [--chart FILE]

The peers are installed, the first time, in a virtual environment of their own. Keep the machine
quiet.
"""

import argparse
import functools
import json
import os
import tempfile
from pathlib import Path

from timing import HERE, peers_python, time_training, timed, warm_up
from workloads import WORKLOADS

LABELS = {
    "A": "PPO, CartPole",
    "B": "A2C, CartPole",
    "C": "PPO, Hopper",
    "D": "SAC, Hopper",
    "E": "PPO, tensor environment",
    "F": "The same, 16 seeds",
    "G-tensor": "Sweep, tensor environment",
    "G-gymnasium": "Sweep, Gymnasium",
    "H-memory": "PPO with memory",
    "H-images": "PPO on images",
    "I": "Start-up, warm cache",
}
WHOLE_COMMAND = ("G", "I")


@functools.cache
def peer_figure(python, peer, workload):
    """Steps a second with its better thread count, or else seconds for the whole command."""
    command = [python, HERE / "peers.py", peer, workload]
    if workload in WHOLE_COMMAND:
        return timed(command)[0]
    threads = {"1", str(os.cpu_count())} if peer.startswith("sb3") else {"1"}
    return max(
        json.loads(timed([*command, count])[1].splitlines()[-1])["steps_per_second"]
        for count in threads
    )


def compare(python, name):
    """Print a workload's row, and return how many times faster than the fastest peer purerl is."""
    overrides, peers = WORKLOADS[name]
    warm_up(overrides)
    timing, whole = time_training(overrides), name[0] in WHOLE_COMMAND
    theirs = {peer: peer_figure(python, peer, name[0] if whole else name) for peer in peers}
    ours = timing.seconds if whole else timing.steps_per_second
    ratio = min(theirs.values()) / ours if whole else ours / max(theirs.values())
    form = "{:,.1f} s" if whole else "{:,.0f}/s"
    others = ", ".join(f"{peer} {form.format(figure)}" for peer, figure in theirs.items())
    print(f"| {name} | {form.format(ours)} | {others} | {ratio:.2f}x |", flush=True)
    return ratio


def chart(ratios, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.4), layout="constrained").add_subplot()
    axes.bar_label(
        axes.barh([LABELS[name] for name in ratios], list(ratios.values()), color="#2a6f97"),
        fmt="%.1fx",
        padding=3,
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Speed as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    python = peers_python(options.peers)
    print("| Workload | purerl | Peers | Ratio |\n|---|---|---|---|")
    ratios = {name: compare(python, name) for name in options.workloads}
    if "I" in ratios:
        with tempfile.TemporaryDirectory() as empty:
            print(
                "| I, empty cache | "
                f"{time_training(WORKLOADS['I'][0], PURERL_CACHE=empty).seconds:.1f} s | | |"
            )
    if options.chart:
        chart(ratios, options.chart)


if __name__ == "__main__":
    main()
