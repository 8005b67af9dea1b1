"""Signals as a request to stop between iterations."""

import signal
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any, Self


def stop_signals() -> list[int]:
    """Ctrl-C, SIGTERM, and a scheduler's warning of pre-emption if the process listens for one."""
    warnings = [
        number for number in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(number))
    ]
    return [signal.SIGINT, signal.SIGTERM, *warnings]


class StopRequest:
    """While it is entered, signals are only noted. A second Ctrl-C interrupts at once."""

    def __init__(self, signals: Sequence[int] | None = None) -> None:
        self.received: list[int] = []
        self._signals = stop_signals() if signals is None else signals
        self._previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self.received)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in self._signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pass_on(self) -> None:
        """Let the signals have their usual effect, now that everything is saved."""
        for number in self.received:
            if callable(handler := self._previous[number]):
                handler(number, None)
            elif number == signal.SIGINT:
                raise KeyboardInterrupt
            else:
                raise SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
