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
from purerl.algos.base import OffPolicy, OnPolicy
from purerl.core.errors import PurerlError
from purerl.core.state import Batch, Numbers, State
from purerl.core.trees import flatten_time, tree_index, tree_leaves, tree_map
from purerl.envs.source import Outcomes
from purerl.envs.tensor import TensorEnv
from purerl.runs.checkpoints import Checkpoints
from purerl.training.compiler import Kernel
from purerl.training.lockstep import Lockstep, assign, read_row
from purerl.training.replay import Replay
from purerl.training.rollout import Collector, Decisions, as_batch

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
        self.numbers = lockstep.mirror({name: np.float32(value) for name, value in numbers.items()})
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

    @staticmethod
    def of(agent: Agent) -> type["Learner"]:
        return OnPolicyLearner if isinstance(agent.algo, OnPolicy) else OffPolicyLearner

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in (self.update, self.prepare, self.collector.kernel) if kernel]

    def set_numbers(self, seat: int, numbers: Mapping[str, float]) -> None:
        for name, array in self.numbers.host.items():
            array[seat] = numbers[name]
        self.numbers.upload()

    def learn(self, generators: Generators, steps: Mapping[int, int]) -> None:
        """Learn from the rollout. `steps` counts each member's transitions so far, this rollout's included."""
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
        if math.isfinite(totals.sum()):
            return None
        return str(self.update.notes["metrics"][np.isfinite(totals[1:]).argmin()])

    @contextlib.contextmanager
    def pausing(self, seats: list[int]) -> Iterator[None]:
        """Kernels step every member, so those who must sit out get their state back afterwards."""
        tensors = tree_leaves((self.state, self.totals.device)) if seats else []
        kept = [tensor[seats] for tensor in tensors]
        yield
        for tensor, rows in zip(tensors, kept, strict=True):
            tensor[seats] = rows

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


