"""An environment as its author wrote it, behind a `reset` and a `step` that can be relied on."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from purerl.core.errors import PurerlError
from purerl.core.generators import GlobalGenerators
from purerl.envs.fit import FitCheck
from purerl.envs.layers import in_copies, is_wholly_stock, shadow
from purerl.envs.rewards import TASK_REWARD, VectorTap, as_number, reward_wrappers, tap_rewards

OLD_GYM = (
    "This environment follows the old Gym API. Gymnasium's `reset(seed=...)` returns "
    "(observation, info), and its `step` returns (observation, reward, terminated, truncated, "
    "info). Subclass gymnasium.Env and return those, or convert it with the shimmy package."
)
Step = tuple[Any, Any, Any, Any, Any]


class Adapter:
    def __init__(self, env: Any) -> None:
        self._reset, self._step = env.reset, env.step
        self._fit, self.tap = FitCheck(env.observation_space), tap_rewards(env)
        self.task_reward = 0.0
        """What the task itself paid for the last step."""

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        observation, info = _reset(self._reset, arguments, Mapping)
        self._fit.require(observation)
        return observation, info or {}

    def step(self, action: Any) -> Step:
        if tap := self.tap:
            tap.clear()
        try:
            observation, reward, terminated, truncated, info = self._step(action)
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):
                raise PurerlError(OLD_GYM) from None
            raise
        reward, terminated, truncated = as_number(reward), bool(terminated), bool(truncated)
        self.task_reward = tap.total(reward) if tap else reward
        self._fit.sample(observation, terminated or truncated)
        return observation, reward, terminated, truncated, info or {}

    def release(self) -> None:
        """Leave the environment as it was."""
        if self.tap:
            self.tap.remove()


class CopyAdapter(Adapter):
    """Takes over the methods of a copy in a vector environment, before that casts their results."""

    def __init__(self, env: Any, reports: bool, has_own_process: bool) -> None:
        super().__init__(env)
        self._reports, self._has_own_process = reports, has_own_process
        self._undo = [shadow(env, "reset", self.reset), shadow(env, "step", self.step)]

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        if self._has_own_process and arguments.get("seed") is not None:
            GlobalGenerators().seed(arguments["seed"])
        return super().reset(**arguments)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            # In the same-step mode, the reset comes before these are read, and may overwrite them.
            observation = copy.deepcopy(observation)
            info = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in info.items()}
        if self._reports:
            info = {**info, TASK_REWARD: float(self.task_reward)}
        return observation, reward, terminated, truncated, info

    def release(self) -> None:
        for undo in self._undo:
            undo()
        super().release()


class VectorAdapter:
    def __init__(self, env: VectorEnv) -> None:
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(env, name, None) is None:
                raise PurerlError(
                    f"{type(env).__name__} has no {name}, which Gymnasium asks of a vector "
                    "environment. Set it, or give purerl the environment or the PettingZoo game "
                    "itself, of which it makes env.num_envs copies."
                )
        self.env, self.is_stock = env, is_wholly_stock(env)
        self._fit = FitCheck(env.single_observation_space, env.num_envs)
        reports = any(in_copies(env, _has_reward_wrapper))
        self._adapts_copies = reports or not self.is_stock
        if self._adapts_copies:
            in_copies(env, _adapt, reports, isinstance(env.unwrapped, AsyncVectorEnv))
        self.tap = VectorTap(env, None) if reports else tap_rewards(env)
        self.task_reward: Any = None

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        observation, info = _reset(self.env.reset, arguments, Mapping | list | tuple)
        self._fit.require(observation)
        return observation, info or {}

    def step(self, actions: Any) -> Step:
        if tap := self.tap:
            tap.clear()
        if len(result := self.env.step(actions)) != 5:
            raise PurerlError(OLD_GYM)
        observation, info = result[0], result[4]
        reward, terminated, truncated = (np.asarray(each).ravel() for each in result[1:4])
        if len(reward) != self.env.num_envs:
            raise PurerlError(
                f"The reward has the shape {np.shape(result[1])}. Return one number for each of "
                f"the {self.env.num_envs} copies."
            )
        self.task_reward = tap.total(reward) if tap else reward
        if not self.is_stock:
            self._fit.sample(observation)
        return observation, reward, terminated, truncated, info or {}

    def release(self) -> None:
        if self.tap:
            self.tap.remove()
        # A worker that has raised is gone, and the others cannot be reached without it.
        if self._adapts_copies and all(getattr(self.env.unwrapped, "parent_pipes", ())):
            in_copies(self.env, _release)


def _reset(reset: Any, arguments: dict[str, Any], info_kinds: Any) -> tuple[Any, Any]:
    try:
        first = reset(**arguments)
    except TypeError as error:
        if "unexpected keyword argument" in str(error) and "reset" in str(error):
            raise PurerlError(OLD_GYM) from None
        raise
    if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], info_kinds | None):
        return first
    raise PurerlError(OLD_GYM)


def _has_reward_wrapper(env: Any) -> bool:
    return bool(reward_wrappers(env))


def _adapt(env: Any, reports: bool, has_own_process: bool) -> None:
    CopyAdapter(env, reports, has_own_process)


def _release(env: Any) -> None:
    if isinstance(adapter := getattr(env.step, "__self__", None), CopyAdapter):
        adapter.release()
