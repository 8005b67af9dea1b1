"""Find the run folders under a path, and keep of each what a report needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purerl.core.errors import PurerlError
from purerl.runs.folder import RunFolder
from purerl.runs.provenance import EPISODE_LIMIT, Provenance
from purerl.tools.report.settings import CODE, as_text, grouped, setting_of, versions_of
from purerl.tools.report.statistics import Floats

TRAINING, EVALUATION = "episode/return", "eval/return"

# What a file raises if it is unreadable, or parses but holds the wrong kind of thing.
_DAMAGE = (PurerlError, OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


class Series(NamedTuple):
    """The finite values of one metric, in order of steps, and the weight of each in a mean."""

    steps: Floats
    values: Floats
    weights: Floats


@dataclass
class RunRecord:
    name: str
    setting: dict[str, str]
    seed: str
    code: dict[str, str]
    status: str = "damaged"
    env_steps: int = 0
    final_return: float | None = None
    source: str = ""
    cut_off: int = 0
    """How many of the episodes behind `final_return` were."""
    problem: str = ""
    series: dict[str, Series] = field(default_factory=dict)
    curve_is_cut: bool = False

    @property
    def counts_as_worst(self) -> bool:
        return self.status in ("failed", "diverged")

    @property
    def unfinished(self) -> bool:
        return self.status in ("running", "interrupted", "queued")


def read_runs(path: Path) -> tuple[list[RunRecord], list[str]]:
    """The runs under `path`, and a line about each folder whose config cannot be read."""
    advice = "Give the run_dir of a run or of a sweep."
    if not path.is_dir():
        cause = "is a file, not a folder" if path.exists() else "does not exist"
        raise PurerlError(f"{path} {cause}. {advice}")
    runs, skipped = [], []
    for folder in _find_folders(path, seen=set()):
        name = as_text(path.resolve().name if folder == path else folder.relative_to(path))
        try:
            runs.append(_read_run(RunFolder(folder), name))
        except _DAMAGE as error:
            skipped.append(f"{name} is left out: {_one_line(error)}")
    if not runs:
        cause = skipped[0] if skipped else "No folder in it has a config.yaml."
        raise PurerlError(f"{path} holds no readable run. {cause}\n{advice}")
    for rivals in grouped(runs, lambda run: run.setting["env.id"]).values():
        for run, version in zip(rivals, versions_of([run.code for run in rivals]), strict=True):
            run.setting |= {CODE: version} if version else {}
    return runs, skipped


def _find_folders(path: Path, seen: set[Path]) -> Iterator[Path]:
    # Links are followed, so that runs from several places can be gathered, but each counts once.
    if (real := path.resolve()) in seen:
        return
    seen.add(real)
    try:
        names = sorted(child.name for child in path.iterdir())
    except OSError:
        yield path  # Reading it fails too, and that is reported.
        return
    if "config.yaml" in names or "metrics.jsonl" in names:
        yield path
        if "summary.json" in names or "metrics.jsonl" in names:
            return  # W&B keeps a config.yaml of its own inside a run.
    for name in names:
        if not name.startswith(".") and (path / name).is_dir():
            yield from _find_folders(path / name, seen)


def _read_run(folder: RunFolder, name: str) -> RunRecord:
    config = folder.read_config()
    provenance = Provenance.read(folder, config)
    setting, seed = setting_of(config, provenance), as_text(config.get("seed"))
    run = RunRecord(name, setting, seed, dict(provenance.code))
    if "env.id" not in run.setting:
        raise PurerlError(f"{folder.config_file} has no env.id.")

    # The summary and the metrics are each of use without the other.
    try:
        rows = folder.read_metrics()
        run.series = _series_in(rows)
        run.curve_is_cut = any(row.get("eval/cut_off") for row in rows)
        run.env_steps = int(rows[-1]["env_steps"]) if rows else 0
    except _DAMAGE as error:
        rows, run.problem = [], f"cannot read its metrics: {_one_line(error)}"
    try:
        _read_outcome(run, folder, rows)
    except _DAMAGE as error:
        run.problem = f"cannot read its summary: {_one_line(error)}"
    if EPISODE_LIMIT in provenance.defaults and not run.cut_off:  # No default limit changed it.
        run.setting[EPISODE_LIMIT] = as_text(None)
    return run


def _series_in(rows: list[dict[str, Any]]) -> dict[str, Series]:
    series = {}
    for metric in (TRAINING, EVALUATION):
        points = [
            (row["env_steps"], row[metric], row.get("episode/count") or 1)
            for row in rows
            if row.get(metric) is not None
        ]
        table = np.array(points, dtype=np.float64).reshape(-1, 3)
        table = table[np.isfinite(table).all(axis=1)]
        if len(table):
            steps, values, episodes = table[table[:, 0].argsort(kind="stable")].T
            weights = episodes if metric == TRAINING else np.ones_like(values)
            series[metric] = Series(steps, values, weights)
    return series


def _read_outcome(run: RunRecord, folder: RunFolder, rows: list[dict[str, Any]]) -> None:
    summary = folder.read_summary()
    # A live run's metrics are ahead of its summary.
    run.env_steps = max(run.env_steps, int(summary.get("env_steps") or 0))
    if summary.get("status") == "failed":
        run.status, run.problem = "failed", as_text(summary.get("error") or "no error was recorded")
        return

    run.final_return, run.source = _final_return(summary, rows)
    if run.source.endswith("eval"):
        counts = [row["eval/cut_off"] for row in rows if "eval/cut_off" in row]
        run.cut_off = int(summary.get("eval_cut_off") or (counts[-1] if counts else 0))
    if run.final_return is not None and not math.isfinite(run.final_return):
        run.status, run.problem = "diverged", f"its return is {run.final_return}"
        run.final_return, run.source = None, ""
    elif summary.get("status") == "finished":
        run.status = "finished"
    elif run.env_steps == 0:
        run.status = "queued"
    else:
        run.status = "running" if folder.is_running() else "interrupted"


def _final_return(summary: dict[str, Any], rows: list[dict[str, Any]]) -> tuple[float | None, str]:
    """The best evidence of how good the run's last policy is, and where it comes from."""

    def latest(metric: str) -> Any:
        return next((row[metric] for row in reversed(rows) if row.get(metric) is not None), None)

    for value, source in [
        (summary.get("eval_return"), "final eval"),
        (latest(EVALUATION), "latest eval"),
        (summary.get("train_return"), "training"),
        (latest(TRAINING), "training"),
    ]:
        if value is not None:
            return float(value), source
    return None, ""


def _one_line(error: Exception) -> str:
    message = str(error) if isinstance(error, PurerlError) else f"{type(error).__name__}: {error}"
    return as_text(" ".join(message.split()))
