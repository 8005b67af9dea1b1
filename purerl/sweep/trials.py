"""A sweep's trials: each is known by its settings, and has a run folder of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.fingerprints import digest
from purerl.core.trees import named_leaves
from purerl.envs.making import is_instance
from purerl.envs.task import Task
from purerl.runs.folder import RunFolder
from purerl.runs.provenance import BOOKKEEPING, Provenance, flat_settings
from purerl.sweep.matching import Identity, Request
from purerl.system.memory import usable_memory
from purerl.training.inheriting import with_origins_network
from purerl.training.plan import Plan, task_of

BYTES_PER_TRIAL = 400_000
"""For its composed config and its plan."""


@dataclass(eq=False)
class Trial:
    plan: Plan
    folder: RunFolder
    group: str
    """Equal for trials that can be members of one population."""

    @property
    def status(self) -> str | None:
        return self.folder.read_summary().get("status")

    @property
    def is_done(self) -> bool:
        """Not if its score would now be taken another way."""
        summary, settings = self.folder.read_summary(), self.plan.experiment.eval
        if summary.get("status") != "finished":
            return False
        if "eval_cut_off" not in summary and self.plan.task.wraps_rewards and settings.episodes:
            return False  # Before 0.4.0, the wrapped reward was the score.
        return self.folder.read_config()["eval"]["max_steps"] == settings.max_steps or not any(
            row.get("eval/cut_off") for row in self.folder.read_metrics()[-1:]
        )


def most_trials() -> int:
    """Plans may take half of the memory, which leaves the rest for training."""
    return usable_memory() // 2 // BYTES_PER_TRIAL


def require_room_for(count: int) -> None:
    if count > (most := most_trials()):
        raise PurerlError(
            f"A sweep of {count:,} trials or more would not fit in memory: each is planned before "
            f"any starts. Run up to {most:,} at a time; several sweeps can share one run_dir."
        )


def in_sweep(experiment: Experiment, sweep: Path) -> Experiment:
    """The trials of a sweep form one group in W&B."""
    wandb = experiment.wandb.model_copy(update={"group": experiment.wandb.group or sweep.name})
    return experiment.model_copy(update={"wandb": wandb})


def plan_trials(
    experiments: Sequence[Experiment], provenances: Sequence[Provenance], sweep: Path
) -> list[tuple[Plan, str, Request]]:
    """Check every trial before any starts. Each plan comes with its group."""
    tasks: dict[str, Task] = {}
    leaders: dict[str, Plan] = {}
    planned = []
    labels = _labels(experiments)
    for given, provenance, label in zip(experiments, provenances, labels, strict=True):
        experiment, play = with_origins_network(in_sweep(given, sweep)), given.self_play
        values = {k: v for k, v in provenance.values.items() if k.startswith("env.")}
        key = digest(given.to_data()["env"], values, provenance.code, play and [play.teams])
        if key not in tasks:
            tasks[key] = task_of(experiment)
        if is_instance(experiment.env.id):
            raise PurerlError(
                "Trials cannot share one environment instance. Give a class or a factory."
            )
        group = _group(experiment, provenance, tasks[key])
        plan = Plan(experiment, tasks[key], leaders.get(group), provenance)
        plan.require_fit_to_start()
        leaders.setdefault(group, plan)
        identity = Identity(flat_settings(plan.experiment.to_data()), plan.provenance)
        planned.append((plan, group, Request(identity, label, experiment.accept_edits)))
    return planned


def _group(experiment: Experiment, provenance: Provenance, task: Task) -> str:
    groups = (experiment.algo, *experiment.rewards.values(), experiment.cloning)
    # Schedules and environments on the host stay outside the program.
    values = {
        key: value
        for key, value in provenance.values.items()
        if not (key.startswith("env.") or key.endswith("_schedule"))
    }
    return digest(
        experiment.program_shapes(),
        task.shapes(),
        task.tensor_env and id(task),  # It is part of the program.
        [each.loop_settings() for each in groups if each],
        values,
        [each if isinstance(each, str) else id(each) for each in experiment.net.user_modules()],
        [id(type(each)) for each in groups],
        [experiment.total_steps, experiment.compile, experiment.threads, not experiment.self_play],
    )


def _labels(experiments: Sequence[Experiment]) -> list[str]:
    """The settings in which the trials differ, as `algo.lr=0.001,seed=0`."""
    rows = [
        named_leaves({k: v for k, v in each.to_data().items() if k not in BOOKKEEPING})
        for each in experiments
    ]
    shared = [key for key in rows[0] if all(key in row for row in rows)]
    varying = [key for key in shared if any(row[key] != rows[0][key] for row in rows)]
    if "algo/name" in varying:
        varying = ["algo/name", *(key for key in varying if not key.startswith("algo/"))]
    return [",".join(f"{key.replace('/', '.')}={row[key]}" for key in varying) for row in rows]
