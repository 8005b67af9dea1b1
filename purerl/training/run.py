"""One run, from its settings to its result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purerl.config import BOOKKEEPING, Experiment
from purerl.core.errors import PurerlError
from purerl.core.names import name_of
from purerl.core.trees import named_leaves
from purerl.runs.folder import RunFolder
from purerl.runs.reading import read_experiment
from purerl.training.journal import resume_command
from purerl.training.loop import Population
from purerl.training.plan import Plan
from purerl.training.processes import available_cores
from purerl.training.progress import Listener
from purerl.training.signals import StopRequest

FREE_ON_RESUME = (*BOOKKEEPING, "total_steps", "eval", "compile", "threads", "device")


@dataclass(frozen=True)
class Run:
    dir: Path
    summary: dict[str, Any]
    """The contents of `summary.json`."""
    signalled: bool = False
    """Whether a signal stopped it, and this process's own handler let the process live."""

    @property
    def score(self) -> float:
        """The final evaluation, or else the latest training return; NaN for a failed run."""
        scores = (
            []
            if self.summary["status"] == "failed"
            else [self.summary.get(k) for k in ("eval_return", "train_return")]
        )
        return next((float(score) for score in scores if score is not None), float("nan"))


def slug(text: str) -> str:
    """Text that is safe as a folder's name."""
    return re.sub(r"[^\w.,=+-]+", "_", text).strip("._-")[:100]


def label(experiment: Experiment) -> str:
    return slug(
        "-".join(
            name.rpartition(":")[2] for name in (experiment.algo.name(), name_of(experiment.env.id))
        )
    )


def start_run(experiment: Experiment, listener: Listener) -> Run:
    plan = Plan(experiment)
    plan.require_usable_origin()
    folder = (
        RunFolder(experiment.run_dir)
        if experiment.run_dir
        else RunFolder.fresh(Path("runs"), label(experiment))
    )
    with folder.claimed():
        if folder.is_used():
            raise PurerlError(
                f"{folder.path} already holds a run. Choose another run_dir, or continue it "
                f"with: {resume_command(folder)}"
            )
        folder.summary_file.unlink(missing_ok=True)
        return train_alone(plan, folder, listener)


def resumed_experiment(folder: RunFolder, changes: Mapping[str, Any]) -> Experiment:
    """The folder's experiment, with changes that leave it the same run."""
    experiment = read_experiment(folder, changes, with_env=True)
    saved = folder.read_config()
    before, after = (
        named_leaves(
            {key: data[key] for key in changes if key in data and key not in FREE_ON_RESUME}
        )
        for data in (saved, experiment.to_data())
    )
    if changed := [
        key.replace("/", ".") for key in before | after if before.get(key) != after.get(key)
    ]:
        raise PurerlError(
            f"A resumed run keeps its {', '.join(changed)}. To change that, start a new run with "
            f"init_from={folder.path}."
        )
    summary = folder.read_summary()
    if "total_steps" in changes and experiment.total_steps < min(
        summary.get("env_steps", 0), saved.get("total_steps", 0)
    ):
        raise PurerlError(
            f"The run has already taken {summary['env_steps']} steps. Give a larger total_steps."
        )
    return experiment


def continue_run(experiment: Experiment, changes: Mapping[str, Any], listener: Listener) -> Run:
    """Threads and compile mode change rounding, so they stay unless `changes` names them."""
    folder = RunFolder(experiment.run_dir or "")
    with folder.claimed():
        summary = folder.read_summary()
        if (
            experiment.compile == "auto"
            and "compile" not in changes
            and "threads" in summary
            and not summary["compiled"]
        ):
            listener.note(
                "Training eagerly, as this run did before. Give compile=auto to compile it."
            )
            experiment = experiment.model_copy(update={"compile": False})
        return train_alone(
            Plan(experiment),
            folder,
            listener,
            None if "threads" in changes else summary.get("threads"),
        )


def train_alone(
    plan: Plan, folder: RunFolder, listener: Listener, threads: int | None = None
) -> Run:
    population = Population(
        [(plan, folder)], listener, threads or plan.threads(1, available_cores())
    )
    journal, stop = population.journals[0], StopRequest()
    try:
        population.train(stop)
    finally:
        if journal.summary["status"] == "interrupted":
            listener.note(
                f"Stopped at step {journal.summary['env_steps']:,}. Continue with: "
                f"{resume_command(folder)}"
            )
    if journal.error:
        raise journal.error
    stop.pass_on()
    return Run(folder.path, journal.summary, signalled=bool(stop))