class OnPolicyLearner(Learner):
    """Goes through the rollout in shuffled minibatches of sequences, which the kernel gathers."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        algo, lockstep, time = self.agent.algo, self.lockstep, self.collector.time
        assert isinstance(algo, OnPolicy)
        self.epochs, size = algo.passes()
        self.length = min(self.agent.sequence_length, time)
        # Each sequence goes by the index of its first step in the flattened rollout.
        self.firsts = (
            np.arange(0, time, self.length)[:, None] * self.slots + np.arange(self.slots)
        ).ravel()
        self.minibatches = math.ceil(len(self.firsts) / max(1, size // self.length)) if size else 1
        sequences = math.ceil(len(self.firsts) / self.minibatches)
        self.order = lockstep.mirror(np.full((self.epochs, self.minibatches, sequences), -1))
        for own in self.order.members:
            self._deal(own, np.tile(self.firsts, (self.epochs, 1)))
        self.order.upload()
        self.noise = lockstep.noise(
            self.agent.noise(self.length, sequences), self.epochs * self.minibatches
        )
        cursor = lockstep.repeat(torch.zeros(1, dtype=torch.int64))
        own_buffers = (
            self.state,
            self.totals.device,
            self.numbers.device,
            self.rollout,
            self.prepared,
        )
        self.update = lockstep.kernel(
            "update",
            self._update,
            (*own_buffers, self.order.device, cursor, self.noise.device),
            (self.demos,),
        )

    def _deal(self, order: Any, firsts: Any) -> None:
        """Like cards, so that minibatches differ by at most one sequence. Spare places stay -1."""
        order.swapaxes(1, 2).flat = np.pad(
            firsts, ((0, 0), (0, order[0].size - firsts.shape[1])), constant_values=-1
        )

    def _run_updates(self, generators: Generators, steps: Mapping[int, int]) -> None:
        for seat, generator in generators.items():
            self.noise.draw(seat, generator)
            if self.minibatches > 1:
                self._deal(
                    self.order.members[seat],
                    generator.permuted(np.tile(self.firsts, (self.epochs, 1)), axis=1),
                )
        self.noise.upload()
        self.order.upload()
        for _ in range(self.epochs * self.minibatches):
            self.update.run()

    def _update(
        self,
        state: State,
        totals: Tensor,
        numbers: Numbers,
        rollout: Batch,
        prepared: Prepared,
        order: Tensor,
        cursor: Tensor,
        noise: Any,
        demos: dict[str, Batch],
    ) -> dict[str, Any]:
        firsts, end = read_row(order.flatten(0, 1), cursor), rollout.valid.numel()
        rows = firsts + self.slots * torch.arange(self.length, device=firsts.device)[:, None]
        inside, rows = (firsts >= 0) & (rows < end), rows.clamp(0, end - 1)
        batch = tree_index(flatten_time(rollout._replace(targets=prepared.targets)), rows)
        batch = batch._replace(
            valid=batch.valid & inside, memory=tree_index(flatten_time(prepared.memory), rows[0])
        )
        notes = self._step(state, totals, numbers, batch, read_row(noise, cursor), demos)
        cursor.copy_(torch.where(cursor + 1 < self.epochs * self.minibatches, cursor + 1, 0))
        return notes


class OffPolicyLearner(Learner):
    """Adds the rollout to each member's replay, and makes as many updates as its steps have earned."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        algo, lockstep, agent = self.agent.algo, self.lockstep, self.agent
        assert isinstance(algo, OffPolicy)
        if algo.replay_size < 4 * self.slots:
            raise PurerlError(
                f"algo.replay_size must be at least {4 * self.slots} for this many environments."
            )
        self.algo = algo
        self.replays = [
            Replay(agent.spec, algo.replay_size, self.slots) for _ in range(lockstep.members)
        ]
        self.counted = [algo.warmup_steps] * lockstep.members
        """The steps up to which each member has had its updates."""
        time, sequences = (
            agent.burn_in + agent.sequence_length,
            max(1, algo.batch_size // agent.sequence_length),
        )
        shape = (
            Decisions.empty(agent.spec, time, sequences),
            Outcomes.empty(agent.spec, time, sequences),
        )
        self.batch = lockstep.mirror(
            as_batch(*shape)._replace(burn_in=np.zeros((time, sequences), bool))
        )
        self.noise = lockstep.noise(agent.noise(time, sequences), 1)
        own_buffers = (self.state, self.totals.device, self.numbers.device, self.batch.device)
        self.update = lockstep.kernel(
            "update",
            self._step,
            (*own_buffers, tree_map(lambda n: n[:, 0], self.noise.device)),
            (self.demos,),
        )

    def save(self, seat: int, checkpoints: Checkpoints, prefix: str) -> dict[str, Any]:
        replay = (
            self.replays[seat].save(checkpoints.replay, prefix)
            if self.algo.save_replay
            else {"chunks": []}
        )
        return replay | {"counted": self.counted[seat]}

    def restore(self, seat: int, saved: dict[str, Any], checkpoints: Checkpoints) -> None:
        self.counted[seat] = saved["counted"]
        if saved["chunks"]:
            self.replays[seat].restore(saved, checkpoints)
        else:
            self.counted[seat] += self.algo.warmup_steps * (
                saved["counted"] > self.algo.warmup_steps
            )  # Time to refill.

    def _run_updates(self, generators: Generators, steps: Mapping[int, int]) -> None:
        owed = {}
        for seat in generators:
            self.replays[seat].add(self.collector.rollouts[seat])
            if steps[seat] > self.counted[seat] and self.replays[seat].can_sample():
                before, after = (
                    int(n * self.algo.updates_per_step) for n in (self.counted[seat], steps[seat])
                )
                owed[seat], self.counted[seat] = after - before, steps[seat]
        for done in range(max(owed.values(), default=0)):
            for seat, count in owed.items():
                if count > done:
                    self.replays[seat].sample(
                        generators[seat], self.batch.members[seat], self.agent.burn_in
                    )
                    self.noise.draw(seat, generators[seat])
            self.batch.upload()
            self.noise.upload()
            with self.pausing([seat for seat in generators if owed.get(seat, 0) <= done]):
                self.update.run()
