"""The task's own reward, read beneath the wrappers that may change it."""

import contextlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from purerl.core.errors import PurerlError
from purerl.envs.layers import inner_of, is_game, is_stock, layers, shadow

REGISTERED = "_purerl_registered"
"""An attribute of what an id gave, all of whose wrappers belong to the task."""
TASK_REWARD = "purerl_task_reward"
"""The key of `info` under which a vector environment's copies report."""


def as_number(reward: Any) -> float:
    if isinstance(reward, float | int):
        return float(reward)
    try:
        return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())
    except (TypeError, ValueError, RuntimeError):
        raise PurerlError(f"The reward is {reward!r}. Return one number.") from None


class Tap:
    """Stands in for a layer's `step`, and sums its rewards, as a wrapper may skip frames."""

    def __init__(self, env: Any, wrapper: Any) -> None:
        """It sits just beneath `wrapper`, or with none, on the bare environment."""
        self._env, self._wrapper = env, wrapper
        self._rewards: list[Any] = []
        self._attach(inner_of(wrapper) if wrapper else layers(env)[-1])

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        with contextlib.suppress(PurerlError):  # Several objectives, which a wrapper makes one.
            self._rewards.append(self._read(action, result))
        return result

    def clear(self) -> None:
        self._rewards.clear()
        if self._wrapper and self._wrapper.env is not self._layer:  # A curriculum swaps it.
            self.remove()
            self._attach(self._wrapper.env)

    def total(self, wrapped: Any) -> Any:
        """Since `clear`. Where the task paid nothing that could be a score, it is `wrapped`."""
        return sum(self._rewards) if self._rewards else wrapped

    def remove(self) -> None:
        self._undo()

    def _attach(self, layer: Any) -> None:
        self._layer, self._step = layer, layer.step
        self._undo = shadow(layer, "step", self)

    def _read(self, action: Any, result: Any) -> Any:
        return as_number(result[1])


class VectorTap(Tap):
    def total(self, wrapped: Any) -> Any:
        total = super().total(wrapped)
        return total if np.shape(total) == np.shape(wrapped) else wrapped

    def _read(self, action: Any, result: Any) -> Any:
        info = result[-1] if self._wrapper is None else {}
        infos = info, info.get("final_info", {})
        reported = [each.pop(TASK_REWARD) for each in infos if TASK_REWARD in each]
        return np.array(sum(reported) if reported else result[1], np.float64).ravel()


class GameTap(Tap):
    def total(self, wrapped: Any) -> Any:
        agents = {agent for paid in self._rewards for agent in paid}
        if not self._rewards or not agents <= {*self._env.possible_agents}:
            return wrapped
        return {agent: sum(paid.get(agent, 0.0) for paid in self._rewards) for agent in agents}

    def _read(self, action: Any, result: Any) -> Any:
        if action is None:  # A finished agent leaves.
            return {}
        paid = self._layer.rewards if hasattr(self._layer, "agent_iter") else result[1]
        return {agent: as_number(reward) for agent, reward in paid.items()}


def tap_rewards(env: Any) -> Tap | None:
    """`None` if no wrapper could change the reward."""
    kind = GameTap if is_game(env) else VectorTap if isinstance(env, VectorEnv) else Tap
    wrappers = reward_wrappers(env)
    return kind(env, wrappers[-1]) if wrappers else None


def reward_wrappers(env: Any) -> list[Any]:
    """Those that may change the reward, outermost first."""
    return [
        wrapper
        for wrapper in _added_wrappers(env)
        if hasattr(wrapper, "env")
        and (
            not is_stock(type(wrapper) if is_game(wrapper) else type(wrapper).step)
            or any("Reward" in base.__name__ for base in type(wrapper).__mro__)
        )
    ]


def _added_wrappers(env: Any) -> list[Any]:
    """Those that are no part of an id's registration."""
    *wrappers, bare = layers(env)
    spec = gymnasium.registry.get(getattr(getattr(bare, "spec", None), "id", ""))
    for depth, wrapper in enumerate(wrappers):
        if hasattr(wrapper, REGISTERED):
            return wrappers[:depth]
        # In a factory, these show where `gymnasium.make` took over from the entry point.
        if spec and isinstance(wrapper, OrderEnforcing | PassiveEnvChecker):
            del wrappers[depth:]
            break
    for name in ("TimeLimit", *(each.name for each in spec.additional_wrappers)) if spec else ():
        if wrappers and type(wrappers[-1]).__name__ == name:
            wrappers.pop()
    return wrappers
