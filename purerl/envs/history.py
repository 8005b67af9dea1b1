"""Finding a wrapper whose observations depend on earlier episodes, as a normaliser's do.

Evaluation, `load` and the export have none of that history, so the policy would see other inputs.
"""

import copy
import io
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import optree
from gymnasium import ObservationWrapper, wrappers
from gymnasium.spaces import flatdim
from gymnasium.vector import VectorEnv

from purerl.core.generators import seeded
from purerl.envs.layers import in_copies, is_game, layers, runs_user_code

NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
EARLIER_STEPS = 10
WARM_UP_STEPS = 1_100  # For a small observation, as a normaliser may wait for enough of them.
LATER_STEPS = 130  # By then, a stack of frames has dropped the earlier episode.


def wrapper_with_history(env: Any) -> str | None:
    """Its name, if there is one."""
    for wrapper in [] if is_game(env) else layers(env)[:-1]:
        if isinstance(wrapper, NORMALIZERS):
            if wrapper.update_running_mean:
                return type(wrapper).__name__
        elif runs_user_code(wrapper) and _remembers(wrapper):
            return type(wrapper).__name__
    return next(filter(None, in_copies(env, wrapper_with_history)), None)


class _Stub:
    """Stands in for what a wrapper wraps, and shows what it is told to."""

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "metadata"):
            setattr(self, name, copy.deepcopy(getattr(env, name)))
        plain = int | float | str | np.ndarray | np.generic
        vars(self).update(
            {k: copy.copy(v) for k, v in vars(env.unwrapped).items() if isinstance(v, plain)}
        )
        self.unwrapped, self.np_random = self, np.random.default_rng(0)
        self.observation: Any = None
        self._no: Any = False
        if isinstance(env, VectorEnv):
            self.num_envs, self._no = env.num_envs, np.zeros(env.num_envs, bool)

    def reset(self, **_: Any) -> tuple[Any, Any]:
        return copy.deepcopy(self.observation), defaultdict(float)

    def step(self, action: Any) -> tuple[Any, ...]:
        return (
            copy.deepcopy(self.observation),
            0.0 * self._no,
            self._no,
            self._no,
            defaultdict(float),
        )


def _remembers(wrapper: Any) -> bool:
    """Clones get different first episodes and the same second one. Noise is the same for all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            first, again, other = (_last_observation(wrapper, seed) for seed in (1, 1, 2))
            differs = not np.allclose(first, other, rtol=1e-4, atol=1e-6, equal_nan=True)
            return differs and np.array_equal(first, again)
    except Exception:  # It needs more of an environment than the stub has, so there is no verdict.
        return False


def _last_observation(wrapper: Any, seed: int) -> Any:
    stub = _Stub(wrapper.env)
    clone = _clone(wrapper, stub)
    shown = copy.deepcopy(wrapper.env.observation_space)
    action = copy.deepcopy(wrapper.action_space)
    action.seed(0)

    def episode(seed: int, steps: int) -> Iterator[Any]:
        shown.seed(seed)
        stub.observation = shown.sample()
        yield _flat(clone.reset(seed=0)[0])
        for _ in range(steps):
            stub.observation = shown.sample() if seed else stub.observation
            yield _flat(clone.step(action.sample())[0])

    with seeded(0):
        is_long = isinstance(wrapper, ObservationWrapper) and flatdim(shown) < WARM_UP_STEPS
        earlier = episode(seed, WARM_UP_STEPS if is_long else EARLIER_STEPS)
        if not is_long and all(
            np.array_equal(next(earlier), _flat(stub.observation)) for _ in range(3)
        ):
            return 0.0  # It leaves observations alone, and may be a logger: send it no more.
        return [*earlier, *episode(0, LATER_STEPS)][-1]


def _flat(observation: Any) -> Any:
    return np.concatenate([np.ravel(leaf) for leaf in optree.tree_leaves(observation)], dtype=float)


def _clone(wrapper: Any, stub: _Stub) -> Any:
    """Unlike `deepcopy`, this also copies what closures hold."""
    beneath, file = {id(layer) for layer in layers(wrapper.env)}, io.BytesIO()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            return "stub" if id(value) in beneath else isinstance(value, io.IOBase) or None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, kind: Any) -> Any:
            return stub if kind == "stub" else io.StringIO()  # Nothing reaches the user's log.

    Pickler(file).dump(wrapper)
    file.seek(0)
    return Unpickler(file).load()
