"""A running count of the trials' steps and returns, as words for the progress display."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic

SPEED_WINDOW_SECONDS = 30.0


@dataclass(slots=True)
class _Trial:
    first_steps: int
    steps: int
    episode_return: float | None = None
    status: str | None = None


class Tally:
    """`total_steps` is the sum over the trials."""

    def __init__(self, total_steps: int, trial_count: int) -> None:
        self.total_steps, self.trial_count = total_steps, trial_count
        self.trials: dict[str, _Trial] = {}
        self._opened_at = self._first_step_at = monotonic()
        self._recent: deque[tuple[float, int]] = deque()  # (time, steps gained by then)

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        # Only numbers are stored here, with no lock, so a slow terminal cannot slow training.
        known = self.trials.get(trial)
        if known is None:
            known = self.trials[trial] = _Trial(env_steps, env_steps)
            self.restart_clock_if_idle()
        known.steps = env_steps
        if episode_return is not None:
            known.episode_return = episode_return

    def end(self, trial: str, status: str) -> None:
        steps = self._steps_per_trial if status == "skipped" else 0
        self.trials.setdefault(trial, _Trial(steps, steps)).status = status

    def facts_now(self) -> list[str]:
        speed = self._recent_speed()
        left = [f"{_clock(self._steps_left() / speed)} left"] if speed else []
        return self._facts(speed) + left

    @property
    def _steps_per_trial(self) -> int:
        return self.total_steps // max(self.trial_count, 1)

    def _snapshot(self) -> list[_Trial]:
        return list(self.trials.values())

    def steps(self) -> int:
        return sum(trial.steps for trial in self._snapshot())

    def gained(self) -> int:
        return sum(max(0, trial.steps - trial.first_steps) for trial in self._snapshot())

    def restart_clock_if_idle(self) -> None:
        """Keep start-up and compilation out of the speed."""
        if self.gained() == 0:
            self._first_step_at = monotonic()

    def _recent_speed(self) -> float:
        now, gained, recent = monotonic(), self.gained(), self._recent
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
        return max(0, self.total_steps - self.steps() - never_to_come)

    def _facts(self, speed: float) -> list[str]:
        trials = self._snapshot()
        facts = (
            [f"{_short(self.steps())}/{_short(self.total_steps)} steps"] if self.total_steps else []
        )
        if self.trial_count > 1:
            statuses = [trial.status for trial in trials]
            done = statuses.count("finished") + statuses.count("skipped")
            failed = f", {statuses.count('failed')} failed" if "failed" in statuses else ""
            facts.append(f"{done}/{self.trial_count} done{failed}")
        latest = [trial.episode_return for trial in trials]
        if returns := [value for value in latest if value is not None and math.isfinite(value)]:
            mean = statistics.fmean(returns)
            facts.append(f"return {mean:.0f}" if 1e3 < abs(mean) < 1e7 else f"return {mean:.4g}")
        if speed > 0:
            facts.append(f"{_short(speed)}/s")
        return facts

    def last_line(self, raised: bool) -> str:
        statuses = {trial.status for trial in self._snapshot()}
        outcome = "stopped" if raised else "ended"
        if self.trial_count == 1 and len(statuses) == 1:
            outcome = statuses.pop() or outcome
        now = monotonic()
        facts = self._facts(self.gained() / max(now - self._first_step_at, 1e-9))
        return "  ".join([outcome, *facts, f"in {_clock(now - self._opened_at)}"])


def _short(number: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9)))).removeprefix("0:")
