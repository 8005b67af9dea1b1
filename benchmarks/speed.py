"""Time each workload beside its peers, and print the table.

    python benchmarks/speed.py [WORKLOAD ...] [--rounds N] [--peers FOLDER] [--chart FILE]

The peers are installed, the first time, in a virtual environment of their own. Keep the machine
quiet. Its speed drifts, so the sides take turns, and a figure is the median of the rounds.
"""

import argparse
import functools
import json
import os
import tempfile
from pathlib import Path
from statistics import median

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
def peer_figure(python, peer, workload, turn):
    """Steps a second with its better thread count, or else seconds for the whole command.

    The two sweeps share a turn's figure.
    """
    command = [python, HERE / "peers.py", peer, workload]
    if workload in WHOLE_COMMAND:
        return timed(command)[0]
    threads = {"1", str(os.cpu_count())} if peer.startswith("sb3") else {"1"}
    return max(
        json.loads(timed([*command, count])[1].splitlines()[-1])["steps_per_second"]
        for count in threads
    )


def one_round(python, name, turn):
    """purerl's figure, its ratio to the fastest peer, and each peer's figure."""
    overrides, peers = WORKLOADS[name]
    timing, whole = time_training(overrides), name[0] in WHOLE_COMMAND
    theirs = [peer_figure(python, peer, name[0] if whole else name, turn) for peer in peers]
    if whole:
        return timing.seconds, min(theirs) / timing.seconds, *theirs
    return timing.steps_per_second, timing.steps_per_second / max(theirs), *theirs


def compare(python, name, rounds):
    """Print a workload's row, and return how many times faster than the fastest peer purerl is."""
    overrides, peers = WORKLOADS[name]
    warm_up(overrides)
    ours, ratios, *theirs = zip(*(one_round(python, name, k) for k in range(rounds)), strict=True)
    form = "{:,.1f} s" if name[0] in WHOLE_COMMAND else "{:,.0f}/s"
    others = (f"{peer} {form.format(median(own))}" for peer, own in zip(peers, theirs, strict=True))
    cells = [name, form.format(median(ours)), ", ".join(others), f"{median(ratios):.2f}x"]
    print(f"| {' | '.join(cells)} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)
    return median(ratios)


def cold_start():
    with tempfile.TemporaryDirectory() as empty:
        return time_training(WORKLOADS["I"][0], PURERL_CACHE=empty).seconds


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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    python = peers_python(options.peers)
    print("| Workload | purerl | Peers | Ratio | Range |\n|---|---|---|---|---|")
    ratios = {name: compare(python, name, options.rounds) for name in options.workloads}
    if "I" in ratios:
        seconds = median(cold_start() for _ in range(options.rounds))
        print(f"| I, empty cache | {seconds:.1f} s | | | |")
    if options.chart:
        chart(ratios, options.chart)


if __name__ == "__main__":
    main()
