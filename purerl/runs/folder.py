"""The files of a run folder. Everything read from one is plain data."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import yaml

from purerl.core.errors import PurerlError
from purerl.core.paths import absolute, replacing
from purerl.runs.migrations import upgraded_config


class RunFolder:
    """`config.yaml`, `metrics.jsonl`, `summary.json` and `checkpoints/` of one run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(path)
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.summary_file = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self._lock_file = self.path / ".lock"

    @classmethod
    def fresh(cls, parent: Path, label: str) -> "RunFolder":
        """A new folder under `parent`, distinct from any other made in the same second."""
        (parent := absolute(parent)).mkdir(parents=True, exist_ok=True)
        path = tempfile.mkdtemp(prefix=f"{label}-{datetime.now():%Y%m%d-%H%M%S}-", dir=parent)
        Path(path).chmod(parent.stat().st_mode & 0o777)
        return cls(path)

    def exists(self) -> bool:
        return self.config_file.is_file()

    def is_used(self) -> bool:
        """Whether a new run would lose something. One that failed at its start has nothing."""
        if self.checkpoints.exists() or self.read_metrics():
            return True
        return self.exists() and self.read_summary().get("status") != "failed"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the folder's only writer. The claim also ends with this process."""
        lock = filelock.FileLock(self._lock_file)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            raise PurerlError(
                f"Another process is training in {self.path}. Stop it, or choose another run_dir."
            ) from None
        except OSError as error:
            raise PurerlError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another run_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_running(self) -> bool:
        if not os.access(self._lock_file, os.W_OK):
            return False
        try:
            with filelock.FileLock(self._lock_file, timeout=0):
                return False
        except filelock.Timeout:
            return True

    def read_config(self) -> dict[str, Any]:
        if not self.exists():
            raise PurerlError(f"{self.path} is not a run folder: it has no config.yaml.")
        try:
            config = yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError as error:
            raise PurerlError(f"{self.config_file} is not plain YAML: {error}") from None
        if not isinstance(config, dict):
            raise PurerlError(f"{self.config_file} does not hold a mapping of settings.")
        return upgraded_config(config, self.checkpoints)

    def write_config(self, config: dict[str, Any]) -> None:
        with replacing(self.config_file) as partial:
            partial.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")

    def read_summary(self) -> dict[str, Any]:
        """The summary, which is empty for a run that has not begun."""
        if not self.summary_file.is_file():
            return {}
        try:
            return dict(json.loads(self.summary_file.read_bytes()))
        except ValueError as error:
            raise PurerlError(f"{self.summary_file} is damaged: {error}") from None

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary_file) as partial:
            partial.write_text(json.dumps(summary, indent=2) + "\n", "utf-8")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Every whole row. A live or killed run may end in half a line, which is left out."""
        if not self.metrics_file.is_file():
            return []
        lines = self.metrics_file.read_text("utf-8-sig").split("\n")[:-1]
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise PurerlError(f"{self.metrics_file} is damaged: {error}") from None

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, env_steps: int) -> None:
        """Drop the rows after a checkpoint, which the resumed run will write again."""
        if not self.metrics_file.is_file():
            self.metrics_file.touch()
            return
        rows = [row for row in self.read_metrics() if row["env_steps"] <= env_steps]
        with replacing(self.metrics_file) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
