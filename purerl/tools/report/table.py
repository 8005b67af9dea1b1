"""The rankings in the terminal, with notes on whatever qualifies them."""

import math
from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from purerl.tools.report.ranking import Entry, Ranking
from purerl.tools.report.settings import CODE

_PROBLEMS_SHOWN = 10
_FEW_SEEDS = 5


def print_tables(console: Console, rankings: list[Ranking], skipped: list[str]) -> None:
    for ranking in rankings:
        console.print(ranking.env_id, style="bold")
        console.print(_table(ranking))
        for note in [*_caveats(ranking), *_problems(ranking)]:
            console.print(note, soft_wrap=True)
        console.print()
    for line in skipped:
        console.print(line, style="yellow", soft_wrap=True)


def _table(ranking: Ranking) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("Setting", overflow="fold")
    for header in ("Return", "95% interval", "Steps"):
        table.add_column(header, justify="right", no_wrap=True)
    for header in ("Seeds", "From"):
        table.add_column(header, no_wrap=True)

    decimals = _decimals(ranking)
    for entry in ranking.entries:
        low, iqm, high = (f"{value:.{decimals}f}" for value in (entry.low, entry.iqm, entry.high))
        table.add_row(
            f"{'*' if entry.provisional else ''}{entry.rank or '-'}",
            entry.label,
            "-" if math.isnan(entry.iqm) else iqm,
            "-" if math.isnan(entry.low) else f"[{low}, {high}]",
            _steps(entry),
            _seeds(entry),
            (entry.sources.replace(", ", "\n") or "-") + " (cut off)" * bool(entry.cut_off),
        )
    return table


def _decimals(ranking: Ranking) -> int:
    """Enough for four digits of a typical return, and the same for the whole column."""
    sizes = sorted(abs(entry.iqm) for entry in ranking.entries if entry.rank and entry.iqm)
    return max(0, 3 - math.floor(math.log10(sizes[len(sizes) // 2]))) if sizes else 1


def _steps(entry: Entry) -> str:
    """How far the least advanced seed with a return has come."""
    steps = [run.env_steps for run in entry.runs if run.final_return is not None]
    return f"{min(steps):,}" if steps else "-"


def _seeds(entry: Entry) -> str:
    statuses = Counter(run.status for run in entry.runs)
    if list(statuses) == ["finished"]:
        return str(len(entry.runs))
    return "\n".join(f"{count} {status}" for status, count in sorted(statuses.items()))


def _caveats(ranking: Ranking) -> Iterator[str]:
    ranked = [entry for entry in ranking.entries if entry.rank]
    sources = {run.source for run in ranking.runs}
    if any(entry.seeds_counted > 1 for entry in ranked):
        yield "Return: the interquartile mean across seeds, with a bootstrap interval."
    if any(1 < entry.seeds_counted < _FEW_SEEDS for entry in ranked):
        yield f"With fewer than {_FEW_SEEDS} seeds, an interval understates the uncertainty."
    if "latest eval" in sources:
        yield "latest eval: a run has no final evaluation, so its latest one is used."
    if "training" in sources:
        yield "training: a run has no evaluation, so its latest training episodes are used."
    if any(entry.cut_off for entry in ranked):
        yield "cut off: some episodes had not ended at eval.max_steps, so the return is partial."
    if any(CODE in run.setting for run in ranking.runs):
        yield "code: your code or data differed between these runs, as each provenance.json shows."
    if any(entry.provisional for entry in ranking.entries):
        yield "* Provisional: some runs have not finished."
    if any(entry.failures for entry in ranked):
        yield f"A failed or diverged seed counts as {ranking.worst:g}, the lowest return seen."
    for entry in ranked:
        if len({run.seed for run in entry.runs}) < len(entry.runs):
            yield f"#{entry.rank} has runs with the same seed, which are not independent."


def _problems(ranking: Ranking) -> Iterator[str]:
    troubled = [run for run in ranking.runs if run.problem]
    for run in troubled[:_PROBLEMS_SHOWN]:
        yield f"{run.name} (seed {run.seed}, {run.status}): {run.problem}"
    if len(troubled) > _PROBLEMS_SHOWN:
        yield f"{len(troubled) - _PROBLEMS_SHOWN} more are listed in runs.csv."
