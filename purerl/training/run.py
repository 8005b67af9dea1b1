"""One run, from its settings to its result."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.fingerprints import digest
from purerl.core.names import name_of
from purerl.runs.fingerprinting import ARRAY, provenances
from purerl.runs.folder import RunFolder
from purerl.runs.provenance import MIXED, Provenance, differences, flat_settings, listed
from purerl.runs.reading import read_experiment
from purerl.system.processes import available_cores
from purerl.system.progress import Listener
from purerl.system.stopping import StopRequest
from purerl.training.inheriting import with_origins_network
from purerl.training.journal import resume_command
from purerl.training.plan import Plan
from purerl.training.population import Population

FREE_ON_RESUME = ("total_steps", "eval", "compile", "threads", "device")


@dataclasses.dataclass(frozen=True)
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
    with provenances([experiment]) as (provenance,):
        plan = Plan(with_origins_network(experiment), provenance=provenance)
        plan.require_fit_to_start()
        folder = (
            RunFolder(experiment.run_dir)
            if experiment.run_dir
            else RunFolder.fresh(Path("runs"), label(experiment))
        )
        with folder.claimed():
            require_unused(folder)
            plan.provenance.write(folder)
            return train_alone(plan, folder, listener)


def require_unused(folder: RunFolder) -> None:
    if folder.is_used():
        raise PurerlError(
            f"{folder.path} already holds a run. Choose another run_dir, or continue it "
            f"with: {resume_command(folder)}"
        )
    folder.summary_file.unlink(missing_ok=True)


def resumed_experiment(folder: RunFolder, changes: Mapping[str, Any]) -> Experiment:
    """The folder's experiment, with changes that leave it the same run."""
    experiment = read_experiment(folder, changes, with_env=True)
    saved = folder.read_config()
    before, after = (
        flat_settings(
            {key: data[key] for key in changes if key in data and key not in FREE_ON_RESUME}
        )
        for data in (saved, experiment.to_data())
    )
    # A newer key, or a value that was saved as just its type, has nothing to differ from.
    known = {key for key in before if "<python " not in str(before[key])}
    changed = [
        key
        for key in before | after
        if (key in known or (key not in before and ".kwargs." in key))
        and before.get(key) != after.get(key)
    ]
    if changed:
        raise _another_run(folder, changed)
    summary = folder.read_summary()
    if "total_steps" in changes and experiment.total_steps < min(
        summary.get("env_steps", 0), saved.get("total_steps", 0)
    ):
        raise PurerlError(
            f"The run has already taken {summary['env_steps']} steps. Give a larger total_steps."
        )
    return experiment


def _another_run(folder: RunFolder, changed: list[str]) -> PurerlError:
    return PurerlError(
        f"A resumed run keeps its {', '.join(changed)}. To change that, start a new run with "
        f"init_from={folder.path}."
    )


def continue_run(experiment: Experiment, changes: Mapping[str, Any], listener: Listener) -> Run:
    folder = RunFolder(experiment.run_dir or "")
    experiment = experiment.model_copy(update={"algo": experiment.algo.as_chosen()})
    with folder.claimed(), provenances([experiment]) as (provenance,):
        plan = Plan(experiment, provenance=provenance)
        _carry_provenance_on(plan, folder, listener)
        return train_as_before(plan, folder, changes, listener)


def _carry_provenance_on(plan: Plan, folder: RunFolder, listener: Listener) -> None:
    """A run that two versions of the code have trained is like no run of either."""
    old, new = Provenance.read(folder, folder.read_config()), plan.provenance
    if old.recorded and folder.checkpoints.exists():
        values = differences(old.values, new.values)
        if arrays := [key for key in values if old.values.get(key, "").startswith(ARRAY)]:
            raise _another_run(folder, arrays)
        code = new.code | {key: old.code[key] for key in old.code.keys() & {"init_from"}}
        new = dataclasses.replace(new, code=code)
        edits = values + [key for key in differences(old.code, code) if key != MIXED]
        if edits and not plan.experiment.accept_edits:
            code[MIXED] = digest(old.values, old.code)[:12]
            listener.note(
                f"{listed(edits)} changed since this run was trained, so reports keep it apart "
                "from other seeds. If no result depends on that, resume with accept_edits=true."
            )
        elif MIXED in old.code and not plan.experiment.accept_edits:
            code[MIXED] = old.code[MIXED]
    new.write(folder)


def train_as_before(
    plan: Plan, folder: RunFolder, changes: Mapping[str, Any], listener: Listener
) -> Run:
    """Threads and compile mode change rounding, so they stay unless `changes` names them."""
    summary = folder.read_summary()
    was_eager = "threads" in summary and not summary["compiled"]
    if plan.compile == "auto" and "compile" not in changes and was_eager:
        listener.note("Training eagerly, as this run did before. Give compile=auto to compile it.")
        plan.compile = False
    threads = None if "threads" in changes else summary.get("threads")
    return train_alone(plan, folder, listener, threads)


def train_alone(
    plan: Plan, folder: RunFolder, listener: Listener, threads: int | None = None
) -> Run:
    population = Population([(plan, folder)], listener, threads or plan.threads(available_cores()))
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
