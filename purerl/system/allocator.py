"""Keeping freed memory in the process.

glibc returns each large block to the system, and an update asks for the same blocks again. Faulting
their pages back in takes a fifth of an image network's update.
"""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_MAX = -1, -4  # glibc's numbers for these settings.


def keep_freed_memory() -> None:
    """Only for a process of purerl's own: glibc cannot be set back to how it was."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(MMAP_MAX, 0)
        libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)
