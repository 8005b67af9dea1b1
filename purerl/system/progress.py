"""What the user sees while training: a live bar on a terminal, and plain lines elsewhere."""

import os
import sys
import threading
from contextlib import suppress
from typing import Protocol, Self

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from purerl.system.tally import Tally

REDRAW_SECONDS = 0.2
LINE_SECONDS = 10.0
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

    The bar is one line that is wiped and written whole, with no redirection of streams and no
    hidden cursor, so nothing needs undoing in a forked child or after a kill. A child's copy of
    the display prints only notes.
    """

    def __init__(self, total_steps: int, trials: int = 1, quiet: bool = False) -> None:
        self._tally = Tally(total_steps, trials)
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
                if self._tally.trials or exception[0] is None:
                    self._print(self._tally.last_line(raised=exception[0] is not None))
                elif self._on_terminal:
                    self._write(CLEAR_LINE)
                self._live = False

    def expect(self, total_steps: int, trials: int, quiet: bool) -> None:
        """Take on work that was not yet known when the display opened."""
        with _output_lock:
            self._tally.total_steps += total_steps
            self._tally.trial_count += trials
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
                self._tally.restart_clock_if_idle()
                self._show()

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        self._tally.advance(trial, env_steps, episode_return)

    def end(self, trial: str, status: str) -> None:
        self._tally.end(trial, status)

    @property
    def _drawing(self) -> bool:
        return self._live and os.getpid() == self._pid

    def _tick(self) -> None:
        while not self._closed.wait(REDRAW_SECONDS if self._on_terminal else LINE_SECONDS):
            self._show()

    def _show(self) -> None:
        with _output_lock:
            if not self._drawing:
                return
            facts = self._tally.facts_now()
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
            waiting = self._phase != "training" and self._tally.gained() == 0
            bar = ProgressBar(
                self._tally.total_steps or 1, self._tally.steps(), width=room, pulse=waiting
            )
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
