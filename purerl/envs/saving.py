"""The state of an environment's layers, and a fingerprint that tells whether it all came back."""

import contextlib
import hashlib
import inspect
import io
import logging
import pickle
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.utils import RunningMeanStd

from purerl.envs.layers import is_game, is_stock, layers

STATISTICS = {"obs_rms", "return_rms", "discounted_reward", "accumulated_reward", "_prev_dones"}
EPISODE_STATE = {
    *("obs_queue", "stacked_obs", "padding_value", "observation_queue", "_obs_buffer"),
    *("last_action", "is_sticky_actions", "num_repeats", "repeats_taken", "timesteps"),
}
"""With `STATISTICS`, the attributes in which Gymnasium's wrappers keep their state."""
ONLOOKERS = ("Record", "Render", "HumanRendering", "PassiveEnvChecker", "OrderEnforcing")
"""How the names begin of stock wrappers whose state reaches no observation or reward."""
NOT_STATE = {"step", "reset", "_cached_spec", "_saved_kwargs", "_metadata"}
DEEPEST = 12


def has_state_dict(layer: Any) -> bool:
    """Its own: PettingZoo's wrappers hand on what they lack."""
    owner = type(layer) if is_game(layer) else layer
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def save_layers(env: Any) -> dict[str, Any]:
    # A wrapper may take random actions.
    sampler = getattr(getattr(env, "action_space", None), "_np_random", None)
    return {
        "layers": [_state_of(layer) for layer in layers(env)],
        "sampler": sampler and sampler.bit_generator.state,
        "fingerprint": _fingerprint(env),
    }


def load_layers(env: Any, saved: Mapping[str, Any]) -> bool:
    """Returns whether each wrapper is now as it was."""
    stack = layers(env)
    states = saved.get("layers", [None] * len(stack))
    if len(states) != len(stack):
        return False
    for layer, state in zip(stack, states, strict=True):
        if state is not None:
            _load(layer, state)
    if saved.get("sampler"):
        env.action_space.np_random.bit_generator.state = saved["sampler"]
    if "fingerprint" in saved:
        return bool(saved["fingerprint"] == _fingerprint(env))
    # Version 0.3 saved none of these. Only playing the episode again rebuilds the second kind.
    lost = STATISTICS if "actions" in saved or "moves" in saved else STATISTICS | EPISODE_STATE
    return not any(lost & _stock_state(layer).keys() for layer in stack)


def _stock_state(layer: Any) -> dict[str, Any]:
    stock = type(layer).__module__.startswith("gymnasium.wrappers.")
    names = sorted(STATISTICS | EPISODE_STATE) if stock else ()
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def _state_of(layer: Any) -> Any:
    if isinstance(layer, TimeLimit):
        return layer._elapsed_steps
    if has_state_dict(layer):
        return layer.state_dict()
    return {
        name: vars(v) if isinstance(v, RunningMeanStd) else list(v) if isinstance(v, deque) else v
        for name, v in _stock_state(layer).items()
    } or None


def _load(layer: Any, state: Any) -> None:
    if isinstance(layer, TimeLimit):
        layer._elapsed_steps = state
    elif has_state_dict(layer):
        layer.load_state_dict(state)
    else:
        for name, now in _stock_state(layer).items():
            value = state.get(name, now)
            if isinstance(now, RunningMeanStd):
                now.mean, now.var, now.count = value["mean"], value["var"], value["count"]
            else:
                setattr(layer, name, deque(value, now.maxlen) if isinstance(now, deque) else value)


def _fingerprint(env: Any) -> str:
    """Of the environment's generator, and of all that wrappers hold which have no `state_dict`."""
    *wrappers, bare = stack = layers(env)
    held = [
        {name: value for name, value in vars(each).items() if name not in NOT_STATE}
        for each in wrappers
        if not (has_state_dict(each) or type(each) is TimeLimit)
        and not (is_stock(type(each)) and type(each).__name__.startswith(ONLOOKERS))
    ]
    seen = {id(each): each for each in stack}
    pieces = _pieces([held, getattr(bare, "_np_random", None)], seen, 0)
    return hashlib.sha256(b"|".join(pieces)).hexdigest()


def _pieces(value: Any, seen: dict[int, Any], depth: int) -> Iterator[bytes]:
    """Bytes that depend on a value, but not on its process or on its having been in a file."""
    inside: Any = ()
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        yield repr(value.item() if isinstance(value, np.generic) else value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, Mapping):
        inside = sorted(value.items(), key=lambda item: repr(item[0]))
    elif isinstance(value, list | tuple | deque | set | frozenset):
        inside = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    elif id(value) not in seen:
        seen[id(value)] = value
        inside = _contents(value)
    for item in inside if depth < DEEPEST else ():
        yield from _pieces(item, seen, depth + 1)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, type | types.ModuleType | logging.Logger | io.IOBase | Space):
        return []
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, types.FunctionType):
        cells = [cell for cell in value.__closure__ or () if "empty>" not in repr(cell)]
        return [value.__defaults__, *(cell.cell_contents for cell in cells)]
    if isinstance(value, types.GeneratorType):
        return [inspect.getgeneratorlocals(value)]
    with contextlib.suppress(Exception):  # What cannot be pickled, such as a lock, shows nothing.
        if hasattr(value, "__array__"):
            on_host = value.detach().cpu() if hasattr(value, "detach") else value
            return [np.asarray(on_host).tolist()]
        return list(value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[1:3])
    return [getattr(value, "__dict__", None)]
