"""Self-play: one team learns at a time, against frozen snapshots of the other side."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from purerl.compiler.loops import assign
from purerl.config import SelfPlay
from purerl.core.spaces import Array
from purerl.core.trees import tree_index, tree_map
from purerl.envs.matches import Result, Rival
from purerl.runs.checkpoints import fill_from, to_arrays
from purerl.trainer.policy import policy_part
from purerl.training.learner import Actor, Learner
from purerl.training.members import Members

LATEST = -1


def expected_score(own: float, opponent: float) -> float:
    return float(1 / (1 + 10 ** ((opponent - own) / 400)))


@dataclass
class Snapshot:
    weights: dict[str, Array]
    """With the normaliser of its moment."""
    elo: float


class Side:
    """One member's team: its rating, its snapshots, and the player that acts for one of them."""

    def __init__(
        self, settings: SelfPlay, team: str, learner: Learner, index: int, rng: np.random.Generator
    ) -> None:
        self.settings, self.rng, trainer = settings, rng, learner.trainer
        self.live = policy_part(trainer.agent_state(tree_index(learner.state, index)))
        self.elo = settings.initial_elo
        self.pool: list[Snapshot] = []
        self.playing = LATEST
        self.saves, self.swaps = -1, -1

        state = tree_index(learner.state, slice(index, index + 1))
        own = ("params", "frozen", "tracked", "updates", "acting")
        state = state._replace(
            **{name: tree_map(torch.clone, getattr(state, name)) for name in own},
            numbers={key: value for key, value in state.numbers.items() if key != "warmup_steps"},
        )
        self.acting = state.acting
        self.weights = policy_part(trainer.agent_state(tree_index(state, 0)))
        alone = Members(1, learner.members.device, learner.members.description)
        self.actor = Actor(f"{team}/opponent", alone, trainer, state, 1)
        self.rival = Rival(trainer.spec, self.actor.timestep.members[0], self._act)

    def keep_snapshot(self, own_steps: int) -> None:
        """Add the present weights to the pool, if it is time."""
        if own_steps // self.settings.save_steps > self.saves:
            self.saves = own_steps // self.settings.save_steps
            self.pool.append(
                Snapshot({name: a.copy() for name, a in to_arrays(self.live).items()}, self.elo)
            )
            if len(self.pool) > self.settings.window:
                del self.pool[0]
                self.playing = max(LATEST, self.playing - 1)

    def become_opponent(self, env_steps: int) -> None:
        """Get ready to be the opponent for a rollout, as a newly drawn one if it is time."""
        if env_steps // self.settings.swap_steps > self.swaps:
            self.swaps = env_steps // self.settings.swap_steps
            latest = not self.pool or self.rng.random() < self.settings.latest_ratio
            self.playing = LATEST if latest else int(self.rng.integers(len(self.pool)))
        if self.playing == LATEST:
            assign(self.weights, self.live)
        else:
            fill_from(self.weights, self.pool[self.playing].weights, "a snapshot")

    def rate(self, other: "Side", results: list[Result]) -> None:
        """Move both ratings after this side's games against whoever plays for `other`."""
        opponent = other if other.playing == LATEST else other.pool[other.playing]
        for result in results if opponent is not self else ():
            change = self.settings.elo_k * (
                (result.sign + 1) / 2 - expected_score(self.elo, opponent.elo)
            )
            self.elo += change
            opponent.elo -= change

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in ("elo", "playing", "saves", "swaps")}
        return counters | {
            "pool": [vars(each) for each in self.pool],
            "carry": to_arrays(self.acting),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.elo, self.playing, self.saves, self.swaps = (
            saved[name] for name in ("elo", "playing", "saves", "swaps")
        )
        self.pool = [Snapshot(**each) for each in saved["pool"]]
        fill_from(self.acting, saved["carry"], "the checkpoint's opponent")

    def _act(self) -> None:
        self.actor.noise.draw(0, self.rng)
        self.actor.noise.upload()
        self.actor.ticker()()
