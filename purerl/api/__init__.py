"""purerl from Python. Each call leaves the process as it found it."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from purerl.algos.base import Algorithm
from purerl.config import Experiment
from purerl.core.paths import absolute
from purerl.envs.config import Env
from purerl.runs.checkpoints import Which
from purerl.runs.folder import RunFolder
from purerl.runs.loading import load_policy
from purerl.runs.reading import merged
from purerl.sweep.pool import run_sweep
from purerl.sweep.trials import most_trials, require_room_for
from purerl.system.isolation import isolated
from purerl.system.progress import Display
from purerl.tools.bench import Figures
from purerl.tools.bench import bench as bench_kernels
from purerl.tools.export import Exported, export_policy
from purerl.tools.playback import Playback
from purerl.trainer.policy import Policy
from purerl.training.run import Run, continue_run, label, resumed_experiment, start_run

Folder = str | os.PathLike[str]


@isolated()
def train(
    algo: Algorithm | str | Mapping[str, Any] = "ppo", env: Any = "CartPole-v1", **settings: Any
) -> Run:
    """Train one run. `env` is an id, class, factory or `Env`; `settings` are config keys."""
    experiment = experiment_of(algo, env, settings)
    with Display(experiment.total_steps, quiet=not experiment.log.progress) as display:
        return start_run(experiment, display)


@isolated()
def train_many(
    trials: Iterable[Mapping[str, Any]], *, run_dir: Folder | None = None, **shared: Any
) -> list[Run]:
    """Train a sweep as populations. Each trial is keyword arguments of `train`, laid over `shared`.

    A trial that fails does not raise: its run's summary has the status and the reason.
    """
    given = list(itertools.islice(trials, most_trials() + 1))
    require_room_for(len(given))
    experiments = [
        Experiment.parse(merged(_with_env(shared), _with_env(dict(trial)))) for trial in given
    ]
    if not experiments:
        return []
    folder = (
        RunFolder(run_dir) if run_dir else RunFolder.fresh(Path("sweeps"), label(experiments[0]))
    )
    with Display(0, 0, quiet=not experiments[0].log.progress) as display:
        return run_sweep(experiments, folder.path, display)


@isolated()
def resume(run_dir: Folder, **changes: Any) -> Run:
    """Continue a run. `changes` may raise `total_steps`, or give code again."""
    changes = _with_env(changes)
    experiment = resumed_experiment(RunFolder(run_dir), changes)
    with Display(experiment.total_steps, quiet=not experiment.log.progress) as display:
        return continue_run(experiment, changes, display)


@isolated()
def load(
    run_dir: Folder, which: Which = "last", *, team: str | None = None, **given_again: Any
) -> Policy:
    """The last or the best policy. Give `algo` or `net` again if they cannot be imported."""
    return load_policy(run_dir, which, team, _with_env(given_again))


@isolated()
def evaluate(run_dir: Folder, episodes: int = 10, **options: Any) -> dict[str, Any]:
    """`return_mean`, `return_std`, `episodes` and `cut_off`; against an opponent also `seats`.

    The options, here and in `play` and `record`: `which`, `team`, `deterministic`, `seed`,
    `opponent`, and any setting to change or give again.
    """
    return _playback(run_dir, options).play(episodes)


@isolated()
def play(
    run_dir: Folder, episodes: int = 1, video: Folder | None = None, **options: Any
) -> dict[str, Any]:
    """Show episodes in a window, or write them to a video."""
    playback = _playback(run_dir, options)
    return playback.film(episodes, absolute(video)) if video else playback.show(episodes)


@isolated()
def record(run_dir: Folder, dataset: str, episodes: int = 50, **options: Any) -> dict[str, Any]:
    """Write episodes as a local Minari dataset."""
    return _playback(run_dir, options).record(episodes, dataset)


@isolated()
def export(
    run_dir: Folder,
    output: Folder | None = None,
    layout: Literal["default", "unity"] = "default",
    which: Which = "last",
    team: str | None = None,
    **given_again: Any,
) -> Exported:
    """Write the policy as one ONNX file, once onnxruntime has been seen to agree with it."""
    path = absolute(output) if output else RunFolder(run_dir).path / "policy.onnx"
    return export_policy(run_dir, path, layout, which, team, _with_env(given_again))


@isolated()
def bench(
    algo: Algorithm | str | Mapping[str, Any] = "ppo",
    env: Any = "CartPole-v1",
    *,
    members: Sequence[int] = (1,),
    **settings: Any,
) -> dict[str, Figures]:
    """Microseconds for a call of each kernel: `eager`, `torch` and `native`."""
    return bench_kernels(experiment_of(algo, env, settings), members)


def experiment_of(algo: Any, env: Any, settings: dict[str, Any]) -> Experiment:
    return Experiment.parse(_with_env({"algo": algo, "env": env} | settings))


def _playback(run_dir: Folder, options: dict[str, Any]) -> Playback:
    own = {
        key: options.pop(key)
        for key in ("which", "team", "deterministic", "seed", "opponent")
        if key in options
    }
    return Playback(run_dir, _with_env(options), **own)


def _with_env(settings: dict[str, Any]) -> dict[str, Any]:
    plain = isinstance(settings.get("env", {}), Env | Mapping)
    return settings if plain else settings | {"env": {"id": settings["env"]}}
