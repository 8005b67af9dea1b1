"""Playing whole episodes with a policy, for a score, a recording or a picture."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch

from purerl.core.actions import environment_action, uniform_action
from purerl.core.noise import action_noise, sample_noise, seeded_rng
from purerl.core.spaces import Array
from purerl.core.spec import Spec
from purerl.core.trees import select, tree_map
from purerl.envs.matches import Matches, Rival
from purerl.envs.source import Outcomes, Source, TimeStep
from purerl.envs.task import Task
from purerl.trainer.policy import Policy

MOST_COPIES = 32
Watcher = Callable[[Source, TimeStep, Array], None]
"""Called after each tick with the source, the timestep that was acted on, and the live slots."""


@dataclass
class Evaluation:
    returns: list[float] = field(default_factory=list)
    cut_off: int = 0
    results: list[tuple[str, int]] = field(default_factory=list)
    """Against an opponent: each game's seat, and 1, 0 or -1 for a win, draw or loss."""

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "return_mean": float(np.mean(self.returns)),
            "return_std": float(np.std(self.returns)),
            "episodes": len(self.returns),
            "cut_off": self.cut_off,
        }
        for seat, result in self.results:
            counts = summary.setdefault("seats", {}).setdefault(
                seat, {"wins": 0, "draws": 0, "losses": 0}
            )
            counts[("losses", "draws", "wins")[result + 1]] += 1
        return summary


class Player:
    """Fills in a timestep's actions, with a policy or uniformly at random."""

    def __init__(
        self,
        spec: Spec,
        slots: int,
        policy: Policy | None,
        deterministic: bool,
        generator: np.random.Generator,
    ) -> None:
        self.spec, self.policy, self.deterministic, self.generator = (
            spec,
            policy,
            deterministic,
            generator,
        )
        self.timestep = TimeStep.empty(spec, slots)
        self._tensors = tree_map(torch.from_numpy, self.timestep)
        self._memory = policy.agent.nets.new_memory(slots, acting=True) if policy else {}

    @torch.inference_mode()
    def act(self) -> None:
        timestep = self._tensors
        noise = (
            None
            if self.policy and self.deterministic
            else sample_noise(action_noise(self.spec, len(timestep.start)), self.generator)
        )
        if self.policy is None:
            parts = environment_action(
                self.spec, uniform_action(self.spec, noise or {}, timestep.mask)
            )
        else:
            memory = select(timestep.start, tree_map(torch.zeros_like, self._memory), self._memory)
            parts, after = self.policy.act_on_batch(
                timestep.observation, timestep.mask, memory, noise
            )
            self._memory = select(timestep.acting, after, self._memory)
        for array, part in zip(self.timestep.action, parts, strict=True):
            array[self.timestep.acting] = part.numpy()[self.timestep.acting]


def play_episodes(
    task: Task,
    team: str,
    policy: Policy | None,
    episodes: int,
    *,
    seed: int,
    max_steps: int | None,
    run_seed: int = 0,
    cores: int = 1,
    deterministic: bool = True,
    opponent: Policy | None = None,
    watch: Watcher | None = None,
    **env_arguments: Any,
) -> Evaluation:
    """Copies play in rounds, one episode each. Taking episodes as they end would favour short ones.

    `None` for a policy is a random player. A watcher sees one copy at a time. The copies are
    built from `run_seed`, as training's were, and their episodes come from `seed`.
    """
    generator = seeded_rng(seed, "evaluation")
    most = 1 if watch else MOST_COPIES if task.is_light else task.copies
    copies = (
        task.copies if task.kind == "vector" else math.ceil(episodes / math.ceil(episodes / most))
    )
    if task.copies_differ and task.kind != "vector":  # Leave out none that there is an episode for.
        copies = min(episodes, most)
    evaluation, first_seed = Evaluation(), int(generator.integers(2**31))
    with open_with_players(
        task,
        team,
        copies,
        policy,
        opponent,
        deterministic,
        generator,
        run_seed=run_seed,
        cores=cores,
        **env_arguments,
    ) as (source, player):
        for played in range(0, episodes, copies):
            source.reset(first_seed + played)
            live = np.arange(copies) < episodes - played
            _play_round(source, player, live, task.max_steps(max_steps), watch, evaluation)
    return evaluation


@contextlib.contextmanager
def open_with_players(
    task: Task,
    team: str,
    copies: int,
    policy: Policy | None,
    opponent: Policy | None,
    deterministic: bool,
    generator: np.random.Generator,
    **env_arguments: Any,
) -> Iterator[tuple[Source, Player]]:
    own, rival = task.teams[team], None
    player = Player(own.spec, copies * own.seats, policy, deterministic, generator)
    if own.rival:
        theirs = task.teams[own.rival]
        other = Player(theirs.spec, copies * theirs.seats, opponent, deterministic, generator)
        rival = Rival(other.spec, other.timestep, other.act)
    outcomes = Outcomes.empty(own.spec, 1, copies * own.seats)
    with contextlib.closing(
        task.open(team, player.timestep, outcomes, rival, **env_arguments)
    ) as source:
        yield source, player


def _play_round(
    source: Source,
    player: Player,
    live: Array,
    max_steps: int,
    watch: Watcher | None,
    evaluation: Evaluation,
) -> None:
    outcomes, wanted = source.outcomes, int(live.sum())
    seats = outcomes.valid.size // len(live)
    returns = np.zeros(len(live))
    for _ in range(max_steps or 100_000):
        player.act()
        before = tree_map(np.copy, source.timestep) if watch else source.timestep
        outcomes.clear()
        source.step(0)
        source.final_infos.clear()
        if watch:
            watch(source, before, live.repeat(seats))
        if isinstance(source, Matches):
            for result in source.take_results():
                if live[result.copy]:
                    live[result.copy], returns[result.copy] = False, result.ours
                    evaluation.results += [(result.seat, result.sign)] if source.rival else []
        else:
            returns += live * source.score[0] * outcomes.valid[0]
            live &= ~(outcomes.terminated[0] | outcomes.truncated[0])
        if not live.any():
            break
    if isinstance(source, Matches):
        returns[live] = [m.mean_return(m.seating.ours) for m in compress(source.matches, live)]
    evaluation.returns += returns[:wanted].tolist()
    evaluation.cut_off += int(live.sum())
