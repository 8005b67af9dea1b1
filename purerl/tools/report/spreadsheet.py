"""The rankings as tidy CSV files: one with a row for each setting, one with a row for each run."""

import csv
import math
import re
from pathlib import Path

from purerl.core.paths import replacing
from purerl.tools.report.ranking import Entry, Ranking
from purerl.tools.report.reading import RunRecord
from purerl.tools.report.settings import differing_keys

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")


def write_csv_files(rankings: list[Ranking], output: Path) -> list[Path]:
    keys = differing_keys([run.setting for ranking in rankings for run in ranking.runs])
    columns = list(dict.fromkeys(["env.id", "algo.name", *keys]))
    settings, runs = [], []
    for ranking in rankings:
        for entry in ranking.entries:
            shared: dict[str, object] = {key: entry.runs[0].setting.get(key) for key in columns}
            shared |= {"setting": entry.label, "rank": entry.rank}
            settings.append(shared | _setting_row(entry))
            runs += [shared | _run_row(run) for run in entry.runs]
    return [_write(output / "ranking.csv", settings), _write(output / "runs.csv", runs)]


def _setting_row(entry: Entry) -> dict[str, object]:
    return {
        "return_iqm": entry.iqm,
        "return_low": entry.low,
        "return_high": entry.high,
        "return_from": entry.sources,
        "episodes_cut_off": entry.cut_off,
        "seeds": len(entry.runs),
        "seeds_counted": entry.seeds_counted,
        "seeds_failed": entry.failures,
        "provisional": "true" if entry.provisional else "false",
    }


def _run_row(run: RunRecord) -> dict[str, object]:
    return {
        "run": run.name,
        "seed": run.seed,
        "status": run.status,
        "env_steps": run.env_steps,
        "return": run.final_return,
        "return_from": run.source,
        "episodes_cut_off": run.cut_off,
        "problem": run.problem,
    }


def _write(path: Path, rows: list[dict[str, object]]) -> Path:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, rows[0]))
        writer.writerows(map(_cell, row.values()) for row in rows)
    return path


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value)
    # A spreadsheet runs text that begins like a formula, unless an apostrophe comes first.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
