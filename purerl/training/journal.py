"""A run's record: its config, metrics, summary and error, and their copy in W&B."""

import contextlib
import errno
import secrets
import shlex
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

from purerl.config import Experiment
from purerl.core.errors import PurerlError, first_line
from purerl.runs.checkpoints import Checkpoints
from purerl.runs.folder import RunFolder
from purerl.runs.wandb_logger import WandbLogger
from purerl.system.progress import Listener

ERROR_FILE = "error.txt"
NO_SCORE = {"eval_return": None, "eval_cut_off": None}
PACKAGES = ("purerl", "torch", "numpy", "gymnasium")


def resume_command(folder: RunFolder) -> str:
    return f"purerl resume {shlex.quote(str(folder.path))}"


def versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES}


class Journal:
    """Until a run has ended its summary says `interrupted`, which is what a kill would make it."""

    def __init__(self, experiment: Experiment, folder: RunFolder, listener: Listener) -> None:
        self.experiment, self.folder, self.listener = experiment, folder, listener
        self.name = str(folder.path)
        self.error: Exception | None = None
        self.ended = False
        self.wandb: WandbLogger | None = None
        self.summary: dict[str, Any] = {
            "env_steps": 0,
            "compiled": False,
            "seconds": 0.0,
        } | folder.read_summary()
        self._untouched = self.summary.get("status") == "finished"
        """A finished run stays so until its checkpoint has been read."""
        self.summary |= {"status": "interrupted", "error": None} | NO_SCORE
        self.summary.setdefault("run_id", secrets.token_hex(8))
        self.logged_steps = self._timed_steps = 0
        self._clock = self._logged_at = time.perf_counter()

    def open(self) -> None:
        if not Checkpoints(self.folder).all():
            self._write_config()
            self.folder.write_summary(self.summary)
        if (wandb := self.experiment.wandb).mode != "disabled":
            self.wandb = WandbLogger(
                **wandb.model_dump(),
                run_id=self.summary["run_id"],
                folder=self.folder.path,
                config=self.experiment.to_data(),
                notify=self.listener.note,
            )

    def begin(self, facts: dict[str, Any], saved: dict[str, Any] | None) -> None:
        """Training starts, from the checkpoint `saved` if there is one."""
        if saved:
            self.logged_steps, self.summary["seconds"] = saved["logged_steps"], saved["seconds"]
        self._untouched, self._timed_steps = False, facts["env_steps"]
        self._write_config()
        self.folder.rewind_metrics(self.logged_steps)
        (self.folder.path / ERROR_FILE).unlink(missing_ok=True)
        self.write_summary(facts)
        self._clock = self._logged_at = time.perf_counter()
        self.listener.advance(self.name, facts["env_steps"], None)

    def timings(self, env_steps: int) -> dict[str, float]:
        """The start of a row of metrics."""
        speed = (env_steps - self._timed_steps) / (time.perf_counter() - self._logged_at)
        return {"env_steps": env_steps, "seconds": self._seconds(), "steps_per_second": speed}

    def log(self, row: dict[str, Any], scores: dict[str, float]) -> None:
        if self.logged_steps == row["env_steps"]:  # Its row lacks only the score.
            row = row | next(reversed(self.folder.read_metrics()), {})
            self.folder.rewind_metrics(self.logged_steps - 1)
        self.folder.append_metrics(row | scores)
        if self.wandb:
            self.wandb.log(row | scores)
        self.logged_steps = self._timed_steps = row["env_steps"]
        self._logged_at = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {"logged_steps": self.logged_steps, "seconds": self._seconds()}

    def write_summary(self, changes: dict[str, Any]) -> None:
        self.summary |= changes
        self.folder.write_summary(self.summary)

    def fail(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error = PurerlError(
                f"The disk is full ({error.strerror}). The last checkpoint is intact. "
                f"Make room, and then run: {resume_command(self.folder)}"
            )
        self.error = error
        reason = (
            " ".join(str(error).split()) if isinstance(error, PurerlError) else first_line(error)
        )
        self.summary |= {"status": "failed", "error": reason} | NO_SCORE
        with contextlib.suppress(OSError):
            if not self._untouched:
                self.folder.write_summary(self.summary)
            if not isinstance(error, PurerlError):
                (self.folder.path / ERROR_FILE).write_text(
                    "".join(traceback.format_exception(error)), "utf-8"
                )
        self.end()

    def close(self) -> None:
        if self.wandb:
            self.wandb.wait()

    def end(self, policy: Path | None = None) -> None:
        self.ended = True
        if self.wandb:
            self.wandb.finish(self.summary, policy, failed=self.error is not None)
        self.listener.end(self.name, self.summary["status"])

    def _seconds(self) -> float:
        """Of training and evaluation, over all of the run's processes."""
        now = time.perf_counter()
        self.summary["seconds"] += now - self._clock
        self._clock = now
        return float(self.summary["seconds"])

    def _write_config(self) -> None:
        self.folder.write_config(self.experiment.to_data() | {"run_dir": self.name})
