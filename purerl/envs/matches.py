"""Copies of a multi-agent game as a source of experience for one side.

An agent's transition runs from its move to its next turn, or to its end, and holds all the reward
that it got in between. Opponents move inside `step`, so their turns leave no holes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from purerl.core.spec import Spec
from purerl.envs.games import Game, Sight, Turn, as_game
from purerl.envs.local import LocalSource, writer
from purerl.envs.saving import load_layers, save_layers
from purerl.envs.source import Arrays, TimeStep, copy_seeds, read_mask


class Seating(NamedTuple):
    """Who plays a game for the learner, and who against it."""

    ours: Sequence[Any]
    theirs: Sequence[Any]


Seatings = tuple[Seating, ...]


class Rival(NamedTuple):
    """The other side: its timestep, and a call that fills in the actions there."""

    spec: Spec
    timestep: TimeStep
    act: Callable[[], None]


class Result(NamedTuple):
    """A finished game, with each side's mean return."""

    copy: int
    seat: str
    ours: float
    theirs: float

    @property
    def sign(self) -> int:
        return (self.ours > self.theirs) - (self.ours < self.theirs)


@dataclass
class Match:
    """One copy's open game."""

    game: Game
    seed: int = 0
    played: int = 0
    seating: Seating = field(default_factory=lambda: Seating((), ()))
    moves: list[dict[Any, Any]] = field(default_factory=list)
    to_move: dict[Any, Sight] = field(default_factory=dict)
    moved: set[Any] = field(default_factory=set)
    """The agents that have a transition open."""
    owed: dict[Any, float] = field(default_factory=dict)
    task_owed: dict[Any, float] = field(default_factory=dict)
    returns: dict[Any, float] = field(default_factory=dict)
    """The task's own."""
    appeared: set[Any] = field(default_factory=set)

    def mean_return(self, team: Sequence[Any]) -> float:
        """Over those of its possible agents that have taken part."""
        agents = [agent for agent in team if agent in self.appeared]
        return sum(self.returns.get(agent, 0.0) for agent in agents) / max(1, len(agents))


