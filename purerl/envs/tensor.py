"""Environments written as pure tensor functions, which compile into the rollout."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from purerl.core.spec import require_flags


class TensorEnv(ABC):
    """N copies of an environment, as pure functions of a state.

    The state is any pytree of tensors with leading axis N. Observations and actions are nested and
    typed as their spaces declare, with leading axis N. The trainer does time limits and resets.

    The methods are traced and vmapped. So they do not change tensors in place, branch on a tensor's
    value or draw random numbers, and their constants are Python numbers.
    """

    observation_space: gymnasium.Space[Any]
    """What one copy shows."""
    action_space: gymnasium.Space[Any]
    """What one copy accepts."""
    max_episode_steps: int | None = None
    """The steps after which an episode is truncated."""
    reset_noise: int
    """How many uniform numbers in [0, 1) one reset needs."""
    step_noise: int = 0
    """How many uniform numbers in [0, 1) one step needs."""

    @abstractmethod
    def reset(self, noise: Tensor) -> Any:
        """The first state of an episode, from noise [N, reset_noise]."""

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """The observation of a state."""

    @abstractmethod
    def step(self, state: Any, action: Any, noise: Tensor) -> tuple[Any, Tensor, Tensor]:
        """Next state, reward [N] (float32) and terminated [N] (bool). Noise is [N, step_noise]."""

    def mask(self, state: Any) -> Tensor | None:
        """Which choices are legal, [N, choices] (bool), or None if all always are."""
        return None


class AsGymnasium(gymnasium.Env[Any, Any]):
    """One copy of a tensor environment behind the Gymnasium API, on the CPU."""

    def __init__(self, env: TensorEnv) -> None:
        self.tensor_env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._state: Any = None
        self._steps: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.tensor_env.reset(self._noise(self.tensor_env.reset_noise))
        self._steps = 0
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        env = self.tensor_env
        batch = _map_parts(_to_batch, self.action_space, action)
        self._state, reward, terminated = env.step(self._state, batch, self._noise(env.step_noise))
        self._steps += 1
        truncated = env.max_episode_steps is not None and self._steps >= env.max_episode_steps
        return self._observation(), float(reward), bool(terminated), truncated, self._info()

    def _noise(self, count: int) -> Tensor:
        # Drawn as float32, since a float64 just below 1 would round to 1.
        return torch.from_numpy(self.np_random.random((1, count), dtype=np.float32))

    def _observation(self) -> Any:
        return _map_parts(_from_batch, self.observation_space, self.tensor_env.observe(self._state))

    def _info(self) -> dict[str, Any]:
        mask = self.tensor_env.mask(self._state)
        # int8 is what Gymnasium's `Space.sample(mask=...)` takes.
        return (
            {} if mask is None else {"action_mask": require_flags(mask[0].numpy()).astype(np.int8)}
        )


def _map_parts(
    convert: Callable[[gymnasium.Space[Any], Any], Any], space: gymnasium.Space[Any], value: Any
) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _map_parts(convert, part, value[name]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_map_parts(convert, *pair) for pair in zip(space, value, strict=True))
    return convert(space, value)


def _to_batch(space: gymnasium.Space[Any], value: Any) -> Tensor:
    return torch.from_numpy(np.array(value, dtype=space.dtype))[None]


def _from_batch(space: gymnasium.Space[Any], batch: Tensor) -> Any:
    given = batch[0].numpy(force=True)
    # `astype` copies, so the caller cannot change the state through an observation.
    value = given.astype(space.dtype)
    if value.dtype.kind != "f" and (value != given).any():
        return given.copy()  # The cast would hide that it does not fit its space.
    return value[()] if isinstance(space, spaces.Discrete) else value
