"""Ending a call to an environment that hangs, once the run should have stopped.

A thread looks at where the training thread is, so a healthy run's steps pay nothing.
"""

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from purerl.core.importing import without_collecting

NOBODY = -1
LOOK_SECONDS = 0.25
PATIENCE_SECONDS = 10.0
"""Or three times the longest call that did return, for a slow simulator."""
WARNING_SECONDS = 120.0
FROZEN_SECONDS = 30.0


class Hang(BaseException):
    """Raised inside the call, past the environment's own `except Exception`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


class Pulse(ctypes.Structure):
    """What a population shares with the process that started it."""

    _fields_ = (
        ("member", ctypes.c_int),  # Of the member whose own code is running, or NOBODY.
        ("stopping", ctypes.c_bool),  # A signal's handler cannot run while native code hangs.
        ("deadline", ctypes.c_double),  # The earliest member's, or 0.
        ("looked_at", ctypes.c_double),
    )

    def is_overdue(self) -> bool:
        return bool(self.stopping or 0 < self.deadline < time.monotonic())

    def is_frozen(self) -> bool:
        """Whether native code hangs while it holds the GIL, and so stops the watchdog too."""
        return self.is_overdue() and 0 < self.looked_at < time.monotonic() - FROZEN_SECONDS


@contextlib.contextmanager
def watching(
    pulse: Pulse,
    is_stopping: Callable[[], bool],
    warn: Callable[[], None],
    give_up: Callable[[Hang], None],
) -> Iterator[None]:
    """`give_up` runs on the watchdog's thread, if native code does not let `Hang` be raised."""
    trainer, done = threading.get_ident(), threading.Event()
    doomed: list[Any] = [None, 0.0]

    def interrupt(number: int, frame: FrameType | None) -> None:
        if doomed[0] is not None and doomed[0] is _call_to_environment(frame):
            raise Hang(doomed[1])

    def watch() -> None:
        call, since, patience, warned = None, 0.0, PATIENCE_SECONDS, False
        while not done.wait(LOOK_SECONDS):
            pulse.looked_at = now = time.monotonic()
            with without_collecting():  # A collection in there can deadlock Python 3.11.
                frame = sys._current_frames().get(trainer)
            current, frame = _call_to_environment(frame), None
            if current is None or current is not call:
                if call is not None and call is not doomed[0]:
                    patience = max(patience, 3 * (now - since))
                call, since, warned = current, now, False
            elif now - since > patience and (is_stopping() or pulse.is_overdue()):
                if call is not doomed[0]:
                    doomed[:] = call, now - since
                elif now - since > doomed[1] + PATIENCE_SECONDS / 2:
                    give_up(Hang(now - since))
                signal.pthread_kill(trainer, signal.SIGURG)
            elif now - since > WARNING_SECONDS and not warned:
                warned = True
                warn()

    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    before = signal.signal(signal.SIGURG, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        pulse.looked_at = 0
        signal.signal(signal.SIGURG, before)


def _call_to_environment(frame: FrameType | None) -> FrameType | None:
    """The outermost frame in `purerl.envs`. Each call has a frame of its own."""
    found = None
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("purerl.envs."):
            found = frame
        frame = frame.f_back
    return found
