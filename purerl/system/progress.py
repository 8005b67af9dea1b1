"""What the user sees while training: a live bar on a terminal, and plain lines elsewhere."""

import math
import os
import sys
import threading
from collections import deque
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from types import SimpleNamespace
from typing import Any, Protocol, Self

REDRAW_SECONDS = 0.2
LINE_SECONDS = 10.0
SPEED_WINDOW_SECONDS = 30.0
CLEAR_LINE = "\r\x1b[2K"

# Held for all drawing, and across a fork: a child never starts while another thread is inside
# rich or stderr, whose locks would stay held in it for ever.
_output_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_output_lock.acquire,
        after_in_parent=_output_lock.release,
        after_in_child=_output_lock.release,
    )


class Listener(Protocol):
    """Whoever follows the progress of training."""

    def note(self, message: str) -> None:
        """Something the user should read."""

    def phase(self, name: str) -> None:
        """The work is now `starting`, `compiling` or `training`."""

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        """A trial has taken `env_steps` in all. The first call gives its starting point."""

    def end(self, trial: str, status: str) -> None:
        """A trial is `finished`, `failed`, `interrupted` or `skipped`."""


class Display:
    """A `Listener` that writes to stderr. `total_steps` is the sum over the trials.

    A forked child's copy of the display prints only notes.
    """

    def __init__(self, total_steps: int, trials: int = 1, quiet: bool = False) -> None:
        self._total_steps, self._trials, self._quiet = total_steps, trials, quiet
        self._first_steps: dict[str, int] = {}
        self._steps: dict[str, int] = {}
        self._returns: dict[str, float] = {}
        self._statuses: dict[str, str] = {}
        self._notes: set[str] = set()
        self._phase, self._opened_at = "starting", monotonic()
        self._began_at = self._opened_at
        self._recent: deque[tuple[float, int]] = deque()  # The time, and the steps gained by then.
        self._drawn_by: int | None = None  # The id of a process.
        self._closed = threading.Event()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if not self._quiet:
            self._drawn_by, self._bar = os.getpid(), _bar_if_on_terminal()
            self._show()
            threading.Thread(target=self._tick, name="progress", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        raised, statuses = exception[0] is not None, list(self._statuses.values())
        if self._close() and (self._steps or not raised):
            outcome = "stopped" if raised else "ended"
            outcome = statuses[0] if self._trials == len(statuses) == 1 else outcome
            speed = self._gained() / max(monotonic() - self._began_at, 1e-9)
            took = f"in {_clock(monotonic() - self._opened_at)}"
            self._print("  ".join([outcome, *self._facts(speed), took]))

    def expect(self, total_steps: int, trials: int, quiet: bool) -> None:
        """Take on work that was not yet known when the display opened."""
        self._total_steps += total_steps
        self._trials += trials
        if quiet:
            self._close()

    def note(self, message: str) -> None:
        with _output_lock:
            if message not in self._notes:
                self._notes.add(message)
                self._print(message)
                if self._bar:
                    self._show()

    def phase(self, name: str) -> None:
        if name != self._phase:
            self._phase = name
            self._restart_clock_if_idle()
            self._show()

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        # Only numbers are stored here, with no lock, so a slow terminal cannot slow training.
        if trial not in self._steps:
            self._first_steps[trial] = env_steps
            self._restart_clock_if_idle()
        self._steps[trial] = env_steps
        if episode_return is not None:
            self._returns[trial] = episode_return

    def end(self, trial: str, status: str) -> None:
        self._statuses[trial] = status
        if trial not in self._steps:
            self.advance(trial, self._steps_per_trial() if status == "skipped" else 0, None)

    def _tick(self) -> None:
        while not self._closed.wait(REDRAW_SECONDS if self._bar else LINE_SECONDS):
            self._show()

    def _show(self) -> None:
        with _output_lock:
            if self._drawn_by != os.getpid():
                return
            speed = self._recent_speed()
            left = [f"{_clock(self._steps_left() / speed)} left"] if speed else []
            facts = [*self._facts(speed), *left]
            if self._bar:
                waiting = self._phase != "training" and not self._gained()
                total = None if waiting else self._total_steps
                self._bar.show(self._phase, sum(self._steps.values()), total, facts)
            else:
                self._print("  ".join([self._phase, *facts]))

    def _close(self) -> bool:
        """Returns whether this process was drawing."""
        with _output_lock:
            if self._drawn_by != os.getpid():
                return False
            self._closed.set()
            if self._bar:
                self._bar.stop()
            self._drawn_by = self._bar = None
            return True

    def _print(self, line: str) -> None:
        _write(f"{CLEAR_LINE if self._bar else ''}{line}\n")

    def _facts(self, speed: float) -> list[str]:
        facts, statuses = [], list(self._statuses.values())
        if self._total_steps:
            facts.append(f"{_short(sum(self._steps.values()))}/{_short(self._total_steps)} steps")
        if self._trials > 1:
            done = statuses.count("finished") + statuses.count("skipped")
            failed = f", {statuses.count('failed')} failed" if "failed" in statuses else ""
            facts.append(f"{done}/{self._trials} done{failed}")
        if returns := list(filter(math.isfinite, self._returns.copy().values())):
            mean = sum(returns) / len(returns)
            facts.append(f"return {mean:.0f}" if 1e3 < abs(mean) < 1e7 else f"return {mean:.4g}")
        return [*facts, f"{_short(speed)}/s"] if speed else facts

    def _steps_per_trial(self) -> int:
        return self._total_steps // max(self._trials, 1)

    def _steps_left(self) -> int:
        cut = [k for k, end in self._statuses.copy().items() if end in ("failed", "interrupted")]
        never = sum(max(0, self._steps_per_trial() - self._steps.get(trial, 0)) for trial in cut)
        return max(0, self._total_steps - sum(self._steps.values()) - never)

    def _gained(self) -> int:
        return sum(max(0, n - self._first_steps[trial]) for trial, n in self._steps.copy().items())

    def _restart_clock_if_idle(self) -> None:
        """Keep start-up and compilation out of the speed."""
        if not self._gained():
            self._began_at = monotonic()

    def _recent_speed(self) -> float:
        """Not rich's estimate, which has none if an iteration takes longer than its window."""
        now, gained, recent = monotonic(), self._gained(), self._recent
        if not gained:
            return 0.0
        while len(recent) > 1 and recent[1][0] < now - SPEED_WINDOW_SECONDS:
            recent.popleft()
        if not recent:
            recent.append((self._began_at, 0))
        if gained != recent[-1][1]:
            recent.append((now, gained))
        return max(0, gained - recent[0][1]) / max(now - recent[0][0], 1e-9)


def _bar_if_on_terminal() -> Any:
    if not (sys.stderr and sys.stderr.isatty()):
        return None
    from purerl.system.bar import Bar  # Only a terminal waits for this import.

    bar = Bar(SimpleNamespace(write=_write, flush=lambda: None, encoding=sys.stderr.encoding))
    return bar if bar.console.is_interactive else None


def _write(text: str) -> None:
    # Training outlives a closed pipe or terminal. RuntimeError is a write from a signal handler
    # that has interrupted another.
    with _output_lock, suppress(OSError, ValueError, RuntimeError):
        if sys.stderr:
            sys.stderr.write(text)
            sys.stderr.flush()


def _short(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9)))).removeprefix("0:")
