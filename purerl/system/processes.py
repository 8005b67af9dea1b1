"""Child processes that share what the parent has imported, and do not outlive it."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch


def available_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def stop(process: BaseProcess) -> None:
    """Kill a child, and whatever it has started."""
    with contextlib.suppress(psutil.Error):
        if process.is_alive():
            for each in psutil.Process(process.pid).children(recursive=True):
                each.kill()
    process.kill()
    process.join()


def exit_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def can_fork() -> bool:
    """Whether a forked child could train, on any device.

    Even `torch.cuda.is_available()` keeps CUDA from starting in later forks, and leaves no public
    trace of that, so a child tries.
    """

    def train() -> None:
        if torch.cuda.device_count():
            torch.cuda.get_device_properties(0)
        _take_gradient()

    return not torch.cuda.is_initialized() and _works_in_fork(train)


def forks_can_take_gradients() -> bool:
    """Not once autograd has started its threads, as it does where torch knows of any GPU."""
    return _works_in_fork(_take_gradient)


def _take_gradient() -> None:
    torch.ones((), requires_grad=True).backward()


def _works_in_fork(work: Callable[[], None]) -> bool:
    def attempt() -> None:
        try:
            work()
        except Exception:
            sys.exit(1)

    child = fork(attempt)
    child.join()
    return child.exitcode == 0


def fork(work: Callable[..., None], *handles: Any) -> BaseProcess:
    parent = os.getpid()

    def child() -> None:
        exit_with(parent)
        work(*handles)

    process = multiprocessing.get_context("fork").Process(target=child)
    # A thread that has used OpenMP would leave its child waiting for a pool that was not copied.
    starter = threading.Thread(target=process.start)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        starter.start()
        starter.join()
    return process
