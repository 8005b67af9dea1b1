"""Keeping the user's process-wide settings out of a run, and a run's out of the user's process.

The global generators, torch's defaults and the working folder belong to the whole process, so runs
in several threads take turns with them.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from purerl.core import generators
from purerl.core.paths import pinned, working_folder

TURN_SECONDS = 0.1


class _Turns:
    """First come, first served: a plain lock would go straight back to the thread that freed it."""

    def __init__(self) -> None:
        self.queue: deque[int] = deque()
        self.changed = threading.Condition()
        self.stack, self.began = contextlib.ExitStack(), 0.0

    def is_mine(self) -> bool:
        with self.changed:
            return bool(self.queue) and self.queue[0] == threading.get_ident()

    def take(self, folder: Path | None = None) -> None:
        with self.changed:
            self.queue.append(threading.get_ident())
            self.changed.wait_for(self.is_mine)
        self.stack.callback(generators.borrow())
        self.stack.enter_context(pinned(folder or working_folder()))
        self.stack.enter_context(_torch_defaults())
        self.began = time.monotonic()

    def leave(self) -> None:
        try:
            if self.is_mine():
                self.stack.close()
        finally:
            with self.changed:
                self.queue.remove(threading.get_ident())
                self.changed.notify_all()


_turns = _Turns()
if hasattr(os, "register_at_fork"):  # A child has none of the threads in its parent's queue.
    os.register_at_fork(after_in_child=lambda: _forget(_turns))
_inherited: list[contextlib.ExitStack] = []


def _forget(turns: _Turns) -> None:
    _inherited.append(turns.stack)  # Collecting it would undo the settings in the child.
    turns.__init__()  # type: ignore[misc]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Around each entry to purerl."""
    if _turns.is_mine():
        yield
        return
    try:
        _turns.take()
        yield
    finally:
        _turns.leave()


def let_others_run() -> None:
    """Between iterations: pass the turn on, if another thread has waited for it."""
    if len(_turns.queue) > 1 and time.monotonic() - _turns.began > TURN_SECONDS:
        pin, folder, threads = working_folder(), Path.cwd(), torch.get_num_threads()
        _turns.leave()
        _turns.take(pin)
        os.chdir(folder)
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _torch_defaults() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        _keep_float32(stack)
        yield


def _keep_float32(stack: contextlib.ExitStack) -> None:
    """cuDNN rounds to TF32 by default, and users turn the same on for matrix products.

    Torch has an older and a newer set of switches, and raises on reading the older if they differ.
    """
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    newer: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    for switch in newer:
        stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    matmul, convolution = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        convolution = cudnn.allow_tf32
    stack.callback(torch.set_float32_matmul_precision, matmul)
    stack.callback(setattr, cudnn, "allow_tf32", convolution)
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for switch in newer:
        switch.fp32_precision = "ieee"