class Matches(LocalSource):
    def __init__(
        self, envs: list[Any], arrays: Arrays, seed: int, seatings: Seatings, rival: Rival | None
    ) -> None:
        games = [as_game(env) for env in envs]
        super().__init__(envs, games, arrays, seed, all(game.is_stock for game in games))
        self.matches, self.seatings, self.rival = [Match(game) for game in games], seatings, rival
        self._results: list[Result] = []
        self._write_theirs = rival and writer(rival.spec, rival.timestep.observation)
        self._row: int | None = None

    def reset(self, seed: int) -> None:
        self._activate(seed)
        self._row, self._results = None, []
        for copy, own in enumerate(copy_seeds(seed, len(self.matches))):
            self._begin(copy, own, played=seed % 2)
        self._play(None)

    def step(self, t: int) -> None:
        self._activate()
        self._row = t
        self.outcomes.valid[t] = False
        self._play(self.spec.split_actions(self.timestep.action))

    def take_results(self) -> list[Result]:
        results, self._results = self._results, []
        return results

    def state_dict(self) -> Any:
        """PettingZoo's own games can be played again. No other is ever sent old moves."""
        if not type(self.matches[0].game.env.unwrapped).__module__.startswith("pettingzoo."):
            return None
        return [
            {"seed": m.seed, "played": m.played, "moves": m.moves} | save_layers(m.game.env)
            for m in self.matches
        ]

    def restore(self, state: Any) -> bool:
        if state is None:
            return False
        self._activate()
        shown = [array.copy() for array in self.timestep.observation]
        self._row = None
        for copy, own in enumerate(state):
            self._begin(copy, own["seed"], own["played"])
            for actions in own["moves"]:
                self._move(copy, actions)
        acting = self.timestep.acting
        loaded = [load_layers(m.game.env, own) for m, own in zip(self.matches, state, strict=True)]
        return all(loaded) and all(
            np.array_equal(a[acting], b[acting])
            for a, b in zip(shown, self.timestep.observation, strict=True)
        )

    def _play(self, ours: list[Any] | None) -> None:
        """Make our moves, and then the opponents' until every copy waits for one of ours."""
        copies: Sequence[int] = range(len(self.matches))
        while copies := [c for c in copies if ours is not None or not self._waits_for_us(c)]:
            theirs = self._ask_rival(copies)
            for copy in copies:
                match = self.matches[copy]
                sides = ((match.seating.ours, ours), (match.seating.theirs, theirs))
                actions = {
                    agent: chosen[copy * len(team) + seat]
                    for team, chosen in sides
                    for seat, agent in enumerate(team)
                    if agent in match.to_move and chosen is not None
                }
                self._move(copy, actions)
            ours = None

    def _waits_for_us(self, copy: int) -> bool:
        match = self.matches[copy]
        return any(agent in match.to_move for agent in match.seating.ours)

    def _ask_rival(self, copies: Sequence[int]) -> list[Any] | None:
        if self.rival is None or self._write_theirs is None:
            return None
        spec, timestep, act = self.rival
        timestep.acting[:] = False
        for copy in copies:
            match = self.matches[copy]
            for slot, agent in enumerate(match.seating.theirs, copy * len(match.seating.theirs)):
                if sight := match.to_move.get(agent):
                    _show(spec, timestep, self._write_theirs, slot, sight, agent not in match.moved)
        if not timestep.acting.any():
            return None
        act()
        return spec.split_actions(timestep.action)

    def _begin(self, copy: int, seed: int, played: int) -> None:
        # Seats alternate, so that a side learns, and is judged, in each.
        seating = self.seatings[(copy + played) % len(self.seatings)]
        match = self.matches[copy] = Match(self.matches[copy].game, seed, played, seating)
        self._take(copy, match.game.reset(seed))

    def _move(self, copy: int, actions: dict[Any, Any]) -> None:
        match = self.matches[copy]
        match.moves.append(actions)
        match.moved.update(actions)
        self._take(copy, match.game.step(actions))
        if not match.to_move:
            ours, theirs = map(match.mean_return, match.seating)
            self._results.append(Result(copy, str(match.seating.ours[0]), ours, theirs))
            self._begin(copy, copy_seeds(match.seed, 1)[0], match.played + 1)

    def _take(self, copy: int, turn: Turn) -> None:
        match, timestep = self.matches[copy], self.timestep
        match.to_move = turn.to_move
        match.appeared.update(turn.to_move, turn.finished)
        for totals, rewards in (
            (match.owed, turn.rewards),
            (match.task_owed, turn.task_rewards),
            (match.returns, turn.task_rewards),
        ):
            for agent, reward in rewards.items():
                totals[agent] = totals.get(agent, 0.0) + reward
        for slot, agent in enumerate(match.seating.ours, copy * len(match.seating.ours)):
            timestep.acting[slot] = agent in turn.to_move
            sight = turn.finished.get(agent) or turn.to_move.get(agent)
            if sight is None:
                continue
            if agent in match.moved:
                owed = match.owed.pop(agent, 0.0), match.task_owed.pop(agent, 0.0)
                self._complete(slot, sight, *owed)
            if agent in turn.finished:
                match.moved.discard(agent)
            else:
                is_first = agent not in match.moved
                _show(self.spec, timestep, self.write_observation, slot, sight, is_first)

    def _complete(self, slot: int, sight: Sight, reward: float, task_reward: float) -> None:
        if self._row is None:
            return
        outcomes, index = self.outcomes, (self._row, slot)
        outcomes.valid[index], outcomes.reward[index] = True, reward
        outcomes.terminated[index], outcomes.truncated[index] = sight.terminated, sight.truncated
        if self.task_reward is not None:
            self.task_reward[index] = task_reward
        if sight.observation is None:  # The last that it saw is nearer than what the row held.
            pairs = zip(outcomes.next_observation, self.timestep.observation, strict=True)
            for after, now in pairs:
                after[index] = now[slot]
        else:
            self.write_next_observation(index, sight.observation)
            if self.spec.masked:
                mask = read_mask(self.spec, None, sight.observation, sight.info)
                outcomes.next_mask[index] = mask
        if sight.terminated or sight.truncated:
            self.note_ending(sight.info)


def _show(spec: Spec, timestep: TimeStep, write: Any, slot: int, sight: Sight, start: bool) -> None:
    """Give a slot its turn."""
    write(slot, sight.observation)
    timestep.start[slot], timestep.acting[slot] = start, True
    if spec.masked:
        timestep.mask[slot] = read_mask(spec, None, sight.observation, sight.info)
