"""Child processes that share what the parent has imported, and do not outlive it."""

import contextlib
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import psutil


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


def fork(work: Callable[[], None]) -> BaseProcess:
    parent = os.getpid()

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    def child() -> None:
        threading.Thread(target=exit_with_parent, daemon=True).start()
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    # A thread that has used OpenMP would leave its child waiting for a pool that was not copied.
    starter = threading.Thread(target=process.start)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        starter.start()
        starter.join()
    return process
