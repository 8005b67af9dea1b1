"""What the user sees while training: a live bar on a terminal, and plain lines elsewhere."""

import math
import os
import statistics
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Protocol, Self

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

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


@dataclass(slots=True)
class _Trial:
    first_steps: int
    steps: int
    episode_return: float | None = None
    status: str | None = None


class Display:
    """A `Listener` that writes to stderr. `total_steps` is the sum over the trials.

    The bar is one line that is wiped and written whole, with no redirection of streams and no
    hidden cursor, so nothing needs undoing in a forked child or after a kill. A child's copy of
    the display prints only notes.
    """

    def __init__(self, total_steps: int, trials: int = 1, quiet: bool = False) -> None:
        self._total_steps = total_steps
        self._trial_count = trials
        self._quiet = quiet
        self._console = Console(stderr=True, force_jupyter=False)
        self._on_terminal = (
            sys.stderr is not None
            and sys.stderr.isatty()
            and not (self._console.is_dumb_terminal or self._console.legacy_windows)
        )
        self._pid = os.getpid()
        self._live = False
        self._closed = threading.Event()
        self._phase = "starting"
        self._notes: set[str] = set()
        self._trials: dict[str, _Trial] = {}
        self._opened_at = self._first_step_at = monotonic()
        self._recent: deque[tuple[float, int]] = deque()  # (time, steps gained by then)

    def __enter__(self) -> Self:
        if not self._quiet:
            self._live = True
            self._show()
            threading.Thread(target=self._tick, name="progress", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        with _output_lock:
            if self._drawing:
                self._closed.set()
                if self._trials or exception[0] is None:
                    self._print(self._last_line(raised=exception[0] is not None))
                elif self._on_terminal:
                    self._write(CLEAR_LINE)
                self._live = False

    def expect(self, total_steps: int, trials: int, quiet: bool) -> None:
        """Take on work that was not yet known when the display opened."""
        with _output_lock:
            self._total_steps += total_steps
            self._trial_count += trials
            if quiet and self._drawing:
                self._write(CLEAR_LINE if self._on_terminal else "")
                self._closed.set()
                self._live = False

    def note(self, message: str) -> None:
        with _output_lock:
            if message not in self._notes:
                self._notes.add(message)
                self._print(message)
                if self._on_terminal:
                    self._show()

    def phase(self, name: str) -> None:
        with _output_lock:
            if name != self._phase:
                self._phase = name
                self._restart_clock_if_idle()
                self._show()

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        # Only numbers are stored here, with no lock, so a slow terminal cannot slow training.
        known = self._trials.get(trial)
        if known is None:
            known = self._trials[trial] = _Trial(env_steps, env_steps)
            self._restart_clock_if_idle()
        known.steps = env_steps
        if episode_return is not None:
            known.episode_return = episode_return

    def end(self, trial: str, status: str) -> None:
        steps = self._steps_per_trial if status == "skipped" else 0
        self._trials.setdefault(trial, _Trial(steps, steps)).status = status

    @property
    def _drawing(self) -> bool:
        return self._live and os.getpid() == self._pid

    @property
    def _steps_per_trial(self) -> int:
        return self._total_steps // max(self._trial_count, 1)

    def _snapshot(self) -> list[_Trial]:
        return list(self._trials.values())

    def _steps(self) -> int:
        return sum(trial.steps for trial in self._snapshot())

    def _gained(self) -> int:
        return sum(max(0, trial.steps - trial.first_steps) for trial in self._snapshot())

    def _restart_clock_if_idle(self) -> None:
        """Keep start-up and compilation out of the speed."""
        if self._gained() == 0:
            self._first_step_at = monotonic()

    def _recent_speed(self) -> float:
        now, gained, recent = monotonic(), self._gained(), self._recent
        if gained == 0:
            return 0.0
        if not recent:
            recent.append((self._first_step_at, 0))
        while len(recent) > 1 and recent[1][0] < now - SPEED_WINDOW_SECONDS:
            recent.popleft()
        if gained != recent[-1][1]:
            recent.append((now, gained))
        since, gained_then = recent[0]
        return (gained - gained_then) / max(now - since, 1e-9)

    def _steps_left(self) -> int:
        never_to_come = sum(
            max(0, self._steps_per_trial - trial.steps)
            for trial in self._snapshot()
            if trial.status in ("failed", "interrupted")
        )
        return max(0, self._total_steps - self._steps() - never_to_come)

    def _facts(self, speed: float) -> list[str]:
        trials = self._snapshot()
        facts = (
            [f"{_short(self._steps())}/{_short(self._total_steps)} steps"]
            if self._total_steps
            else []
        )
        if self._trial_count > 1:
            statuses = [trial.status for trial in trials]
            done = statuses.count("finished") + statuses.count("skipped")
            failed = f", {statuses.count('failed')} failed" if "failed" in statuses else ""
            facts.append(f"{done}/{self._trial_count} done{failed}")
        latest = [trial.episode_return for trial in trials]
        if returns := [value for value in latest if value is not None and math.isfinite(value)]:
            mean = statistics.fmean(returns)
            facts.append(f"return {mean:.0f}" if 1e3 < abs(mean) < 1e7 else f"return {mean:.4g}")
        if speed > 0:
            facts.append(f"{_short(speed)}/s")
        return facts

    def _last_line(self, raised: bool) -> str:
        statuses = {trial.status for trial in self._snapshot()}
        outcome = "stopped" if raised else "ended"
        if self._trial_count == 1 and len(statuses) == 1:
            outcome = statuses.pop() or outcome
        now = monotonic()
        facts = self._facts(self._gained() / max(now - self._first_step_at, 1e-9))
        return "  ".join([outcome, *facts, f"in {_clock(now - self._opened_at)}"])

    def _tick(self) -> None:
        while not self._closed.wait(REDRAW_SECONDS if self._on_terminal else LINE_SECONDS):
            self._show()

    def _show(self) -> None:
        with _output_lock:
            if not self._drawing:
                return
            speed = self._recent_speed()
            facts = self._facts(speed)
            if speed > 0:
                facts.append(f"{_clock(self._steps_left() / speed)} left")
            if self._on_terminal:
                self._write(CLEAR_LINE + self._bar("  ".join(facts)))
            else:
                self._print("  ".join([self._phase, *facts]))

    def _bar(self, facts: str) -> str:
        console = self._console
        # A line that fills the last column wraps on some terminals, and then cannot be wiped.
        width = console.width - 1
        line = Text.assemble((self._phase, "bold"), "  ")
        if len(line) + len(facts) + 12 > width:
            facts = facts.replace(" steps", "")
        # The bar gives way to the facts, in fives so that it does not jitter with them.
        room = min(30, (width - len(line) - len(facts) - 2) // 5 * 5)
        if room > 0:
            waiting = self._phase != "training" and self._gained() == 0
            bar = ProgressBar(self._total_steps or 1, self._steps(), width=room, pulse=waiting)
            drawn = Text.assemble(*((part.text, part.style or "") for part in console.render(bar)))
            drawn.align("left", room + 2)
            line += drawn
        line.append(facts)
        line.truncate(width, overflow="ellipsis")
        with console.capture() as capture:
            console.print(line, end="", soft_wrap=True)
        return capture.get()

    def _print(self, line: str) -> None:
        self._write(f"{CLEAR_LINE if self._live and self._on_terminal else ''}{line}\n")

    def _write(self, text: str) -> None:
        # Training outlives a closed pipe or terminal. RuntimeError is a write from a signal handler
        # that has interrupted another.
        with suppress(OSError, ValueError, RuntimeError):
            self._console.file.write(text)
            self._console.file.flush()


def _short(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9)))).removeprefix("0:")
