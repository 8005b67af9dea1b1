"""Going through a rollout in shuffled minibatches of sequences."""

import math

import numpy as np
import torch
from torch import Tensor

from purerl.algos.agent import Prepared
from purerl.core.spaces import Array
from purerl.core.state import Batch
from purerl.core.trees import flatten_time, tree_index


class Minibatches:
    """A request for noise, as a `Draw` is: for each update, the sequences that it takes.

    A sequence goes by the index of its first step in the flattened rollout. A spare place is -1.
    """

    dtype = np.int64

    def __init__(self, time: int, slots: int, length: int, epochs: int, size: int | None) -> None:
        self.length = min(length, time)
        firsts = (np.arange(0, time, self.length)[:, None] * slots + np.arange(slots)).ravel()
        self.count = math.ceil(len(firsts) / max(1, size // self.length)) if size else 1
        self.sequences = math.ceil(len(firsts) / self.count)
        self.shape = (epochs * self.count, self.sequences)
        self._firsts = np.tile(firsts, (epochs, 1))

    def fill(self, array: Array, rng: np.random.Generator) -> None:
        if self.count == 1:
            array[:] = self._firsts
            return
        # Dealt like cards, so that minibatches differ by at most one sequence.
        dealt = np.full((len(self._firsts), self.count * self.sequences), -1)
        dealt[:, : self._firsts.shape[1]] = rng.permuted(self._firsts, axis=1)
        array[:] = dealt.reshape(-1, self.sequences, self.count).swapaxes(1, 2).reshape(self.shape)

    def take(self, rollout: Batch, prepared: Prepared, firsts: Tensor) -> Batch:
        """One minibatch, `[length, sequences, ...]`, with its targets and first memories."""
        slots, end = rollout.valid.shape[1], rollout.valid.numel()
        rows = firsts + slots * torch.arange(self.length, device=firsts.device)[:, None]
        inside, rows = (firsts >= 0) & (rows < end), rows.clamp(0, end - 1)
        batch = tree_index(flatten_time(rollout._replace(targets=prepared.targets)), rows)
        memory = tree_index(flatten_time(prepared.memory), rows[0])
        return batch._replace(valid=batch.valid & inside, memory=memory)
