"""Keeping freed memory in the process while it trains."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

TRIM_THRESHOLD, MMAP_MAX = -1, -4  # glibc's numbers for these settings.


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc returns each large block to the system, and an update asks for the same blocks again.
    Faulting their pages back in took a fifth of an image network's update.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_MAX, 0)
    libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(MMAP_MAX, 65_536)
        libc.mallopt(TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
