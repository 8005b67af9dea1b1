"""How much memory a run may count on."""

import functools
from pathlib import Path

import psutil
import torch

from purerl.core.errors import PurerlError, first_line
from purerl.system.processes import ask_fork

USABLE_SHARE = 0.85


def usable_memory(device: str = "cpu") -> int:
    if device != "cpu":
        return int(USABLE_SHARE * _gpu_memory(device))
    limits = [psutil.virtual_memory().total]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return int(USABLE_SHARE * min(limits))


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


@functools.cache
def _gpu_memory(device: str) -> int:
    """Asked in a child, which keeps this process fit to fork. If it is not, nothing is lost."""

    def total() -> int:
        return int(torch.cuda.get_device_properties(device).total_memory)

    try:
        return total() if torch.cuda.is_initialized() else ask_fork(total) or total()
    except Exception as error:
        raise PurerlError(
            f"CUDA did not start on {device} ({first_line(error)}). Check its driver, or use "
            "device=cpu."
        ) from None
