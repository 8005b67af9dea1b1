"""What an environment is, found out by making one; and how to open copies of it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv

from purerl.core.errors import PurerlError
from purerl.core.names import name_of
from purerl.core.spec import MASK_KEY, MaskSource, Spec
from purerl.envs.classic import TWINS
from purerl.envs.config import Env
from purerl.envs.copies import OLD_GYM, Copies
from purerl.envs.games import as_game, is_game, two_teams
from purerl.envs.making import is_instance, make
from purerl.envs.matches import Matches, Rival, Seating
from purerl.envs.source import Board, Outcomes, Source
from purerl.envs.tensor import AsGymnasium, TensorEnv
from purerl.envs.vector import Vector, method_masks
from purerl.envs.workers import Workers

SOLE_TEAM = "all"


class Team(NamedTuple):
    """The agents that one policy learns to play."""

    spec: Spec
    seatings: tuple[Seating, ...] = ()
    rival: str | None = None
    """In self-play, the team whose snapshots it meets: itself, if the game is symmetric."""

    @property
    def seats(self) -> int:
        return len(self.seatings[0].ours) if self.seatings else 1


class Task:
    def __init__(
        self,
        config: Env,
        *,
        self_play: bool = False,
        teams: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.config, self.borrowed = config, is_instance(config.id)
        self.kind: Literal["single", "vector", "game"] = "single"
        self.copies = 1 if self.borrowed else config.num_envs
        env = make(config)
        with contextlib.ExitStack() as stack:
            if not self.borrowed and hasattr(env, "close"):
                stack.callback(env.close)
            if is_game(env):
                self.kind, self.teams = "game", self._game_teams(env, self_play, teams)
            elif self_play:
                raise PurerlError(
                    f"Self-play needs a PettingZoo game, and {name_of(config.id)} has one agent."
                )
            elif isinstance(env, VectorEnv):
                self.kind, self.copies = "vector", env.num_envs
                self.teams = {SOLE_TEAM: Team(self._vector_spec(env))}
            else:
                self.teams = {SOLE_TEAM: Team(self._single_spec(env))}
        if config.workers and (self.kind != "single" or self.borrowed):
            raise PurerlError(
                "env.workers serves Gymnasium environments given by id, class or factory. Set "
                "it to 0."
            )
        self.metadata: Mapping[str, Any] = getattr(env, "metadata", {})
        module = type(env.unwrapped).__module__
        self.is_light = not self.borrowed and module.startswith(
            ("gymnasium.", "pettingzoo.classic.", "purerl.")
        )
        """Whether making more copies than training uses is known to be harmless."""
        self.tensor_env = self._choose_tensor_env(env)

    def shapes(self) -> Any:
        """All that a compiled program depends on, as plain data."""
        teams = {
            name: [team.spec.fingerprint(), self.copies * team.seats]
            for name, team in self.teams.items()
        }
        return [
            teams,
            self.tensor_env
            and [name_of(type(self.tensor_env)), self.config.model_dump()["kwargs"]],
        ]

    def open(
        self, team: str, board: Board, outcomes: Outcomes, rival: Rival | None = None, **extra: Any
    ) -> Source:
        """As many copies as the board has room for. `extra` is more arguments for each."""
        own, build = self.teams[team], functools.partial(make, self.config, **extra)
        copies = range(len(board.start) // own.seats)
        if self.kind == "game":
            return Matches(
                [as_game(build()) for _ in copies], own.seatings, rival, own.spec, board, outcomes
            )
        if self.kind == "vector":
            return Vector(build(), own.spec, board, outcomes, borrowed=self.borrowed)
        if self.config.workers and len(copies) > 1:
            return Workers(build, self.config.workers, own.spec, board, outcomes)
        envs = [build() for _ in copies]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise PurerlError(
                f"{name_of(self.config.id)} returns the same environment each time. Make a new "
                "one in it."
            )
        return Copies(envs, own.spec, board, outcomes)

    def _choose_tensor_env(self, env: Any) -> TensorEnv | None:
        config = self.config
        if config.backend == "gymnasium":
            return None
        if isinstance(env, AsGymnasium):
            return env.tensor_env
        plain = isinstance(config.id, str) and not (
            config.kwargs or config.wrappers or config.workers
        )
        # Someone may have registered a task of their own under the same id.
        if plain and config.id in TWINS and type(env.unwrapped).__module__.startswith("gymnasium."):
            twin = TWINS[config.id]()
            if env.spec.max_episode_steps == twin.max_episode_steps and not env.spec.kwargs:
                return twin
        if config.backend == "tensor":
            raise PurerlError(
                f"env.backend=tensor needs a TensorEnv or one of {', '.join(TWINS)}, with no "
                "wrappers, workers or (for those ids) kwargs. Use env.backend=gymnasium."
            )
        return None

    def _spec(self, spaces: tuple[Any, Any], info: Mapping[str, Any], has_method: bool) -> Spec:
        source: MaskSource | None = "method" if has_method else "info" if MASK_KEY in info else None
        if isinstance(spaces[0], Dict) and MASK_KEY in spaces[0].spaces:
            source = "observation"
        return Spec(*spaces, source if self.config.use_masks else None)

    def _single_spec(self, env: Any) -> Spec:
        if not isinstance(env, gymnasium.Env):
            if hasattr(env, "step"):
                raise PurerlError(OLD_GYM)
            raise PurerlError(
                f"{name_of(self.config.id)} gave a {type(env).__name__}, not an environment."
            )
        try:
            first = env.reset(seed=0)
        except TypeError as error:
            if "unexpected keyword argument" in str(error) and "reset" in str(error):
                raise PurerlError(OLD_GYM) from None
            raise
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
            raise PurerlError(OLD_GYM)
        spec = self._spec(
            (env.observation_space, env.action_space),
            first[1],
            env.has_wrapper_attr("action_masks"),
        )
        _require_declared_shapes(spec, first[0])
        return spec

    def _vector_spec(self, env: VectorEnv) -> Spec:
        _, info = env.reset(seed=0)
        return self._spec(
            (env.single_observation_space, env.single_action_space),
            info,
            method_masks(env) is not None,
        )

    def _game_teams(
        self, env: Any, self_play: bool, given: Mapping[str, Sequence[str]] | None
    ) -> dict[str, Team]:
        infos = [sight.info for sight in as_game(env).reset(0).to_move.values()]
        info = {key: value for each in infos for key, value in each.items()}
        agents = list(env.possible_agents)
        specs = {
            a: self._spec((env.observation_space(a), env.action_space(a)), info, False)
            for a in agents
        }
        sides = two_teams(agents, given) if self_play else {SOLE_TEAM: agents}
        for first, *others in sides.values():
            for other in others:
                if difference := specs[first].difference(specs[other]):
                    raise PurerlError(
                        f"{first} and {other} would share a policy, but {other}'s {difference}. "
                        "Put them in different teams, with +self_play=default."
                    )
        if not self_play:
            return {SOLE_TEAM: Team(specs[agents[0]], (Seating(agents, ()),))}
        (name, ours), (other, theirs) = sides.items()
        one, two = Seating(ours, theirs), Seating(theirs, ours)
        if len(ours) == len(theirs) and not specs[ours[0]].difference(specs[theirs[0]]):
            return {SOLE_TEAM: Team(specs[ours[0]], (one, two), SOLE_TEAM)}
        return {
            name: Team(specs[ours[0]], (one,), other),
            other: Team(specs[theirs[0]], (two,), name),
        }


def _require_declared_shapes(spec: Spec, observation: Any) -> None:
    for field in spec.fields:
        try:
            shape: Any = np.shape(field.pick(observation))
        except (KeyError, IndexError, TypeError):
            shape = "none: it is missing"
        if shape != field.shape:
            raise PurerlError(
                f"The observation space gives {field.name('observation')} the shape {field.shape}, "
                f"but after reset its shape is {shape}. Make the two agree."
            )
