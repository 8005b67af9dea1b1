"""The interquartile mean across seeds, and its percentile bootstrap interval."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """An interquartile mean and its 95% interval. NaN stands for what too few seeds cannot give."""

    iqm: Floats
    low: Floats
    high: Floats


def estimate(returns: Floats) -> Estimate:
    """From `[seed, point]` to `[point]`. A seed that is NaN at a point is left out there."""
    iqm, low, high = np.full((3, returns.shape[1]), np.nan)
    ordered = np.sort(returns, axis=0)  # NaN sorts last.
    present = np.count_nonzero(~np.isnan(returns), axis=0)
    for seeds in set(present.tolist()) - {0}:
        points = present == seeds
        values = ordered[:seeds, points]
        iqm[points] = values[_middle_half(seeds)].mean(axis=0)
        if seeds > 1:
            resampled = _bootstrap_weights(seeds) @ values
            low[points], high[points] = np.percentile(resampled, [2.5, 97.5], axis=0)
    return Estimate(iqm, low, high)


def _middle_half(seeds: int) -> slice:
    return slice(seeds // 4, seeds - seeds // 4)


@functools.lru_cache(maxsize=16)
def _bootstrap_weights(seeds: int) -> Floats:
    """`[resample, seed]`: the share of each sorted seed in the interquartile mean of a resample.

    The share depends only on the seed's place in the order, so one matrix serves every setting
    and every point of a curve.
    """
    draws = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds))
    kept = np.sort(draws, axis=1)[:, _middle_half(seeds)]
    weights = np.zeros((_RESAMPLES, seeds))
    np.add.at(weights, (np.arange(_RESAMPLES)[:, None], kept), 1 / kept.shape[1])
    return weights
