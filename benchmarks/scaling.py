"""How time and memory grow with a sweep's trials, and with a run's length.

python benchmarks/scaling.py
"""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
from timing import time_training, warm_up

RUNS = {
    "A": ("env.backend=gymnasium", 100_000),
    "SAC, replay of 10,000": ("experiment=sac/pendulum algo.replay_size=1e4", 20_000),
}
BUSY = "eval.episodes=2 eval.every=1e4 checkpoint.every=1e4"


def memory_of_children():
    """Proportional set sizes, which count a page that processes share once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def measure(overrides):
    """The whole command's seconds, and its peak memory."""
    peak = 0
    with ThreadPoolExecutor() as pool:
        job = pool.submit(time_training, overrides)
        while not wait([job], 0.2).done:
            peak = max(peak, memory_of_children())
    return f"{job.result().seconds:.1f} s | {peak / 1e6:,.0f} MB"


def main():
    print("| Work | Size | Whole command | Peak memory |\n|---|---|---|---|")
    for count in (16, 160):
        warm_up(f"-m seed=range({min(count, 32)})")
        result = measure(f"-m seed=range({count}) total_steps=3e4")
        print(f"| A sweep of E, 30,000 steps a trial | {count} trials | {result} |", flush=True)
    for name, (overrides, usual) in RUNS.items():
        warm_up(overrides)
        for steps in (usual, 10 * usual):
            result = measure(f"{overrides} {BUSY} total_steps={steps}")
            print(f"| {name} | {steps:,} steps | {result} |", flush=True)


if __name__ == "__main__":
    main()
