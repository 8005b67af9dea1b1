"""Looking inside an environment: its wrappers, and a Gymnasium vector environment's copies.

Reading an object's `__dict__` slows its attributes down for good, and CartPole's step by a tenth.
So nothing in this package calls `vars` on the layers that `gymnasium.make` gives.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

T = TypeVar("T")
STOCK_MODULES = ("gymnasium.", "pettingzoo.", "purerl.envs.")


def is_game(env: Any) -> bool:
    return hasattr(env, "possible_agents")


def inner_of(layer: Any) -> Any:
    """What a wrapper wraps. `None` for anything else."""
    if isinstance(layer, gymnasium.Wrapper | VectorWrapper):
        return layer.env
    if is_game(layer) and getattr(layer, "unwrapped", layer) is not layer:
        return vars(layer).get("env", vars(layer).get("aec_env"))
    return None


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the bare environment."""
    return [] if env is None else [env, *layers(inner_of(env))]


def is_stock(code: Any) -> bool:
    """Whether a class or function is Gymnasium's, PettingZoo's or purerl's own."""
    return str(getattr(code, "__module__", "")).startswith(STOCK_MODULES)


def runs_user_code(layer: Any) -> bool:
    """Also true of Gymnasium's `TransformObservation`, say, with a user's function."""
    function = getattr(getattr(layer, "wrapper", layer), "func", None)
    return not (is_stock(type(layer)) and (function is None or is_stock(function)))


def is_wholly_stock(env: Any) -> bool:
    return not any(map(runs_user_code, layers(env))) and all(in_copies(env, is_wholly_stock))


def in_copies(env: Any, function: Callable[..., T], *arguments: Any) -> list[T]:
    """`function(copy, *arguments)` for each copy in one of Gymnasium's vector classes."""
    bare = layers(env)[-1]
    if isinstance(bare, SyncVectorEnv):
        return [function(copy, *arguments) for copy in bare.envs]
    if isinstance(bare, AsyncVectorEnv):
        bare.set_attr("_purerl_call", _call_on_own_copy)
        return list(bare.call("_purerl_call", function, *arguments))
    return []


def _call_on_own_copy(function: Callable[..., T], *arguments: Any) -> T:
    # `call` passes no reference to the copy, which only the worker's loop holds. The public ways,
    # `env_fns` and `worker`, start new copies, and would lose what the user has set on these.
    held = sys._getframe(1).f_locals.values()
    return function(next(each for each in held if isinstance(each, gymnasium.Env)), *arguments)


def shadow(layer: Any, name: str, method: Callable[..., Any]) -> Callable[[], Any]:
    """Replace a method of this one object. The result undoes that."""
    own = vars(layer)
    before = {name: own[name]} if name in own else {}
    own[name] = method

    def undo() -> None:
        own.pop(name, None)
        own.update(before)

    return undo


def time_limit(env: Any) -> int:
    """The most steps that an episode is declared to take; 0 if nothing says."""
    stack = layers(env)
    holders = [*stack, *(getattr(stack[-1], name, None) for name in ("spec", "tensor_env"))]
    declared: list[Any] = [
        getattr(holder, name, None)
        for holder in holders
        for name in ("_max_episode_steps", "max_episode_steps", "max_cycles")
    ]
    limit = max((int(n) for n in declared if hasattr(n, "__int__") and 0 < n < 2**62), default=0)
    turns = len(env.possible_agents) if is_game(env) else 1
    return max([limit * turns, *in_copies(env, time_limit)])
