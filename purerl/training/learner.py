"""One team's trainer across a population: its pure functions, bound to tensors that stay put."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from purerl.compiler.loops import Store, map_outside_stores
from purerl.compiler.program import Program
from purerl.core.errors import PurerlError
from purerl.core.noise import repeated
from purerl.core.spaces import nest
from purerl.core.state import Batch, Metrics
from purerl.core.trees import named_leaves, tree_map
from purerl.envs.source import Outcomes, TimeStep
from purerl.trainer.iteration import Iteration, TrainState
from purerl.trainer.rollout import Decision
from purerl.training.members import HostCopy, Members, NoiseBuffer

MOST_METRICS = 63


class Actor:
    """`trainer.act` for each tick of an environment on the host, which reads and writes `timestep`.

    The decisions of `time` ticks are kept.
    """

    def __init__(
        self, name: str, members: Members, trainer: Iteration, state: TrainState, time: int
    ) -> None:
        spec, slots, self.trainer, self.time = trainer.spec, trainer.slots, trainer, time
        now = TimeStep.empty(spec, slots)
        action: Any = np.zeros((slots, spec.action_size), np.float32)
        row = Decision(now.observation, now.mask, now.start, action)
        self.timestep = HostCopy(now, members)
        self.decisions = HostCopy(tree_map(lambda x: np.repeat(x[None], time, 0), row), members)
        self.noise = NoiseBuffer(repeated(trainer.act_requests, time), members)
        self.row = members.repeat(torch.zeros(1, dtype=torch.int64))
        store = Store(named_leaves(self.decisions.device))
        carry = state, self.timestep.device, store, self.row
        self.program = members.program(f"{name}/act", self._tick, carry, self.noise.device)

    def ticker(self) -> Callable[[], Any]:
        """One tick, without the copies where there are none to make."""

        def with_copies() -> None:
            self.timestep.upload()
            self.program.run()
            self.timestep.download()

        return with_copies if self.timestep.is_apart else self.program.run

    def _tick(self, carry: tuple[TrainState, TimeStep, Store, Tensor], noise: Any) -> Any:
        (state, now, store, row), spec = carry, self.trainer.spec
        observation = nest(spec.observation_space, now.observation)
        noise = tree_map(lambda leaf: leaf[row][0], noise)
        state, action, decision = self.trainer.act(
            state, observation, now.start, noise, now.mask, now.acting
        )
        store = store.put(row, {name: x[None] for name, x in named_leaves(decision).items()})
        now = now._replace(action=tuple(part.pick(action) for part in spec.parts))
        return state, now, store, torch.where(row + 1 < self.time, row + 1, 0)


class Learner:
    """On a tensor environment `program` is `trainer.step`. On any other it is `trainer.learn`."""

    def __init__(
        self, name: str, members: Members, trainer: Iteration, numbers: Mapping[str, float]
    ) -> None:
        self.members, self.trainer, time = members, trainer, trainer.rollout_steps
        self.numbers: HostCopy[Any] = HostCopy(tree_map(np.float32, dict(numbers)), members)
        first = members.repeat(trainer.start(trainer.form, numbers, 0))
        self.state = state = first._replace(numbers=self.numbers.device)
        self.totals = HostCopy(np.zeros(1 + MOST_METRICS), members)
        """The count of updates since the last logged row, and then the sum of each metric."""
        self.actor = Actor(name, members, trainer, state, time)
        self.outcomes = HostCopy(Outcomes.empty(trainer.spec, time, trainer.slots), members)
        self.noise = NoiseBuffer(trainer.learn_requests, members)
        halves: Any = self.actor.decisions, self.outcomes
        self.rollouts = [_joined(*each) for each in zip(*(h.members for h in halves), strict=True)]
        """Each member's, as NumPy arrays."""
        rollout, self._notes = _joined(*(half.device for half in halves)), dict[str, Any]()
        if trainer.env is None:
            call: Any = self._learn, (state, self.totals.device), rollout, self.noise.device
        else:
            noise = {"act": self.actor.noise.device, "learn": self.noise.device}
            call = self._step, (state, self.totals.device, rollout), noise
        self.program = members.program(name, *call, shared=trainer.demos, notes=self._notes)

    @property
    def programs(self) -> list[Program]:
        return [self.program] if self.trainer.env else [self.program, self.actor.program]

    def set_numbers(self, index: int, numbers: Mapping[str, float]) -> None:
        for name, array in self.numbers.host.items():
            array[index] = numbers[name]
        self.numbers.upload()

    def run(self) -> None:
        self.noise.upload()
        self.program.run()
        self.totals.download()

    def take_metrics(self, index: int) -> dict[str, float]:
        """Each metric's mean over the updates since the last call."""
        count, *sums = self.totals.members[index].tolist()
        self.totals.members[index][:] = 0
        self.totals.upload()
        names = self._notes.get("metrics", ()) if count else ()
        return {name: total / count for name, total in zip(names, sums, strict=False)}

    def diverged_metric(self, index: int) -> str | None:
        totals = self.totals.members[index]
        if math.isfinite(sum(totals.tolist())):
            return None
        return str(self._notes["metrics"][np.isfinite(totals[1:]).argmin()])

    def pausing(self, indices: list[int]) -> contextlib.AbstractContextManager[None]:
        """Programs step every member, so those who must sit out get their state back afterwards."""
        return self._restoring(indices) if indices else contextlib.nullcontext()

    @contextlib.contextmanager
    def _restoring(self, indices: list[int]) -> Iterator[None]:
        self.outcomes.host.valid[indices] = False  # So nothing reaches their replay.
        own = self.state, self.totals.device
        kept = map_outside_stores(lambda leaf: leaf[indices], own)
        yield
        map_outside_stores(lambda leaf, rows: leaf.__setitem__(indices, rows), own, kept)
        self.totals.download()

    def _learn(self, carry: tuple[TrainState, Tensor], rollout: Batch, noise: Any) -> Any:
        state, metrics = self.trainer.learn(carry[0], rollout, noise)
        return state, self._counted(carry[1], metrics)

    def _step(self, carry: tuple[TrainState, Tensor, Batch], noise: Any) -> Any:
        state, metrics, rollout = self.trainer.step(carry[0], noise, with_rollout=True)
        del metrics["episode/return"]  # The host counts every episode, and exactly.
        return state, self._counted(carry[1], metrics), rollout

    def _counted(self, totals: Tensor, metrics: Metrics) -> Tensor:
        updates = metrics.pop("updates")
        if len(metrics) > MOST_METRICS:
            raise PurerlError(f"An update may return up to {MOST_METRICS} metrics.")
        self._notes["metrics"] = list(metrics)
        means = torch.stack([totals.new_ones((), dtype=torch.float32), *metrics.values()])
        return totals.addcmul(pad(means, (0, MOST_METRICS - len(metrics))), updates)


def _joined(decisions: Decision, outcomes: Outcomes) -> Batch:
    return Batch(**decisions._asdict(), **outcomes._asdict())
