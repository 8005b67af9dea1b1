"""PettingZoo's parallel and turn-based environments, behind one interface."""

import abc
import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from purerl.core.errors import PurerlError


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


class Game(abc.ABC):
    def __init__(self, env: Any) -> None:
        self.env = env

    @abc.abstractmethod
    def reset(self, seed: int) -> Turn: ...

    @abc.abstractmethod
    def step(self, actions: dict[Any, Any]) -> Turn: ...


class ParallelGame(Game):
    def reset(self, seed: int) -> Turn:
        observations, infos = self.env.reset(seed=seed)
        return Turn({a: Sight(observations[a], infos.get(a, {})) for a in self.env.agents}, {}, {})

    def step(self, actions: dict[Any, Any]) -> Turn:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        turn = Turn({}, {}, dict(rewards))
        for agent in {**actions, **dict.fromkeys(self.env.agents)}:
            ends = bool(terminated.get(agent)), bool(truncated.get(agent))
            sight = Sight(observations.get(agent), infos.get(agent, {}), *ends)
            (turn.finished if any(ends) else turn.to_move)[agent] = sight
        return turn


class TurnBasedGame(Game):
    def reset(self, seed: int) -> Turn:
        self.env.reset(seed=seed)
        return self._next_turn({})

    def step(self, actions: dict[Any, Any]) -> Turn:
        self.env.step(actions[self.env.agent_selection])
        return self._next_turn(dict(self.env.rewards))

    def _next_turn(self, rewards: dict[Any, float]) -> Turn:
        """Let finished agents take their last look and leave, until a live one is to move."""
        turn = Turn({}, {}, rewards)
        while self.env.agents:
            observation, _, terminated, truncated, info = self.env.last()
            sight = Sight(observation, info, bool(terminated), bool(truncated))
            if not (terminated or truncated):
                turn.to_move[self.env.agent_selection] = sight
                break
            turn.finished[self.env.agent_selection] = sight._replace(
                observation=copy.deepcopy(observation)
            )
            self.env.step(None)
        return turn


def is_game(env: Any) -> bool:
    return hasattr(env, "possible_agents")


def as_game(env: Any) -> Game:
    return TurnBasedGame(env) if hasattr(env, "agent_iter") else ParallelGame(env)


def two_teams(
    agents: Sequence[Any], given: Mapping[str, Sequence[str]] | None
) -> dict[str, list[Any]]:
    """A game's sides: as given, or its two agents, or by name, as in `red_0` and `blue_0`."""
    teams: dict[str, list[Any]] = {}
    if given:
        teams = {
            name: [agent for agent in agents if str(agent) in team] for name, team in given.items()
        }
    else:
        for agent in agents:
            name = str(agent) if len(agents) == 2 else re.sub(r"_?\d+$", "", str(agent))
            teams.setdefault(name, []).append(agent)
    seated = [agent for team in teams.values() for agent in team]
    if (
        len(teams) != 2
        or not all(teams.values())
        or sorted(map(str, seated)) != sorted(map(str, agents))
    ):
        raise PurerlError(
            f"Self-play needs each of the agents {', '.join(map(str, agents))} in one of two "
            "teams. Name them, as in '+self_play.teams={red:[a,b],blue:[c,d]}'."
        )
    return teams
