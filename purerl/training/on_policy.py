"""Learning from a rollout: epochs and minibatches."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purerl.algos.agent import Prepared
from purerl.algos.base import OnPolicy
from purerl.core.state import Batch, Numbers, State
from purerl.core.trees import flatten_time, tree_index
from purerl.training.learner import Generators, Learner
from purerl.training.lockstep import read_row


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
