"""Replay as pure functions: a ring that stores each observation once.

A row holds an observation and, once it is known, the step taken from it. `following` points to the
row of the next observation, and `previous` to the slot's last step before this one. So an episode's
final observation is a row with no step. Rows are numbered from the start of the run, and row `n`
lives at `n % capacity`. One more place, at the end, takes the writes of slots that have no step.

Steps are numbered too, in the order that they complete. `step_rows` is a ring of their rows, and a
row's `steps_before` counts those that had completed when it was written.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from purerl.compiler.loops import Store, require_unspent, scan
from purerl.core.noise import Draw
from purerl.core.spaces import Array
from purerl.core.spec import Spec
from purerl.core.state import Batch

NONE = -1
STEP_FIELDS = ("start", "action", "reward", "terminated", "truncated")


class Replay(NamedTuple):
    store: Store
    written: Tensor
    steps: Tensor
    open_rows: Tensor
    """Each slot's row that has its observation and waits for its step."""
    last_steps: Tensor

    @property
    def capacity(self) -> int:
        return len(self.store.columns["reward"]) - 1


def empty_columns(spec: Spec, rows: int) -> dict[str, Array]:
    columns = {f"observation.{k}": array for k, array in enumerate(spec.observation_arrays(rows))}
    if spec.masked:
        columns["mask"] = np.zeros((rows, spec.choices), bool)
    columns |= {name: np.zeros(rows, bool) for name in ("start", "terminated", "truncated")}
    links = ("following", "previous", "steps_before", "step_rows")
    columns |= {name: np.zeros(rows, np.int64) for name in links}
    columns["action"] = np.zeros((rows, spec.action_size), np.float32)
    return columns | {"reward": np.zeros(rows, np.float32)}


def row_bytes(spec: Spec) -> int:
    return sum(column.nbytes for column in empty_columns(spec, 1).values())


def init(spec: Spec, capacity: int, slots: int) -> Replay:
    # NumPy's zeros take no memory until they are written.
    columns = {k: torch.from_numpy(v) for k, v in empty_columns(spec, capacity + 1).items()}
    counts, rows = (torch.tensor(0), torch.tensor(0)), torch.full((2, slots), NONE)
    return Replay(Store(columns), *counts, rows[0].clone(), rows[1].clone())


def add(replay: Replay, rollout: Batch) -> Replay:
    """rollout: `[time, slot, ...]`."""
    return scan(lambda replay, tick: (_add_tick(replay, tick), ()), replay, rollout)[0]


def _add_tick(replay: Replay, tick: Batch) -> Replay:
    store, written, steps, open_rows, last_steps = replay
    capacity, valid = replay.capacity, tick.valid
    # An open row is also given up if this tick's own rows could overwrite it.
    lost = open_rows < (written + 2 * valid.sum() - capacity).clamp(min=0)
    fresh, rank = valid & (tick.start | lost), valid.cumsum(0) - 1
    rows = torch.where(fresh, written + fresh.cumsum(0) - 1, open_rows)
    following = written + fresh.sum() + rank

    def places(numbers: Tensor, wanted: Tensor) -> Tensor:
        return torch.where(wanted, numbers % capacity, capacity)

    for at, observation, mask, before in (
        (places(rows, fresh), tick.observation, tick.mask, steps.expand_as(rank)),
        (places(following, valid), tick.next_observation, tick.next_mask, steps + rank),
    ):
        seen = {f"observation.{k}": field for k, field in enumerate(observation)}
        seen |= {} if mask is None else {"mask": mask}
        store = store.put(
            at, seen | {"steps_before": before, "following": torch.full_like(at, NONE)}
        )
    step = {name: getattr(tick, name) for name in STEP_FIELDS}
    store = store.put(places(rows, valid), step | {"following": following, "previous": last_steps})
    return Replay(
        store.put(places(steps + rank, valid), {"step_rows": rows}),
        written + fresh.sum() + valid.sum(),
        steps + valid.sum(),
        torch.where(valid, following, open_rows),
        torch.where(valid, rows, last_steps),
    )


def noise(sequences: int) -> Draw:
    """Two numbers for each draw, as one float32 cannot pick evenly among millions."""
    return Draw("uniform", (2, sequences))


def sample(replay: Replay, noise: Tensor, length: int = 1, burn_in: int = 0) -> Batch:
    """Windows of `burn_in + length` steps that end at uniformly drawn steps.

    A step whose observation has been overwritten is a hole. There is at most one for each slot.
    """
    require_unspent(replay.store)
    columns, capacity = replay.store.columns, replay.capacity
    oldest = (replay.written - capacity).clamp(min=0)
    first = columns["steps_before"][oldest[None] % capacity]
    uniform = noise[0].double() + noise[1].double() * 2**-24
    window = [columns["step_rows"][(first + (uniform * (replay.steps - first)).long()) % capacity]]
    for _ in range(burn_in + length - 1):
        previous = columns["previous"][window[0].clamp(min=0) % capacity]
        window.insert(0, torch.where(window[0] >= oldest, previous, NONE))
    rows = torch.stack(window)
    real = (rows >= oldest) & (replay.steps > first)
    now = torch.where(real, rows, rows[-1].clamp(min=0)) % capacity
    after = columns["following"][now].clamp(min=0) % capacity

    def seen(at: Tensor) -> tuple[Any, Tensor | None]:
        count = sum(name.startswith("observation.") for name in columns)
        observation = tuple(columns[f"observation.{k}"][at] for k in range(count))
        return observation, columns["mask"][at] if "mask" in columns else None

    learning = torch.arange(len(rows), device=rows.device)[:, None] >= burn_in
    step: dict[str, Any] = {name: columns[name][now] for name in STEP_FIELDS}
    step |= dict(zip(("next_observation", "next_mask"), seen(after), strict=True))
    return Batch(*seen(now), **step, valid=real & learning, burn_in=real & ~learning)
