"""One team's policy across a population: its state, and the updates that follow each rollout."""

import abc
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purerl.algos.agent import Agent, Prepared
from purerl.compiler import Kernel
from purerl.core.errors import PurerlError
from purerl.core.state import Batch, Numbers, State
from purerl.core.trees import tree_index, tree_leaves, tree_map
from purerl.envs.tensor import TensorEnv
from purerl.runs.checkpoints import Checkpoints
from purerl.training.lockstep import Lockstep, Mirror, assign
from purerl.training.rollout import Collector, as_batch

MOST_METRICS = 63
Generators = Mapping[int, np.random.Generator]
"""The members that take part, by seat, each with its stream of noise for updates."""


class Learner(abc.ABC):
    update: Kernel

    def __init__(
        self,
        lockstep: Lockstep,
        agent: Agent,
        slots: int,
        numbers: Mapping[str, float],
        demos: dict[str, Batch],
        tensor_env: TensorEnv | None,
    ) -> None:
        self.lockstep, self.agent, self.slots = lockstep, agent, slots
        self.demos = tree_map(lambda leaf: leaf.to(lockstep.device), demos)
        self.state = lockstep.repeat(agent.init(0, slots))
        self.numbers: Mirror[Any] = lockstep.mirror(
            {name: np.float32(value) for name, value in numbers.items()}
        )
        self.totals = lockstep.mirror(np.zeros(1 + MOST_METRICS))
        """The count of updates since the last logged row, and then the sum of each metric."""
        self.collector = Collector(
            lockstep,
            agent,
            self.state,
            self.numbers.device,
            agent.algo.rollout_steps,
            slots,
            tensor_env,
        )
        self.rollout = as_batch(self.collector.decisions.device, self.collector.outcomes.device)
        # One eager call shows what `prepare` returns, which an algorithm need not declare.
        self.prepared = lockstep.repeat(
            agent.prepare(*tree_index((self.state, self.rollout, self.numbers.device), 0))
        )
        self._tracked_pairs = list(
            zip(tree_leaves(self.state.tracked), tree_leaves(self.prepared.tracked), strict=True)
        )
        buffers = (self.state, self.rollout, self.numbers.device, self.prepared)
        self.prepare = (
            lockstep.kernel("prepare", self._prepare, buffers)
            if tree_leaves(self.prepared)
            else None
        )

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in (self.update, self.prepare, self.collector.kernel) if kernel]

    def set_numbers(self, seat: int, numbers: Mapping[str, float]) -> None:
        for name, array in self.numbers.host.items():
            array[seat] = numbers[name]
        self.numbers.upload()

    def is_warming_up(self, seat: int) -> bool:
        return "warming_up" in self.numbers.host and bool(self.numbers.host["warming_up"][seat])

    def learn(self, generators: Generators, steps: Mapping[int, int]) -> None:
        """`steps` counts each member's transitions so far, this rollout's included."""
        if self.prepare:
            self.prepare.run()
        self._run_updates(generators, steps)
        for tracked, new in self._tracked_pairs:
            tracked.copy_(new)
        self.totals.download()

    def take_metrics(self, seat: int) -> dict[str, float]:
        """Each metric's mean over the updates since the last call."""
        count, *sums = self.totals.members[seat].tolist()
        self.totals.members[seat][:] = 0
        self.totals.upload()
        return (
            {n: total / count for n, total in zip(self.update.notes["metrics"], sums, strict=False)}
            if count
            else {}
        )

    def diverged_metric(self, seat: int) -> str | None:
        totals = self.totals.members[seat]
        if math.isfinite(sum(totals.tolist())):
            return None
        return str(self.update.notes["metrics"][np.isfinite(totals[1:]).argmin()])

    def pausing(self, seats: list[int]) -> contextlib.AbstractContextManager[None]:
        """Kernels step every member, so those who must sit out get their state back afterwards."""
        if not seats:
            return contextlib.nullcontext()
        return self._restoring(seats)

    @contextlib.contextmanager
    def _restoring(self, seats: list[int]) -> Iterator[None]:
        tensors = tree_leaves((self.state, self.totals.device))
        kept = [tensor[seats] for tensor in tensors]
        yield
        for tensor, rows in zip(tensors, kept, strict=True):
            tensor[seats] = rows
        self.totals.download()

    def save(self, seat: int, checkpoints: Checkpoints, prefix: str) -> dict[str, Any]:
        """What a member has here beyond its tensors."""
        return {"chunks": []}

    def restore(self, seat: int, saved: dict[str, Any], checkpoints: Checkpoints) -> None:
        """The inverse of `save`."""
        return

    @abc.abstractmethod
    def _run_updates(self, generators: Generators, steps: Mapping[int, int]) -> None: ...

    def _prepare(self, state: State, rollout: Batch, numbers: Numbers, prepared: Prepared) -> None:
        assign(prepared, self.agent.prepare(state, rollout, numbers))

    def _step(
        self,
        state: State,
        totals: Tensor,
        numbers: Numbers,
        batch: Batch,
        noise: Any,
        demos: dict[str, Batch],
    ) -> dict[str, Any]:
        new, metrics = self.agent.update(state, batch, demos, noise, numbers)
        if len(metrics) > MOST_METRICS or any(value.dim() for value in metrics.values()):
            raise PurerlError(
                f"An update may return up to {MOST_METRICS} metrics, each a scalar tensor."
            )
        values = torch.stack(
            [torch.ones_like(numbers["lr"]), *(value.float() for value in metrics.values())]
        )
        added = totals + torch.nn.functional.pad(values, (0, MOST_METRICS - len(metrics)))
        assign((state, totals), (new, added))
        return {"metrics": list(metrics)}
