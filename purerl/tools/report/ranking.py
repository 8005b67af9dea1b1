"""Group runs by environment and setting, and order the settings by their final return."""

import math
from dataclasses import dataclass, replace

import numpy as np

from purerl.tools.report.reading import RunRecord
from purerl.tools.report.settings import grouped, labels_of
from purerl.tools.report.statistics import estimate


@dataclass(frozen=True)
class Entry:
    """The seeds of one setting. If none of them has a return, it has no score and no rank."""

    label: str
    runs: list[RunRecord]
    iqm: float = math.nan
    low: float = math.nan
    high: float = math.nan
    rank: int | None = None

    @property
    def failures(self) -> int:
        return sum(run.counts_as_worst for run in self.runs)

    @property
    def seeds_counted(self) -> int:
        return self.failures + sum(run.final_return is not None for run in self.runs)

    @property
    def provisional(self) -> bool:
        return any(run.unfinished for run in self.runs)

    @property
    def cut_off(self) -> int:
        return sum(run.cut_off for run in self.runs)

    @property
    def sources(self) -> str:
        return ", ".join(sorted({run.source for run in self.runs if run.source}))


@dataclass(frozen=True)
class Ranking:
    """The settings of one environment, best first. A failed seed counts as `worst`."""

    env_id: str
    entries: list[Entry]
    worst: float

    @property
    def runs(self) -> list[RunRecord]:
        return [run for entry in self.entries for run in entry.runs]


def rank(runs: list[RunRecord]) -> list[Ranking]:
    by_environment = grouped(runs, lambda run: run.setting["env.id"])
    return [_rank_environment(env_id, by_environment[env_id]) for env_id in sorted(by_environment)]


def _rank_environment(env_id: str, runs: list[RunRecord]) -> Ranking:
    groups = grouped(runs, lambda run: frozenset(run.setting.items())).values()
    labels = labels_of([seeds[0].setting for seeds in groups])
    worst = _lowest_return(runs)

    entries = [_score(label, seeds, worst) for label, seeds in zip(labels, groups, strict=True)]
    entries.sort(key=_best_first)
    ranked = [
        entry if math.isnan(entry.iqm) else replace(entry, rank=place)
        for place, entry in enumerate(entries, start=1)
    ]
    return Ranking(env_id, ranked, worst)


def _lowest_return(runs: list[RunRecord]) -> float:
    # The curves count too. Where every survivor ends well, a failure would otherwise cost nothing.
    finals = [run.final_return for run in runs if run.final_return is not None]
    troughs = [float(series.values.min()) for run in runs for series in run.series.values()]
    return min(finals + troughs, default=math.nan)


def _score(label: str, runs: list[RunRecord], worst: float) -> Entry:
    returns = [run.final_return for run in runs if run.final_return is not None]
    if not returns:
        return Entry(label, runs)
    returns += [worst for run in runs if run.counts_as_worst]
    iqm, low, high = estimate(np.array(returns)[:, None])
    return Entry(label, runs, iqm.item(), low.item(), high.item())


def _best_first(entry: Entry) -> tuple[float, float, str]:
    shortfall = math.inf if math.isnan(entry.iqm) else -entry.iqm
    return shortfall, entry.failures / len(entry.runs), entry.label
