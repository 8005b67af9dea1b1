"""Reading a finished rollout on the host: its episodes, and any value that cannot be right."""

import math
from collections import deque
from typing import Any

import numpy as np

from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.core.state import Batch
from purerl.envs.fit import require_categories

RECENT_EPISODES = 100


class Episodes:
    """The task's own returns and lengths of training episodes."""

    def __init__(self, slots: int) -> None:
        self.open = np.zeros((3, slots))
        """The return, length and wrapped return so far of each slot's episode."""
        self.sums: dict[str, float] = {}
        self.counts: dict[str, int] = {}
        self.recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self.recent_return: float | None = None

    def add(
        self, rollout: Batch, final_infos: list[dict[str, float]], task_reward: Any = None
    ) -> None:
        data: Any = rollout
        wrapped = data.reward * data.valid
        own = wrapped if task_reward is None else task_reward * data.valid
        running = np.array([own, data.valid, wrapped], np.float64)
        running = running.cumsum(1) if len(own) > 1 else running
        ended = (data.terminated | data.truncated) & data.valid
        if np.count_nonzero(ended):
            self._end(running, *ended.nonzero(), is_wrapped=task_reward is not None)
        self.open += running[:, -1]
        if final_infos:
            # Sorted, so that the sums do not depend on which worker reported first.
            finite = (x for info in final_infos for x in info.items() if math.isfinite(x[1]))
            for name, value in sorted(finite):
                self._count(f"info/{name}", value)
            final_infos.clear()

    def take_metrics(self) -> dict[str, float]:
        """Means over the episodes that ended since the last call."""
        metrics = {name: total / self.counts[name] for name, total in self.sums.items()}
        metrics["episode/count"] = self.counts.get("episode/return", 0)
        if metrics.get("episode/wrapped_return") == metrics.get("episode/return"):
            metrics.pop("episode/wrapped_return", None)
        self.sums, self.counts = {}, {}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"recent": list(self.recent)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.open, self.sums, self.counts = saved["open"], saved["sums"], saved["counts"]
        if len(self.open) == 2:  # Version 0.3 kept one return.
            self.open = self.open[[0, 1, 0]]
        self.recent.extend(saved["recent"])
        self.recent_return = saved["recent_return"]

    def _end(self, running: Any, ticks: Any, slots: Any, *, is_wrapped: bool) -> None:
        totals = running[:, ticks, slots].T.tolist()
        for slot, (reward, steps, paid) in zip(slots.tolist(), totals, strict=True):
            self.recent.append(float(self.open[0, slot]) + reward)
            self._count("episode/return", self.recent[-1])
            self._count("episode/length", float(self.open[1, slot]) + steps)
            if is_wrapped:
                self._count("episode/wrapped_return", float(self.open[2, slot]) + paid)
            self.open[:, slot] = -reward, -steps, -paid
        self.recent_return = sum(self.recent) / len(self.recent)

    def _count(self, name: str, value: float) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + value
        self.counts[name] = self.counts.get(name, 0) + 1


def require_known_categories(spec: Spec, rollout: Batch) -> None:
    data: Any = rollout
    for field, now, after in zip(spec.fields, data.observation, data.next_observation, strict=True):
        if field.choices:
            require_categories(field, np.concatenate([now[data.valid], after[data.valid]]))


def require_finite(spec: Spec, rollout: Batch, env_steps: int) -> None:
    """`env_steps` is the count before this rollout."""
    data: Any = rollout
    arrays = (data.reward, *data.next_observation, *data.observation)
    if all(x.dtype.kind != "f" or np.count_nonzero(np.isfinite(x)) == x.size for x in arrays):
        return
    names = ["reward", *(field.name("observation") for field in 2 * spec.fields)]
    faults = [
        (*np.argwhere(bad)[0][:2].tolist(), k)
        for k, a in enumerate(arrays)
        if (bad := ~np.isfinite(a)).any()
    ]
    tick, slot, index = min(faults)
    step = env_steps + int(data.valid[:tick].sum()) + slot + 1
    raise PurerlError(
        f"Environment {slot} returned NaN or infinity in {names[index]} at step {step}."
    )
