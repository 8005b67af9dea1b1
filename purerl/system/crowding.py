"""Keeping a run on several threads from crawling when other programs want the same cores.

OpenMP's threads wait for one another by spinning, which is fastest while each has a core. Once they
do not, each wait burns a time slice, and two SAC runs side by side are seventy times slower. Taking
threads away would change the run's rounding. But GNU OpenMP stops spinning while it manages more
threads than there are cores, so a team of idle ones is kept for as long as the crowding lasts.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

THREADS = Path("/proc/self/task")
CHECK_SECONDS = 0.2
MOST_SECONDS_QUEUED = 0.04


@contextlib.contextmanager
def yielding_when_crowded() -> Iterator[None]:
    if torch.get_num_threads() == 1 or not THREADS.is_dir():
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(done,), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(done: threading.Event) -> None:
    def hold_idle_team() -> None:  # A team ends with the thread that made it.
        torch_library, nothing = ctypes.CDLL(torch._C.__file__), ctypes.CDLL(None).getpid
        torch_library.GOMP_parallel(nothing, None, (os.cpu_count() or 1) + 1, 0)
        while _is_crowded(done):
            pass

    while not done.is_set():
        if _is_crowded(done):
            holder = threading.Thread(target=hold_idle_team, daemon=True)
            holder.start()
            holder.join()


def _is_crowded(done: threading.Event) -> bool:
    before = _seconds_queued()
    return not done.wait(CHECK_SECONDS) and _seconds_queued() - before > MOST_SECONDS_QUEUED


def _seconds_queued() -> float:
    """How long this process's threads have been ready to run, and had no core."""
    nanoseconds = 0
    for thread in THREADS.iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
