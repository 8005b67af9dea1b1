"""Distributions over actions. Sampling takes its noise as an argument."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from purerl.core.noise import Noise

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
FORBIDDEN = -1e9  # Its probability is exactly 0, and unlike -inf it gives no NaN in a product.


class Gaussian(NamedTuple):
    """Independent normal components. mean, log_std: `[..., C]`."""

    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * noise

    def log_prob(self, action: Tensor) -> Tensor:
        return self.noise_log_prob((action - self.mean) * (-self.log_std).exp())

    def noise_log_prob(self, noise: Tensor) -> Tensor:
        """The log-probability of `sample(noise)`: `[...]`."""
        return (-0.5 * noise.square() - self.log_std - LOG_SQRT_2PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + LOG_SQRT_2PI).expand_as(self.mean).sum(-1)


class SquashedGaussian(NamedTuple):
    """`tanh` of a Gaussian (Haarnoja et al. 2018, appendix C)."""

    base: Gaussian

    def mode(self) -> Tensor:
        return self.base.mean.tanh()

    def sample(self, noise: Tensor) -> Tensor:
        return self.base.sample(noise).tanh()

    def log_prob(self, action: Tensor) -> Tensor:
        raw = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self.base.log_prob(raw) - _log_tanh_slope(raw)

    def noise_log_prob(self, noise: Tensor) -> Tensor:
        """The log-probability of `sample(noise)`, exact even where `tanh` rounds to 1."""
        return self.base.noise_log_prob(noise) - _log_tanh_slope(self.base.sample(noise))

    def entropy(self) -> Tensor:
        raise NotImplementedError("No closed form: estimate it as -noise_log_prob(noise).")


def _log_tanh_slope(raw: Tensor) -> Tensor:
    return 2 * (math.log(2) - raw - functional.softplus(-2 * raw)).sum(-1)


class Categorical(NamedTuple):
    """Independent branches, each a choice among its allowed options.

    logits: `[..., K, n]`, where `n` is the size of the widest branch.
    """

    logits: Tensor
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, logits: Tensor, sizes: tuple[int, ...], mask: Tensor | None) -> "Categorical":
        """logits, mask: `[..., sum(sizes)]`, one branch after another; true is allowed."""
        logits = logits if mask is None else torch.where(mask, logits, FORBIDDEN)
        return cls(_by_branch(logits, sizes, 2 * FORBIDDEN), sizes)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, noise: Tensor) -> Tensor:
        """The Gumbel-max trick. noise: uniform, `[..., sum(sizes)]`; result: `[..., K]`."""
        gumbel = -(-noise.clamp(1e-20, 1 - 1e-7).log()).log()
        return (self.logits + _by_branch(gumbel, self.sizes, 0.0)).argmax(-1)

    def log_prob(self, choice: Tensor) -> Tensor:
        chosen = choice[..., None] == torch.arange(self.logits.shape[-1], device=choice.device)
        return torch.where(chosen, self.logits.log_softmax(-1), 0.0).sum((-2, -1))

    def probabilities(self) -> Tensor:
        """`[..., sum(sizes)]`."""
        padded = self.logits.log_softmax(-1).exp()
        return torch.cat([padded[..., k, :size] for k, size in enumerate(self.sizes)], -1)

    def branch_entropies(self) -> Tensor:
        """`[..., K]`."""
        log_probs = self.logits.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def entropy(self) -> Tensor:
        return self.branch_entropies().sum(-1)

    def allowed_counts(self) -> Tensor:
        """`[..., K]`."""
        return (self.logits > FORBIDDEN).sum(-1)


def _by_branch(flat: Tensor, sizes: tuple[int, ...], padding: float) -> Tensor:
    if len(set(sizes)) == 1:
        return flat.reshape((*flat.shape[:-1], len(sizes), sizes[0]))
    pieces = flat.split(list(sizes), -1)
    rows = [functional.pad(x, (0, max(sizes) - x.shape[-1]), value=padding) for x in pieces]
    return torch.stack(rows, -2)


class ActionDistribution(NamedTuple):
    """A distribution over the action vector. Either half may be absent."""

    continuous: Gaussian | SquashedGaussian | None
    discrete: Categorical | None

    def mode(self) -> Tensor:
        return torch.cat([half.mode().float() for half in self if half is not None], -1)

    def sample(self, noise: Noise) -> Tensor:
        halves = zip(self._fields, self, strict=True)
        return torch.cat([h.sample(noise[name]).float() for name, h in halves if h is not None], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        """One joint log-probability. action: `[..., action_size]`; result: `[...]`."""
        split = action.shape[-1] - (0 if self.discrete is None else len(self.discrete.sizes))
        halves = zip(self, (action[..., :split], action[..., split:]), strict=True)
        first, *rest = [half.log_prob(part) for half, part in halves if half is not None]
        return sum(rest, first)

    def entropy(self) -> Tensor:
        first, *rest = [half.entropy() for half in self if half is not None]
        return sum(rest, first)
