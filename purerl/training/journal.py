"""All that a run writes to its folder: metrics, evaluations, checkpoints and the summary."""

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
from purerl.runs.files import write_file
from purerl.runs.folder import RunFolder
from purerl.runs.wandb_logger import WandbLogger
from purerl.system.progress import Listener
from purerl.training.member import Member
from purerl.training.scores import Scores

EVALUATIONS_PER_RUN = 5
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
        self.checkpoints = Checkpoints(folder)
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
        self._saved_steps = self._logged_steps = self._seen_steps = 0
        self.scores = Scores(experiment.eval, self.checkpoints, listener.note)
        self._clock = self._saved_at = self._logged_at = time.perf_counter()

    def open(self) -> None:
        if not self.checkpoints.all():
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

    def start(self, member: Member, runtime: dict[str, Any], compile_seconds: float) -> None:
        """Begin the member, or bring it back from the newest checkpoint."""
        self.runtime = runtime
        if self.checkpoints.all():
            path, saved = self.checkpoints.read("last", self.listener.note, whole=True)
            if not member.restore(saved, path, self.checkpoints):
                self.listener.note(
                    "The environments' state could not be restored, so their open episodes restart."
                )
            if changes := [
                f"{k} was {v}, now {runtime.get(k)}"
                for k, v in saved["runtime"].items()
                if runtime.get(k) != v
            ]:
                self.listener.note(
                    f"Rounding may differ from an unbroken run: {'; '.join(changes)}."
                )
            self.checkpoints.set_aside_after(path)
            self._logged_steps, self.summary["seconds"] = saved["logged_steps"], saved["seconds"]
            self.scores.restore(saved)
            self._write_config()
        else:
            member.begin()
        self._untouched = False
        self.folder.rewind_metrics(self._logged_steps)
        (self.folder.path / ERROR_FILE).unlink(missing_ok=True)
        self._saved_steps = self._seen_steps = self._speed_steps = member.env_steps
        layouts = {
            k: v
            for agent in member.plan.agents.values()
            for k, v in agent.nets.inputs.layouts().items()
        }
        self.summary |= runtime | {"compile_seconds": compile_seconds, "image_layouts": layouts}
        self._write_summary(member)
        self._clock = self._saved_at = self._logged_at = time.perf_counter()
        self.listener.advance(self.name, member.env_steps, None)

    def write_once(self, member: Member) -> None:
        """The folder of a run that the user's own loop has trained."""
        self.runtime = {"versions": versions()}
        self._write_config()
        self.folder.rewind_metrics(0)
        self.summary |= self.runtime
        self.finish(member, evaluate=False)

    def after_iteration(self, member: Member) -> None:
        experiment, before, steps = self.experiment, self._seen_steps, member.env_steps
        self._seen_steps = steps
        self.listener.advance(self.name, steps, member.episodes[member.team].recent_return)
        if steps >= experiment.total_steps:
            return  # `finish` does the rest.

        def crossed(every: int | None) -> bool:
            return every is not None and steps // every > before // every

        every = experiment.eval.every or -(-experiment.total_steps // EVALUATIONS_PER_RUN)
        evaluate = crossed(every) and bool(experiment.eval.episodes) and member.evaluates_in_mid_run
        if evaluate or crossed(experiment.log.every):
            self._log(member, evaluate)
        seconds = experiment.checkpoint.seconds
        if crossed(experiment.checkpoint.every) or (
            seconds and time.perf_counter() - self._saved_at > seconds
        ):
            self.save(member)

    def finish(self, member: Member, *, evaluate: bool) -> None:
        """End at `total_steps`, or earlier with a checkpoint to go on from."""
        done = member.env_steps >= self.experiment.total_steps
        scored = self.scores.at(member.env_steps) is not None
        if evaluate and self.experiment.eval.episodes and not scored:
            if member.env_steps > self._saved_steps:
                self.save(member)  # An evaluation that fails must not cost the training.
            self._log(member, evaluate=True)
        elif evaluate and self._logged_steps < member.env_steps:
            self._log(member, evaluate=False)
        self.save(member)
        if score := self.scores.at(member.env_steps):
            self.summary |= {"eval_return": score.mean, "eval_cut_off": score.cut_off}
        self.summary["status"] = "finished" if done else "interrupted"
        self._write_summary(member)
        if self.wandb:  # The checkpoint would also upload the optimiser and the environments.
            write_file(self.checkpoints.policy, member.policies_as_data())
        self._end(self.checkpoints.policy)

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
        self._end()

    def close(self) -> None:
        if self.wandb:
            self.wandb.wait()

    def _end(self, policy: Path | None = None) -> None:
        self.ended = True
        if self.wandb:
            self.wandb.finish(self.summary, policy, failed=self.error is not None)
        self.listener.end(self.name, self.summary["status"])

    def _log(self, member: Member, evaluate: bool) -> None:
        now = time.perf_counter()
        row = {
            "env_steps": member.env_steps,
            "seconds": self._seconds(),
            "steps_per_second": (member.env_steps - self._speed_steps) / (now - self._logged_at),
        }
        row |= member.take_metrics()
        scores = self.scores.evaluate(member) if evaluate else {}
        if self._logged_steps == member.env_steps:  # Its row lacks only the score.
            row |= next(reversed(self.folder.read_metrics()), {})
            self.folder.rewind_metrics(member.env_steps - 1)
        row |= scores
        self.folder.append_metrics(row)
        if self.wandb:
            self.wandb.log(row)
        self._logged_steps = self._speed_steps = member.env_steps
        self._logged_at = time.perf_counter()

    def save(self, member: Member) -> None:
        member.require_finite_weights()
        own = {
            "runtime": self.runtime,
            **self.scores.state_dict(),
            "logged_steps": self._logged_steps,
            "seconds": self._seconds(),
        }
        self.checkpoints.save(
            member.env_steps, member.save(self.checkpoints) | own, self.experiment.checkpoint.keep
        )
        self._write_summary(member)
        self._saved_at, self._saved_steps = time.perf_counter(), member.env_steps

    def _seconds(self) -> float:
        """Of training and evaluation, over all of the run's processes."""
        now = time.perf_counter()
        self.summary["seconds"] += now - self._clock
        self._clock = now
        return float(self.summary["seconds"])

    def _write_config(self) -> None:
        self.folder.write_config(self.experiment.to_data() | {"run_dir": self.name})

    def _write_summary(self, member: Member) -> None:
        self.summary |= {
            "env_steps": member.env_steps,
            "train_return": member.episodes[member.team].recent_return,
            "best_eval_return": (best := self.scores.best) and best.mean,
            "best_eval_cut_off": best and best.cut_off,
        }
        self.folder.write_summary(self.summary)
