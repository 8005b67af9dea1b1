"""Who learns in an environment, and what they see and do, found out by resetting it."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv

from purerl.core.errors import PurerlError
from purerl.core.names import name_of
from purerl.core.spec import MASK_KEY, MaskSource, Spec
from purerl.envs.adapters import OLD_GYM, Adapter, VectorAdapter
from purerl.envs.autoreset import declared_mode, require_evident_mode
from purerl.envs.config import Env
from purerl.envs.games import as_game, two_teams
from purerl.envs.layers import is_game
from purerl.envs.making import is_sb3_vector
from purerl.envs.matches import Seating, Seatings
from purerl.envs.source import read_mask
from purerl.envs.tensor import AsGymnasium
from purerl.envs.vector import masks_in, method_masks

TENSOR_STEPS = 20
SOLE_TEAM = "all"


class Team(NamedTuple):
    """The agents that one policy learns to play."""

    spec: Spec
    seatings: Seatings = ()
    rival: str | None = None
    """In self-play, the team whose snapshots it meets: itself, if the game is symmetric."""

    @property
    def seats(self) -> int:
        return len(self.seatings[0].ours) if self.seatings else 1


def find_teams(
    config: Env, self_play: bool, given: Mapping[str, Sequence[str]] | None, env: Any
) -> dict[str, Team]:
    name = name_of(config.id)
    if is_game(env):
        return _game_teams(config, env, self_play, given)
    if self_play:
        raise PurerlError(f"Self-play needs a PettingZoo game, and {name} has one agent.")
    if isinstance(env, VectorEnv):
        return {SOLE_TEAM: Team(_vector_spec(config, env))}
    if isinstance(env, gymnasium.Env):
        return {SOLE_TEAM: Team(_single_spec(config, env))}
    if is_sb3_vector(env) or hasattr(env, "num_envs"):
        kind = "Stable-Baselines3 VecEnv" if is_sb3_vector(env) else type(env).__name__
        raise PurerlError(
            f"{name} gave a {kind}, which is no gymnasium.vector.VectorEnv. Give purerl the "
            "function that makes one environment, and set env.num_envs."
        )
    if hasattr(env, "step"):
        raise PurerlError(OLD_GYM)
    raise PurerlError(f"{name} gave a {type(env).__name__}, not an environment.")


def _spec(config: Env, spaces: tuple[Any, Any], in_info: bool, has_method: bool) -> Spec:
    source: MaskSource | None = "method" if has_method else "info" if in_info else None
    if isinstance(spaces[0], Dict) and MASK_KEY in spaces[0].spaces:
        source = "observation"
    return Spec(*spaces, source if config.use_masks else None)


def _single_spec(config: Env, env: gymnasium.Env[Any, Any]) -> Spec:
    adapter = Adapter(env)
    adapter.release()
    observation, info = adapter.reset(seed=0)
    spaces = env.observation_space, env.action_space
    spec = _spec(config, spaces, MASK_KEY in info, env.has_wrapper_attr("action_masks"))
    if spec.masked:
        read_mask(spec, env, observation, info)
    if isinstance(env, AsGymnasium):
        _try_steps(adapter, spec)
    return spec


def _try_steps(adapter: Adapter, spec: Spec) -> None:
    """A kernel casts what a tensor environment gives it. Being pure, one can be tried out here."""
    actions = copy.deepcopy(spec.action_space)
    actions.seed(0)
    with contextlib.suppress(IndexError):  # An action that its mask forbids.
        for _ in range(TENSOR_STEPS):
            observation, _, terminated, truncated, info = adapter.step(actions.sample())
            if spec.masked:
                read_mask(spec, None, observation, info)
            if terminated or truncated:
                adapter.reset()


def _vector_spec(config: Env, env: VectorEnv) -> Spec:
    adapter = VectorAdapter(env)
    try:
        _, info = adapter.reset(seed=0)
        spaces = env.single_observation_space, env.single_action_space
        spec = _spec(config, spaces, masks_in(info) is not None, method_masks(env) is not None)
        if declared_mode(env) is None and not spec.masked:  # Random actions might be forbidden.
            require_evident_mode(adapter)
        return spec
    finally:
        adapter.release()


def _game_teams(
    config: Env, env: Any, self_play: bool, given: Mapping[str, Sequence[str]] | None
) -> dict[str, Team]:
    game = as_game(env)
    game.release()
    infos = [sight.info for sight in game.reset(0).to_move.values()]
    info = {key: value for each in infos for key, value in each.items()}
    agents = list(env.possible_agents)
    specs = {
        a: _spec(config, (env.observation_space(a), env.action_space(a)), MASK_KEY in info, False)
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
