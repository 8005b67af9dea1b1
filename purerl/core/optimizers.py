"""Optimisers as pure functions, equal to `torch.optim`'s step for step.

    state = optimizer.init(params)
    direction, state = optimizer.update(gradients, state)
    params = descend(params, direction, lr)

The rate comes last, so parts of one tree can have their own. A state holds its moments as single
vectors, which makes a step a few large operations and not many small ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from purerl.core.statistics import safe_sqrt
from purerl.core.trees import Tree, ravel, tree_map, unravel


class Optimizer(Protocol):
    def init(self, params: Any) -> Any: ...

    def update(self, gradients: Tree, state: Any) -> tuple[Tree, Any]: ...


class AdamState(NamedTuple):
    steps: Tensor
    mean: Tensor
    square: Tensor


@dataclass(frozen=True)
class Adam:
    """Kingma and Ba 2015."""

    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999

    def init(self, params: Any) -> AdamState:
        zeros = torch.zeros_like(ravel(params))
        return AdamState(zeros.new_zeros((), dtype=torch.int64), zeros, zeros.clone())

    def update(self, gradients: Tree, state: AdamState) -> tuple[Tree, AdamState]:
        gradient, steps = ravel(gradients), state.steps + 1
        mean = self.beta1 * state.mean + (1 - self.beta1) * gradient
        square = self.beta2 * state.square + (1 - self.beta2) * gradient.square()
        # In float32, 1 - 0.999 ** steps would keep only four digits at first.
        mean_bias, square_bias = (1 - beta ** steps.double() for beta in (self.beta1, self.beta2))
        spread = safe_sqrt(square) * square_bias.rsqrt().to(gradient.dtype) + self.eps
        direction = mean * mean_bias.reciprocal().to(gradient.dtype) / spread
        return unravel(direction, gradients), AdamState(steps, mean, square)


class RMSpropState(NamedTuple):
    square: Tensor


@dataclass(frozen=True)
class RMSprop:
    """Tieleman and Hinton 2012."""

    eps: float = 1e-8
    decay: float = 0.99

    def init(self, params: Any) -> RMSpropState:
        return RMSpropState(torch.zeros_like(ravel(params)))

    def update(self, gradients: Tree, state: RMSpropState) -> tuple[Tree, RMSpropState]:
        gradient = ravel(gradients)
        square = self.decay * state.square + (1 - self.decay) * gradient.square()
        return unravel(gradient / (safe_sqrt(square) + self.eps), gradients), RMSpropState(square)


class SGDState(NamedTuple):
    velocity: Tensor


@dataclass(frozen=True)
class SGD:
    momentum: float = 0.0

    def init(self, params: Any) -> SGDState:
        return SGDState(torch.zeros_like(ravel(params)))

    def update(self, gradients: Tree, state: SGDState) -> tuple[Tree, SGDState]:
        velocity = self.momentum * state.velocity + ravel(gradients)
        return unravel(velocity, gradients), SGDState(velocity)


def descend(params: Tree, direction: Tree, lr: Tensor | float) -> Tree:
    return tree_map(lambda param, step: param - lr * step, params, direction)


def clip_by_global_norm(gradients: Tree, max_norm: Tensor | float | None) -> Tree:
    """Shrink all gradients together until their joint norm is at most `max_norm`."""
    if max_norm is None:
        return gradients
    gradient = ravel(gradients)
    factor = (max_norm / (safe_sqrt(gradient.square().sum()) + 1e-6)).clamp(max=1.0)
    return unravel(gradient * factor, gradients)
