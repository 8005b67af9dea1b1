"""Schedules: each maps a run's progress, from 0 to 1, to a factor on a number."""

import math
from collections.abc import Callable
from typing import NamedTuple


def constant(progress: float) -> float:
    return 1.0


def linear(progress: float) -> float:
    return 1.0 - progress


def cosine(progress: float) -> float:
    return 0.5 * (1.0 + math.cos(math.pi * progress))


SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": constant,
    "linear": linear,
    "cosine": cosine,
}


class Timeline(NamedTuple):
    """Progress as a straight line from (`first_step`, `first_progress`) to (`last_step`, 1)."""

    last_step: int
    first_step: int = 0
    first_progress: float = 0.0

    def progress(self, step: int) -> float:
        share = min(1.0, (step - self.first_step) / max(1, self.last_step - self.first_step))
        return self.first_progress + (1.0 - self.first_progress) * share

    def ending_at(self, last_step: int, *, now: int) -> "Timeline":
        """The line bent at step `now` towards a new end, so that no schedule jumps."""
        return self if last_step == self.last_step else Timeline(last_step, now, self.progress(now))
