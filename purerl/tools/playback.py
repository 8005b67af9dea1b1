"""Playing a saved run's policy: for a score, to watch, or as demonstrations."""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purerl.algos.demos import Episode
from purerl.core.errors import PurerlError, import_extra
from purerl.core.spaces import Array, nest
from purerl.core.spec import Spec
from purerl.core.trees import tree_index, tree_map
from purerl.envs.source import Source, TimeStep
from purerl.runs.checkpoints import Which
from purerl.runs.datasets import require_free_name, write_dataset
from purerl.runs.folder import RunFolder
from purerl.runs.loading import load_policy
from purerl.runs.reading import read_experiment
from purerl.training.evaluation import Watcher, play_episodes
from purerl.training.plan import task_of

DEFAULT_FPS = 30


class Playback:
    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        changes: Mapping[str, Any],
        *,
        which: Which = "last",
        team: str | None = None,
        deterministic: bool = True,
        seed: int = 0,
        opponent: str | os.PathLike[str] = "random",
    ) -> None:
        if seed < 0:
            raise PurerlError("The seed must not be negative.")
        self.deterministic, self.seed = deterministic, seed
        self.experiment = read_experiment(RunFolder(run_dir), changes, with_env=True)
        self.policy = load_policy(run_dir, which, team, changes)
        self.task = task_of(self.experiment)
        self.team = team or next(iter(self.task.teams))
        own = self.task.teams[self.team]
        _require_fit(self.policy.spec, own.spec, run_dir)
        self.opponent = None
        if opponent != "random":
            if own.rival is None:
                raise PurerlError("Only a run that was trained by self-play has an opponent.")
            self.opponent = load_policy(opponent, which, own.rival)
            _require_fit(self.opponent.spec, self.task.teams[own.rival].spec, opponent)

    def play(
        self, episodes: int, watch: Watcher | None = None, **env_arguments: Any
    ) -> dict[str, Any]:
        if episodes < 1:
            raise PurerlError("Give at least one episode.")
        return play_episodes(
            self.task,
            self.team,
            self.policy,
            episodes,
            seed=self.seed,
            run_seed=self.experiment.seed,
            max_steps=self.experiment.eval.max_steps,
            deterministic=self.deterministic,
            opponent=self.opponent,
            watch=watch,
            **env_arguments,
        ).summary()

    def show(self, episodes: int) -> dict[str, Any]:
        if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & set(
            os.environ
        ):
            raise PurerlError(
                "There is no display to open a window on. Write a file, with --video out.mp4."
            )
        return self.play(episodes, lambda *_: None, render_mode="human")

    def film(self, episodes: int, video: Path) -> dict[str, Any]:
        imageio = import_extra("imageio.v2", "play")
        if video.suffix.lower() not in (".mp4", ".gif", ".mkv", ".mov", ".avi"):
            raise PurerlError(f"{video} should end in .mp4, .gif, .mkv, .mov or .avi.")
        video.parent.mkdir(parents=True, exist_ok=True)
        fps = self.task.metadata.get("render_fps") or DEFAULT_FPS
        options = (
            {"duration": 1000 / fps}
            if video.suffix.lower() == ".gif"
            else {"fps": fps, "macro_block_size": 2}
        )
        with contextlib.ExitStack() as stack:
            writer = None

            def add_frame(source: Source, timestep: TimeStep, live: Array) -> None:
                nonlocal writer
                if (frame := source.render()) is None:
                    raise PurerlError(
                        "The environment draws no frames. It needs render_mode='rgb_array'."
                    )
                writer = writer or stack.enter_context(imageio.get_writer(video, **options))
                writer.append_data(frame)

            return self.play(episodes, add_frame, render_mode="rgb_array")

    def record(self, episodes: int, dataset: str) -> dict[str, Any]:
        require_free_name(dataset)
        recorder = Recorder(self.policy.spec)
        summary = self.play(episodes, recorder.watch)
        description = f"Played by a {self.experiment.algo.name()} policy that purerl trained."
        write_dataset(dataset, self.policy.spec, recorder.episodes(), description)
        return summary


class Recorder:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._steps: list[list[Any]] = []
        self._open: dict[int, list[Any]] = {}

    def watch(self, source: Source, timestep: TimeStep, live: Array) -> None:
        outcomes = source.outcomes._replace(reward=source.score)
        for slot in np.flatnonzero(live & source.outcomes.valid[0]).tolist():
            if timestep.start[slot]:
                self._steps.append([])
                self._open[slot] = self._steps[-1]
            outcome = tree_map(lambda array, slot=slot: array[0, slot].copy(), outcomes)
            self._open[slot].append((tree_index(timestep, slot), outcome))

    def episodes(self) -> list[tuple[Episode, Array]]:
        """Each with its rewards."""
        return [
            self._episode(*tree_map(lambda *rows: np.stack(rows), *steps)) for steps in self._steps
        ]

    def _episode(self, boards: Any, outcomes: Any) -> tuple[Episode, Array]:
        spec = self.spec
        seen, masks = tree_map(
            lambda now, after: np.concatenate([now, after[-1:]]),
            (boards.observation, boards.mask),
            (outcomes.next_observation, outcomes.next_mask),
        )
        observations = (
            array.astype(field.space.dtype) for field, array in zip(spec.fields, seen, strict=True)
        )
        actions = (
            array.astype(part.space.dtype)
            for part, array in zip(spec.parts, boards.action, strict=True)
        )
        episode = Episode(
            nest(spec.observation_space, observations),
            nest(spec.action_space, actions),
            bool(outcomes.terminated[-1]),
            masks,
        )
        return episode, outcomes.reward


def _require_fit(policy: Spec, environment: Spec, run_dir: object) -> None:
    if difference := policy.difference(environment):
        raise PurerlError(
            f"The environment does not fit the policy in {run_dir}: its {difference}."
        )
