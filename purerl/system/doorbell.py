"""A signal between processes that takes under a microsecond, where a pipe takes tens."""

import multiprocessing
import time
from collections.abc import Callable

SPIN_SECONDS = 0.001
MOST_SKIPPED = 256
CHECK_SECONDS = 0.1


class Doorbell:
    """A semaphore in shared memory, for one process and its fork. It also orders their writes.

    Waking a process takes about as long as a simulator's step, so a wait spins first. That is
    wasted while the other process has no core, so after spins that fail, more and more are skipped.
    """

    def __init__(self) -> None:
        semaphore = multiprocessing.get_context("fork").Semaphore(0)
        self.ring, self._take = semaphore.release, semaphore.acquire
        self._skips = self._backoff = 0

    def wait(self, *, spin: bool = True, may_ring: Callable[[], bool] | None = None) -> bool:
        """Returns false if it has not rung, and no longer `may_ring`."""
        take = self._take
        if take(False):
            return True
        if spin and self._skips:
            self._skips -= 1
        elif spin:
            deadline = time.perf_counter() + SPIN_SECONDS
            while time.perf_counter() < deadline:
                if take(False):
                    self._backoff = max(0, self._backoff - 1)
                    return True
            self._skips = self._backoff
            self._backoff = min(2 * self._backoff + 1, MOST_SKIPPED)
        while not take(True, may_ring and CHECK_SECONDS):
            if may_ring and not may_ring():
                return take(False)
        return True
