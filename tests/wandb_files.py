"""Read back what W&B recorded offline in a run folder."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class OfflineRun:
    """A run, without W&B's own keys (`_step` and so on). NaN is read as the string "NaN"."""

    id: str = ""
    name: str = ""
    project: str = ""
    entity: str | None = None
    group: str | None = None
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    x_axes: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)  # (type, name, paths of the staged files)
    exit_code: int | None = None  # None for a run that was never closed
    resumes: bool = False  # whether a sync adds to an existing run of this id
    starts: int = 0  # more than one for a resumed run


def read_offline_run(folder):
    """The run in `folder`. A resumed run's parts are joined in order, as `wandb sync` would."""
    files = Path(folder).glob("wandb/offline-run-*/*.wandb")
    parts = sorted(map(_records, files), key=lambda part: _opening(part)["start_time"])
    assert parts, f"no offline W&B run in {folder}"
    assert len({_opening(part)["run_id"] for part in parts}) == 1, "the parts have different ids"
    run = OfflineRun(starts=len(parts))
    for part in parts:
        opening = _opening(part)
        run.id, run.name = opening["run_id"], opening["display_name"]
        run.project, run.entity = opening["project"], opening.get("entity")
        run.group, run.tags = opening.get("run_group"), opening.get("tags", [])
        run.config = _public(opening["config"]["update"])
        run.resumes = opening.get("resume", False)
        run.exit_code = None
        for record in part:
            _apply(run, record["type"], record.get(record["type"], {}))
    return run


def _apply(run, kind, body):
    if kind == "history":
        run.history.append(_public(body["item"]))
    elif kind == "summary":
        run.summary |= _public(body.get("update", {}))
    elif kind == "metric":
        run.x_axes[body.get("glob_name") or body["name"]] = body.get("step_metric")
    elif kind == "artifact":
        files = [Path(entry["local_path"]) for entry in body["manifest"]["contents"]]
        run.artifacts.append((body["type"], body["name"], files))
    elif kind == "exit":
        run.exit_code = body.get("exit_code", 0)


def _records(file):
    printed = subprocess.run(
        [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)],
        env=os.environ | {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"},
        cwd=file.parent,
        capture_output=True,
        check=True,
        timeout=60,
    )
    return [json.loads(line) for line in printed.stdout.splitlines()]


def _opening(records):
    return next(record["run"] for record in records if record["type"] == "run")


def _public(values):
    return {key: value for key, value in values.items() if not key.startswith("_")}
