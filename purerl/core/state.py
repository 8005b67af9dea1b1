"""The two pytrees that every algorithm works on: its state, and a batch of experience."""

from typing import Any, NamedTuple

from torch import Tensor

from purerl.core.statistics import Moments
from purerl.core.trees import Params

Observation = tuple[Tensor, ...]
Memory = dict[str, Tensor]
Numbers = dict[str, Tensor]
Metrics = dict[str, Tensor]


class Batch(NamedTuple):
    """Transitions as `[time, sequence, ...]`: a whole rollout, or a minibatch.

    Without memory, a minibatch is many sequences of one step.
    """

    observation: Observation
    mask: Tensor | None
    start: Tensor
    """True on an episode's first step, where memory clears."""
    action: Tensor
    reward: Tensor
    """The task's own. By the time an algorithm sees it, it has a last axis of reward streams."""
    terminated: Tensor
    """Gains the same last axis, as some streams go on where the task ends."""
    truncated: Tensor
    next_observation: Observation
    """The true next observation, also at an episode's end."""
    next_mask: Tensor | None
    valid: Tensor
    """False in a hole: an autoreset step, another player's turn, padding or burn-in."""
    burn_in: Tensor | None = None
    """True on steps that only warm the memory up."""
    memory: Memory | None = None
    """`[sequence, width]` per network, before the first step. `None` is all zeros."""
    targets: dict[str, Tensor] | None = None
    """What the algorithm's `prepare` worked out for each step."""

    def target(self, name: str) -> Tensor:
        return (self.targets or {})[name]


class Tracked(NamedTuple):
    """The part of the state that changes only between one collect-and-update cycle and the next."""

    observations: tuple[Moments | None, ...]
    returns: Moments | None
    running_return: Tensor | None
    memory: Memory
    signals: dict[str, Any]


class State(NamedTuple):
    params: Params
    """What is trained, by network: `actor`, `critic`, a shared `trunk`, and so on."""
    frozen: Params
    """Buffers and parameters that no gradient reaches, by network."""
    target: Params
    optimizer: dict[str, Any]
    tracked: Tracked
    updates: Tensor
