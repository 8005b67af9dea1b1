"""Copies of a Gymnasium environment, stepped one after another in this process."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from purerl.envs.adapters import Adapter
from purerl.envs.layers import is_wholly_stock
from purerl.envs.local import LocalSource
from purerl.envs.rewards import reward_wrappers
from purerl.envs.saving import has_state_dict, load_layers, save_layers
from purerl.envs.source import Arrays, copy_seeds, read_mask

LONGEST_REPLAY = 100_000
TRIM_EVERY = 128


class Copies(LocalSource):
    """An open episode is saved through `state_dict` where an environment has one. For Gymnasium's
    own, it is saved as the generator's state at its reset and the actions since.
    """

    def __init__(self, envs: Sequence[Any], arrays: Arrays, seed: int, first: int = 0) -> None:
        """`first` is the number of the first copy, where other processes have those before it."""
        stock, tapped = all(map(is_wholly_stock, envs)), any(map(reward_wrappers, envs))
        adapters = [Adapter(env) for env in envs] if tapped or not stock else []
        super().__init__(envs, adapters, arrays, copy_seeds(seed, first + 1)[first], stock)
        self._first, self._played = first, self._adapters or self.envs
        self._masked = self.spec.masked
        self._rewards = memoryview(self.outcomes.reward)  # It takes a number faster than NumPy.
        inner = self.envs[0].unwrapped
        self._has_state = has_state_dict(inner)
        self._replayable = type(inner).__module__.startswith("gymnasium.")
        self._origins: list[Any] = [None] * len(envs)
        self._first_ticks = [0] * len(envs)
        self._log: list[list[Any]] = []
        self._log_from, self._trim_at = 0, TRIM_EVERY

    def reset(self, seed: int) -> None:
        seeds = copy_seeds(seed, self._first + len(self.envs))[self._first :]
        self._activate(seeds[0])
        for slot, own in enumerate(seeds):
            self._begin(slot, own)

    def step(self, t: int) -> None:
        timestep, outcomes = self.timestep, self.outcomes
        rewards, masked = self._rewards, self._masked
        write, write_next = self.write_observation, self.write_next_observation
        actions = self.spec.split_actions(timestep.action)
        if self._replayable:
            self._log.append(actions)
        timestep.start.fill(False)
        if self._generators:
            self._activate()
        for slot, env in enumerate(self._played):
            observation, reward, terminated, truncated, info = env.step(actions[slot])
            index = t, slot
            write_next(index, observation)
            rewards[index] = reward
            if masked:
                mask = read_mask(self.spec, self.envs[slot], observation, info)
                timestep.mask[slot] = outcomes.next_mask[index] = mask
            if terminated or truncated:
                outcomes.terminated[index], outcomes.truncated[index] = terminated, truncated
                self.note_ending(info)
                self._begin(slot, None)
            else:
                write(slot, observation)
        if len(self._log) > self._trim_at:
            self._trim_log()
        if self.task_reward is not None:
            self.task_reward[t] = [each.task_reward for each in self._adapters]

    def state_dict(self) -> list[Any]:
        return [self._state_of(slot) for slot in range(len(self.envs))]

    def restore(self, state: list[Any]) -> bool:
        if any(own is None or ("actions" in own) == self._has_state for own in state):
            return False
        self._activate()
        if self._has_state:
            for env, own in zip(self.envs, state, strict=True):
                env.reset(seed=0)
                env.unwrapped.np_random.bit_generator.state = own["generator"]
        elif not self._replay(state):
            return False
        # A list, so that no copy loses its statistics for another's sake.
        loaded = [load_layers(env, own) for env, own in zip(self.envs, state, strict=True)]
        return all(loaded)

    def _begin(self, slot: int, seed: int | None) -> None:
        env = self.envs[slot]
        if self._replayable:
            self._origins[slot] = (
                env.unwrapped.np_random.bit_generator.state if seed is None else seed
            )
            self._first_ticks[slot] = self._log_from + len(self._log)
        reset = self._played[slot].reset
        observation, info = reset() if seed is None else reset(seed=seed)
        self.write_observation(slot, observation)
        self.timestep.start[slot] = True
        if self.spec.masked:
            self.timestep.mask[slot] = read_mask(self.spec, env, observation, info)

    def _trim_log(self) -> None:
        unneeded = max(0, min(self._first_ticks) - self._log_from, len(self._log) - LONGEST_REPLAY)
        del self._log[:unneeded]
        self._log_from += unneeded
        self._trim_at = len(self._log) + TRIM_EVERY

    def _state_of(self, slot: int) -> Any:
        env = self.envs[slot]
        if self._has_state:
            return {"generator": env.unwrapped.np_random.bit_generator.state} | save_layers(env)
        since = self._first_ticks[slot] - self._log_from
        if not self._replayable or since < 0:
            return None
        actions = [tick[slot] for tick in self._log[since:]]
        return {"origin": self._origins[slot], "actions": actions} | save_layers(env)

    def _replay(self, state: list[Any]) -> bool:
        longest = max(len(own["actions"]) for own in state)
        padded = [[None] * (longest - len(own["actions"])) + own["actions"] for own in state]
        self._log, self._log_from = [list(tick) for tick in zip(*padded, strict=True)], 0
        self._origins = [own["origin"] for own in state]
        self._first_ticks = [longest - len(own["actions"]) for own in state]
        return all(
            self._shows(slot, _replay(self.envs[slot], own["origin"], own["actions"]))
            for slot, own in enumerate(state)
        )

    def _shows(self, slot: int, observation: Any) -> bool:
        """Whether the timestep holds exactly this observation."""
        return all(
            np.array_equal(np.asarray(field.pick(observation), array.dtype), array[slot])
            for field, array in zip(self.spec.fields, self.timestep.observation, strict=True)
        )


def _replay(env: gymnasium.Env[Any, Any], origin: Any, actions: list[Any]) -> Any:
    if isinstance(origin, int):
        observation, _ = env.reset(seed=origin)
    else:
        env.reset(seed=0)
        env.unwrapped.np_random.bit_generator.state = origin
        observation, _ = env.reset()
    for action in actions:
        observation, *_ = env.step(action)
    return observation
