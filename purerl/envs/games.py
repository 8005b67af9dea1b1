"""PettingZoo's parallel and turn-based environments, behind one interface."""

import abc
import contextlib
import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from purerl.core.errors import PurerlError
from purerl.envs.fit import FitCheck
from purerl.envs.layers import is_wholly_stock
from purerl.envs.rewards import as_number, tap_rewards


class Sight(NamedTuple):
    observation: Any
    info: Mapping[str, Any]
    terminated: bool = False
    truncated: bool = False


class Turn(NamedTuple):
    """What happened since the last move, by agent. The game is over when nobody is to move."""

    to_move: dict[Any, Sight]
    finished: dict[Any, Sight]
    rewards: dict[Any, float]
    task_rewards: Mapping[Any, float] = {}
    """From beneath the wrappers."""


class Game(abc.ABC):
    """An agent that leaves `agents` with neither flag set has terminated."""

    def __init__(self, env: Any) -> None:
        self.env, self.is_stock, self.tap = env, is_wholly_stock(env), tap_rewards(env)
        self._fits: dict[Any, FitCheck] = {}

    def reset(self, seed: int) -> Turn:
        return self._checked(self._reset(seed))

    def step(self, actions: dict[Any, Any]) -> Turn:
        if self.tap:
            self.tap.clear()
        to_move, finished, paid, _ = self._checked(self._step(actions))
        paid = {agent: as_number(reward) for agent, reward in paid.items()}
        return Turn(to_move, finished, paid, self.tap.total(paid) if self.tap else paid)

    def release(self) -> None:
        """Leave the environment as it was."""
        if self.tap:
            self.tap.remove()

    @abc.abstractmethod
    def _reset(self, seed: int) -> Turn: ...

    @abc.abstractmethod
    def _step(self, actions: dict[Any, Any]) -> Turn: ...

    def _checked(self, turn: Turn) -> Turn:
        for agent, sight in () if self.is_stock else (turn.finished | turn.to_move).items():
            if agent not in self._fits:
                self._fits[agent] = FitCheck(self.env.observation_space(agent))
            if agent in turn.to_move or sight.observation is not None:
                self._fits[agent].sample(sight.observation, agent in turn.finished)
        return turn


class ParallelGame(Game):
    def _reset(self, seed: int) -> Turn:
        observations, infos = self.env.reset(seed=seed)
        return Turn({a: Sight(observations[a], _info(infos, a)) for a in self.env.agents}, {}, {})

    def _step(self, actions: dict[Any, Any]) -> Turn:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        turn, present = Turn({}, {}, rewards), dict.fromkeys(self.env.agents)
        for agent in actions | present:
            cut = bool(truncated.get(agent))
            over = bool(terminated.get(agent)) or not (cut or agent in present)
            sight = Sight(observations.get(agent), _info(infos, agent), over, cut)
            (turn.finished if over or cut else turn.to_move)[agent] = sight
        return turn


class TurnBasedGame(Game):
    def _reset(self, seed: int) -> Turn:
        self.env.reset(seed=seed)
        return self._next_turn({})

    def _step(self, actions: dict[Any, Any]) -> Turn:
        env, before = self.env, list(self.env.agents)
        env.step(actions[env.agent_selection])
        rewards = dict(env.rewards)
        gone = {agent: self._last_look(agent) for agent in before if agent not in env.agents}
        turn = self._next_turn(rewards)
        turn.finished.update(gone)
        return turn

    def _next_turn(self, rewards: dict[Any, float]) -> Turn:
        """Let finished agents take their last look and leave, until a live one is to move."""
        turn = Turn({}, {}, rewards)
        while self.env.agents:
            observation, _, terminated, truncated, info = self.env.last()
            sight = Sight(observation, info or {}, bool(terminated), bool(truncated))
            if not (terminated or truncated):
                turn.to_move[self.env.agent_selection] = sight
                break
            kept = copy.deepcopy(observation)
            turn.finished[self.env.agent_selection] = sight._replace(observation=kept)
            self.env.step(None)
        return turn

    def _last_look(self, agent: Any) -> Sight:
        """Of an agent that left without its last turn, and that the game may have forgotten."""
        env, observation = self.env, None
        with contextlib.suppress(LookupError, ValueError):
            observation = copy.deepcopy(env.observe(agent))
        cut = bool(env.truncations.get(agent))
        over = bool(env.terminations.get(agent)) or not cut
        return Sight(observation, _info(env.infos, agent), over, cut)


def _info(infos: Any, agent: Any) -> Mapping[str, Any]:
    return (infos or {}).get(agent) or {}


def as_game(env: Any) -> Game:
    return TurnBasedGame(env) if hasattr(env, "agent_iter") else ParallelGame(env)


def two_teams(
    agents: Sequence[Any], given: Mapping[str, Sequence[str]] | None
) -> dict[str, list[Any]]:
    """A game's sides: as given, or its two agents, or by name, as in `red_0` and `blue_0`."""
    teams: dict[str, list[Any]] = {}
    if given:
        teams = {name: [a for a in agents if str(a) in team] for name, team in given.items()}
    else:
        for agent in agents:
            name = str(agent) if len(agents) == 2 else re.sub(r"_?\d+$", "", str(agent))
            teams.setdefault(name, []).append(agent)
    seated = sorted(str(agent) for team in teams.values() for agent in team)
    if len(teams) != 2 or not all(teams.values()) or seated != sorted(map(str, agents)):
        raise PurerlError(
            f"Self-play needs each of the agents {', '.join(map(str, agents))} in one of two "
            "teams. Name them, as in '+self_play.teams={red:[a,b],blue:[c,d]}'."
        )
    return teams
