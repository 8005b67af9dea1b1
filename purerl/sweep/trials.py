"""A sweep's trials: each is known by its settings, and has a run folder of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from purerl.config import BOOKKEEPING, Experiment
from purerl.core.errors import PurerlError
from purerl.core.trees import named_leaves
from purerl.envs.task import Task
from purerl.runs.folder import RunFolder
from purerl.training.compiler.cache import digest
from purerl.training.plan import Plan, task_of
from purerl.training.run import slug
from purerl.training.sizes import usable_memory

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


def most_trials() -> int:
    """Plans may take half of the memory, which leaves the rest for training."""
    return usable_memory() // 2 // BYTES_PER_TRIAL


def require_room_for(count: int) -> None:
    if count > (most := most_trials()):
        raise PurerlError(
            f"A sweep of {count:,} trials or more would not fit in memory: each is planned before "
            f"any starts. Run up to {most:,} at a time; several sweeps can share one run_dir."
        )


def identity(experiment: Experiment) -> str:
    """The default precision is left out, as it is from the names of format 1's first folders."""
    unset = ("precision",) if experiment.precision == "float32" else ()
    data = experiment.to_data()
    return digest({key: data[key] for key in data if key not in (*BOOKKEEPING, *unset)})[:10]


def trial_folder(sweep: Path, trial_id: str, label: str) -> RunFolder:
    """The folder that holds this trial, whatever it was labelled then, or else a new one."""
    if RunFolder(sweep).exists():
        raise PurerlError(f"{sweep} holds a single run. Choose another run_dir for the sweep.")
    return RunFolder(
        next(sweep.glob(f"*-{trial_id}"), sweep / f"{slug(label) or 'trial'}-{trial_id}")
    )


def in_sweep(experiment: Experiment, sweep: Path) -> Experiment:
    """The trials of a sweep form one group in W&B."""
    wandb = experiment.wandb.model_copy(update={"group": experiment.wandb.group or sweep.name})
    return experiment.model_copy(update={"wandb": wandb})


def plan_trials(experiments: Sequence[Experiment], sweep: Path) -> list[Trial]:
    """Check every trial before any starts. Equal experiments give one and the same trial."""
    if torch.cuda.is_initialized() and any(each.device != "cpu" for each in experiments):
        raise PurerlError(
            "A sweep forks, which CUDA does not survive, and this process has already used it. "
            "Start the sweep from a fresh process."
        )
    tasks: list[tuple[Any, Task]] = []
    leaders: dict[str, Plan] = {}
    trials: dict[str, Trial] = {}
    asked: dict[str, Experiment] = {}
    ordered = []
    for given, label in zip(experiments, _labels(experiments), strict=True):
        experiment, trial_id = in_sweep(given, sweep), identity(given)
        # Two functions or arrays can go by one name.
        while trial_id in trials and not _same(asked[trial_id], experiment):
            trial_id = digest(trial_id)[:10]
        if trial_id not in trials:
            wanted = experiment.env, experiment.self_play and (experiment.self_play.teams,)
            task = next((task for key, task in tasks if _same(key, wanted)), None)
            if task is None:
                tasks.append((wanted, task := task_of(experiment)))
            if task.borrowed:
                raise PurerlError(
                    "Trials cannot share one environment instance. Give a class or a factory."
                )
            group = _group(experiment, task)
            plan = Plan(experiment, task, leaders.get(group))
            plan.require_usable_origin()
            asked[trial_id] = experiment
            leaders.setdefault(group, plan)
            trials[trial_id] = Trial(plan, trial_folder(sweep, trial_id, label), group)
        ordered.append(trials[trial_id])
    return ordered


def _same(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except ValueError:  # They hold arrays, and not the very same ones.
        return False


def _group(experiment: Experiment, task: Task) -> str:
    groups = (experiment.algo, *experiment.rewards.values(), experiment.cloning)
    datasets = (getattr(each, "demos", "") for each in groups)
    demos = [
        each
        for dataset in datasets
        for each in ([dataset] if isinstance(dataset, str) else dataset)
    ]
    objects = [*experiment.net.user_modules(), *map(type, groups), *demos]
    return digest(
        experiment.program_shapes(),
        task.shapes(),
        [each.loop_settings() for each in groups if each],
        [each if isinstance(each, str) else id(each) for each in objects],
        [
            experiment.total_steps,
            experiment.compile,
            experiment.threads,
            bool(experiment.self_play),
        ],
    )


def _labels(experiments: Sequence[Experiment]) -> list[str]:
    """The settings in which the trials differ, as `algo.lr=0.001,seed=0`."""
    rows = [
        named_leaves({k: v for k, v in each.to_data().items() if k not in BOOKKEEPING})
        for each in experiments
    ]
    shared = set(rows[0]).intersection(*rows)
    varying = [
        key for key in rows[0] if key in shared and any(row[key] != rows[0][key] for row in rows)
    ]
    if "algo/name" in varying:
        varying = ["algo/name", *(key for key in varying if not key.startswith("algo/"))]
    return [",".join(f"{key.replace('/', '.')}={row[key]}" for key in varying) for row in rows]
