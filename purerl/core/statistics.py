"""Means that skip holes, and running moments."""

from typing import NamedTuple

import torch
from torch import Tensor

CLIP = 10.0


def safe_sqrt(values: Tensor) -> Tensor:
    """Within 1e-18 of `sqrt`, but with a slope of 0 at 0, where that of `sqrt` is infinite."""
    return values.clamp(min=1e-36).sqrt()


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean over `valid`'s axes, of the entries where it is true; 0 if there are none.

    values: `[*axes, ...]`; valid: `[*axes]`; result: `[...]`.
    """
    mask = valid.reshape(valid.shape + (1,) * (values.dim() - valid.dim()))
    total = torch.where(mask, values, 0.0).sum(tuple(range(valid.dim())))
    return total / valid.sum().clamp(min=1)


def masked_variance(values: Tensor, valid: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, valid)).square(), valid)


def standardize(values: Tensor, valid: Tensor) -> Tensor:
    """Zero mean and unit sample deviation. A lone value stays, or it would teach nothing."""
    count = valid.sum()
    deviation = safe_sqrt(masked_variance(values, valid) * count / (count - 1).clamp(min=1))
    scaled = (values - masked_mean(values, valid)) / (deviation + 1e-8)
    return torch.where(count > 1, scaled, values)


def explained_variance(prediction: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """`1 - Var[target - prediction] / Var[target]`; 0 where the target is constant."""
    variance = masked_variance(target, valid)
    unexplained = masked_variance(target - prediction, valid) / variance.clamp(min=1e-12)
    return torch.where(variance > 1e-12, 1 - unexplained, 0.0)


class Moments(NamedTuple):
    """The mean and variance of everything seen so far."""

    seen: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "Moments":
        zeros = torch.zeros(shape, dtype=torch.float32)
        return cls(torch.zeros((), dtype=torch.int64), zeros, zeros + 1)

    def including(self, values: Tensor, valid: Tensor) -> "Moments":
        """Merge in a batch (Chan et al. 1979). values: `[*axes, *shape]`; valid: `[*axes]`."""
        seen = self.seen + valid.sum()
        share = valid.sum().to(self.mean.dtype) / seen.clamp(min=1)
        shift = masked_mean(values, valid) - self.mean
        variance = (1 - share) * (self.variance + share * shift.square())
        variance = variance + share * masked_variance(values, valid)
        return Moments(seen, self.mean + share * shift, variance)

    def normalize(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-CLIP, CLIP)

    def magnitude(self) -> Tensor:
        """The root mean square, or 1 while all values were zero.

        Unlike the deviation, it does not vanish when every value is the same.
        """
        square = self.variance + self.mean.square()
        return torch.where(square > 0, square, 1.0).sqrt()
