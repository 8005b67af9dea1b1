"""Refusing a run that cannot fit or end, before anything large is allocated."""

import bisect
from typing import Any

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.envs.task import Task
from purerl.system.memory import gigabytes, usable_memory
from purerl.training.footprint import Footprint

MOST_IN_A_ROW = 10_000_000
"""Updates after one rollout, or episodes of one evaluation. A run cannot stop or save in those."""


class Sizes:
    def __init__(self, experiment: Experiment, task: Task) -> None:
        self.experiment, self.task = experiment, task
        self._footprint = footprint = Footprint(experiment, task, task.copies)
        self.total, self.update_work = footprint.bytes, footprint.update_work

    def require_room(self, members: int = 1) -> None:
        experiment, room = self.experiment, usable_memory(self.experiment.device) // members
        if self.total > room:
            raise PurerlError(self._too_large(room))
        if (updates := self._footprint.updates) > MOST_IN_A_ROW:
            key = "updates_per_step" if hasattr(experiment.algo, "updates_per_step") else "epochs"
            raise PurerlError(
                f"Each rollout would be followed by {updates:.3g} updates, and a run can neither "
                f"stop nor save among them. Lower algo.{key}, for {MOST_IN_A_ROW:,} at most."
            )
        if experiment.eval.episodes > MOST_IN_A_ROW:
            raise PurerlError(
                f"eval.episodes={experiment.eval.episodes} would hold up training at its first "
                f"evaluation. Use {MOST_IN_A_ROW:,} at most."
            )

    def _too_large(self, room: int) -> str:
        """Blames a setting whose default would fit, or else the one that costs most."""
        sizes = _size_settings(self.experiment)
        if self.task.kind != "vector":
            sizes["env.num_envs"] = self.task.copies, type(self.experiment.env)().num_envs or 1
        key = min(sizes, key=lambda k: (self._capped(k, sizes[k][1]) > room, self._capped(k, 1)))
        values = range(1, min(sizes[key][0], 2**62))
        fitting = _rounded(bisect.bisect(values, 0.9 * room, key=lambda n: self._capped(key, n)))
        advice = f"widths of {fitting} or less in {key}" if key.endswith("hidden") else None
        return (
            f"This run needs about {gigabytes(self.total)} of memory "
            f"({gigabytes(self.total - self._capped(key, 1))} for {key}), "
            f"and {gigabytes(room)} can be used here. Try {advice or f'{key}={fitting}'}."
        )

    def _capped(self, key: str, most: int) -> int:
        """The bytes needed if one setting were at most this."""
        if key == "env.num_envs":
            return Footprint(self.experiment, self.task, min(most, self.task.copies)).bytes
        experiment = _with_cap(self.experiment, key.split("."), most)
        return Footprint(experiment, self.task, self.task.copies).bytes


def _size_settings(experiment: Experiment) -> dict[str, tuple[int, int]]:
    """Each whole-number setting's value and default. For widths, the largest."""
    groups: dict[str, Any] = {key: getattr(experiment, key) for key in ("algo", "net", "cloning")}
    groups |= {f"rewards.{name}": signal for name, signal in experiment.signals.items()}
    return {
        f"{prefix}.{name}": (size, _largest(type(group).model_fields[name].default) or 256)
        for prefix, group in groups.items()
        for name, value in group or ()
        if (size := _largest(value))
    }


def _largest(value: Any) -> int:
    parts = value if isinstance(value, tuple) else (value,)
    return max(parts, default=0) if all(type(part) is int for part in parts) else 0


def _with_cap(group: Any, path: list[str], most: int) -> Any:
    if not path:
        return tuple(min(n, most) for n in group) if isinstance(group, tuple) else min(group, most)
    change = {path[0]: _with_cap(dict(group)[path[0]], path[1:], most)}
    return group | change if isinstance(group, dict) else group.model_copy(update=change)


def _rounded(value: int) -> int:
    """Down, to two digits."""
    unit: int = 10 ** max(0, len(str(value)) - 2)
    return max(1, value // unit * unit)
