"""One learning curve for a setting, from seeds that logged at different steps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from purerl.tools.report.reading import EVALUATION, TRAINING, RunRecord, Series
from purerl.tools.report.statistics import Estimate, Floats, estimate

_POINTS = 100
_EVALUATIONS_FOR_A_CURVE = 5


class Curve(NamedTuple):
    steps: Floats
    returns: Estimate
    complete: NDArray[np.bool_]  # False at the steps that some seed has yet to reach.


def choose_metric(runs: list[RunRecord]) -> str:
    """Evaluation if most runs have enough of it to draw, or there is nothing else."""
    trained = [run for run in runs if TRAINING in run.series]
    evaluated = sum(
        len(run.series[EVALUATION].steps) >= _EVALUATIONS_FOR_A_CURVE
        for run in trained
        if EVALUATION in run.series
    )
    return EVALUATION if not trained or 2 * evaluated > len(trained) else TRAINING


def learning_curve(runs: list[RunRecord], metric: str, worst: float) -> Curve | None:
    logged = [run.series.get(metric) for run in runs]
    seeds = [None if series is None else _thin(series) for series in logged]
    drawn = [series for series in seeds if series is not None]
    if not drawn:
        return None
    start = max(series.steps[0] for series in drawn)
    steps = np.unique(np.concatenate([series.steps for series in drawn]))
    steps = steps[steps >= start]
    if len(steps) > _POINTS:
        steps = np.linspace(start, steps[-1], _POINTS)

    returns = np.empty((len(runs), len(steps)))
    complete = np.ones(len(steps), dtype=bool)
    for row, run, series in zip(returns, runs, seeds, strict=True):
        # Dropping a failed seed would make the curve rise just when things go wrong.
        absent = worst if run.counts_as_worst else np.nan
        if series is None:
            row[:] = absent
        else:
            after_end = None if run.status == "finished" else absent
            row[:] = np.interp(steps, series.steps, series.values, right=after_end)
        if run.unfinished:
            complete &= ~np.isnan(row)
    return Curve(steps, estimate(returns), complete)


def _thin(series: Series) -> Series:
    """Average a long series in equal spans of steps. Sampling it would keep all of its noise."""
    if len(series.steps) <= _POINTS:
        return series
    edges = np.linspace(series.steps[0], series.steps[-1], _POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(series.steps, edges))
    weights = np.add.reduceat(series.weights, starts)
    values = np.add.reduceat(series.values * series.weights, starts) / weights
    return Series(np.maximum.reduceat(series.steps, starts), values, weights)
