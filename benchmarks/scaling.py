"""How a sweep's time and memory grow with its number of trials.

python benchmarks/scaling.py
"""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
from timing import time_training, warm_up


def memory_of_children():
    """Proportional set sizes, which count a page that processes share once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def main():
    print("| Trials | Whole command | Peak memory |\n|---|---|---|")
    for count in (16, 160):
        overrides, peak = f"-m seed=range({count}) total_steps=3e4", 0
        warm_up(f"-m seed=range({min(count, 32)})")
        with ThreadPoolExecutor() as pool:
            sweep = pool.submit(time_training, overrides)
            while not wait([sweep], 0.5).done:
                peak = max(peak, memory_of_children())
        print(f"| {count} | {sweep.result().seconds:.1f} s | {peak / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
