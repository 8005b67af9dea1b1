"""purerl from Python. Nothing here changes the working folder, logging or global seeds."""

import os
from collections.abc import Mapping
from typing import Any

from purerl.algos.base import Algorithm
from purerl.config import Experiment
from purerl.envs.config import Env
from purerl.runs.checkpoints import Which
from purerl.runs.folder import RunFolder
from purerl.runs.policy import Policy, load_policy
from purerl.training.progress import Display
from purerl.training.run import Run, continue_run, resumed_experiment, start_run

Folder = str | os.PathLike[str]


def train(algo: Algorithm | str | Mapping[str, Any] = "ppo", env: Any = "CartPole-v1", **settings: Any) -> Run:
    """Train one run. `env` is an id, class, factory or `Env`; `settings` are the top-level config keys."""
    experiment = Experiment.parse(_with_env({"algo": algo, "env": env} | settings))
    with Display(experiment.total_steps, quiet=not experiment.log.progress) as display:
        return start_run(experiment, display)


def resume(run_dir: Folder, **changes: Any) -> Run:
    """Continue a run. `changes` may raise `total_steps`, or give again what a folder cannot hold."""
    changes = _with_env(changes)
    experiment = resumed_experiment(RunFolder(run_dir), changes)
    with Display(experiment.total_steps, quiet=not experiment.log.progress) as display:
        return continue_run(experiment, changes, display)


def load(run_dir: Folder, which: Which = "last", *, team: str | None = None, **given_again: Any) -> Policy:
    """The last or the best policy. Give `algo` or `net` again if their classes cannot be imported."""
    return load_policy(run_dir, which, team, _with_env(given_again))


def _with_env(settings: dict[str, Any]) -> dict[str, Any]:
    plain = isinstance(settings.get("env", {}), Env | Mapping)
    return settings if plain else settings | {"env": {"id": settings["env"]}}
