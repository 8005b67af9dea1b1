"""Time each workload beside its peers, and print the table.

    python benchmarks/speed.py [WORKLOAD ...] [--rounds N] [--peers FOLDER] [--chart FILE]
                               [--one-core] [--only [PEER ...]] [--set OVERRIDES]

The peers are installed, the first time, in a virtual environment of their own. RLtools also needs
a C++ compiler, and `micromamba` to fetch OpenBLAS. Keep the machine quiet. Its speed drifts, so the
sides take turns, and a figure is the median of the rounds.
"""

import argparse
import contextlib
import functools
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from timing import HERE, install_openblas, on_cores, peers_python, time_training, timed, warm_up
from workloads import WORKLOADS

from purerl.system.processes import available_cores

LABELS = {
    "A": "PPO, CartPole",
    "B": "A2C, CartPole",
    "C": "PPO, Hopper",
    "D": "SAC, Hopper",
    "D-walker": "SAC, Walker2d",
    "E": "PPO, tensor environment",
    "F": "The same, 16 seeds",
    "G-tensor": "Sweep, tensor environment",
    "G-gymnasium": "Sweep, Gymnasium",
    "H-memory": "PPO with memory",
    "H-images": "PPO on images",
    "I": "Start-up, warm cache",
    "J": "PPO, native Pendulum",
    "K": "SAC, native Pendulum",
    "L": "PPO, 8 Hoppers",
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
    threads = {"1", str(available_cores())} if peer.startswith("sb3") else {"1"}
    return max(
        json.loads(timed([*command, count])[1].splitlines()[-1])["steps_per_second"]
        for count in threads
    )


def our_figure(name, overrides):
    timing = time_training(f"{WORKLOADS[name][0]} {overrides}")
    return timing.seconds if name[0] in WHOLE_COMMAND else timing.steps_per_second


def compare(python, name, options):
    """Print a workload's rows, and return purerl's ratio to the fastest peer, and that peer."""
    whole = name[0] in WHOLE_COMMAND
    peers = [peer for peer in WORKLOADS[name][1] if options.only is None or peer in options.only]
    rows = {name: contextlib.nullcontext}
    if options.one_core:
        rows[f"{name}, one core"] = functools.partial(on_cores, 1)
    for cores in rows.values():
        with cores():
            warm_up(f"{WORKLOADS[name][0]} {options.set}")
    figures = defaultdict(list)
    for turn in range(options.rounds):
        for row, cores in rows.items():
            with cores():
                figures[row].append(our_figure(name, options.set))
        for peer in peers:
            figures[peer].append(peer_figure(python, peer, name[0] if whole else name, turn))

    def shown(side):
        return ("{:,.1f} s" if whole else "{:,.0f}/s").format(median(figures[side]))

    def report(row, rivals):
        rounds = zip(*(figures[side] for side in (row, *rivals)), strict=True)
        ratios = [min(rest) / own if whole else own / max(rest) for own, *rest in rounds]
        cells = [row, shown(row), ", ".join(f"{side} {shown(side)}" for side in rivals)]
        cells += [f"{median(ratios):.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        return median(ratios)

    ratios = [report(row, peers) for row in rows if peers]
    if options.one_core:
        report(name, list(rows)[1:])
    elif not peers:
        print(f"| {name} | {shown(name)} | | | |", flush=True)
    fastest = (min if whole else max)(peers, key=lambda peer: median(figures[peer]), default="")
    return ratios[0] if ratios else float("nan"), fastest


def cold_start():
    with tempfile.TemporaryDirectory() as empty:
        return time_training(WORKLOADS["I"][0], PURERL_CACHE=empty).seconds


def chart(ratios, path):
    """ratios: for each workload, how many times faster purerl is than which peer."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 4.6), layout="constrained").add_subplot()
    lengths = [ratio for ratio, _ in ratios.values()]
    bars = axes.barh([LABELS[name] for name in ratios], lengths, color="#2a6f97")
    axes.bar_label(bars, [f"{ratio:.1f}x {peer}" for ratio, peer in ratios.values()], padding=3)
    axes.set_xmargin(0.25)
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
    parser.add_argument("--one-core", action="store_true", help="also time purerl on one core")
    parser.add_argument("--only", nargs="*", help="time only these peers")
    parser.add_argument("--set", default="", help="more overrides, for purerl's side alone")
    options = parser.parse_args()
    python = peers_python(options.peers)
    if options.only is None or "rltools" in options.only:
        install_openblas(options.peers)
    print("| Workload | purerl | Peers | Ratio | Range |\n|---|---|---|---|---|")
    ratios = {name: compare(python, name, options) for name in options.workloads}
    if "I" in ratios and options.only is None:
        seconds = median(cold_start() for _ in range(options.rounds))
        print(f"| I, empty cache | {seconds:.1f} s | | | |")
    if options.chart:
        chart(ratios, options.chart)


if __name__ == "__main__":
    main()
