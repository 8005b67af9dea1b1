"""Small environments whose right answers are known."""

import os
import signal
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import purerl

TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-v"))


def box(*shape, low=-1.0, high=1.0, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


class Counter(gymnasium.Env):
    """Shows 0, 1, 2, ... and pays `reward` a step. It ends after `length` steps."""

    def __init__(self, length=3, terminates=False, reward=1.0, blind=False, in_place=False):
        self.observation_space, self.action_space = box(1, low=0, high=1e6), spaces.Discrete(2)
        self.length, self.terminates, self.reward = length, terminates, reward
        self.blind, self.in_place, self.array = blind, in_place, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.show(), {}

    def step(self, action):
        self.count += 1
        ended = self.count == self.length
        info = {"success": True, "distance": 2.5, "label": "text"} if ended else {}
        return (
            self.show(),
            self.reward,
            ended and self.terminates,
            ended and not self.terminates,
            info,
        )

    def show(self):
        self.array[0] = 0 if self.blind else self.count
        return self.array if self.in_place else self.array.copy()


class SavedWalk(gymnasium.Env):
    """A random walk that can save and load its state."""

    observation_space, action_space = box(1, low=-1e6, high=1e6), box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=1)
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place = self.place + action + self.np_random.normal(size=1)
        return self.place.astype(np.float32), -abs(self.place[0]), abs(self.place[0]) > 6, False, {}

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Cue(gymnasium.Env):
    """Shows one of two cues at step 0, and pays 1 for the matching action at step `delay`."""

    OBSERVATIONS: ClassVar = {
        "vector": box(3),
        "image": box(5, 5, 2, low=0, high=255, dtype=np.uint8),
        "dict": spaces.Dict(
            cue=spaces.Discrete(3, start=-1),
            rest=spaces.Tuple([box(2, dtype=np.float64), spaces.MultiBinary(2)]),
        ),
    }
    ACTIONS: ClassVar = {
        "continuous": box(1, low=2, high=6),
        "discrete": spaces.Discrete(3, start=-1),
        "multi": spaces.MultiDiscrete([2, 3]),
        "mixed": spaces.Dict(push=box(1), pick=spaces.Discrete(2)),
        "masked": spaces.Discrete(4),
    }

    def __init__(self, observation="vector", action="discrete", delay=0, ragged=False):
        self.sight, self.kind, self.delay, self.ragged = observation, action, delay, ragged
        self.observation_space, self.action_space = (
            self.OBSERVATIONS[observation],
            self.ACTIONS[action],
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        self.length = self.delay + 1 + (int(self.np_random.integers(3)) if self.ragged else 0)
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.kind != "masked" or self.mask[action]
        reward = float(self.age == self.delay and self.is_right(action))
        self.age += 1
        observation, info = self.show()
        return observation, reward, self.age == self.length, False, info

    def is_right(self, action):
        match self.kind:
            case "continuous":
                return (action[0] > 4) == self.cue
            case "discrete":
                return action == 2 * self.cue - 1
            case "multi":
                return action[0] == self.cue and action[1] == 2 - self.cue
            case "mixed":
                return action["pick"] == self.cue and (action["push"][0] < 0) == self.cue
        return action == self.cue

    def show(self):
        sign, asked = (2 * self.cue - 1) * (self.age == 0), self.age == self.delay
        self.mask = np.array([1, 1, *self.np_random.integers(2, size=2)], np.int8)
        image = np.zeros((5, 5, 2), np.uint8)
        image[1 + sign, :, 0], image[4, :, 1] = 255 * abs(sign), 255 * asked
        observation = {
            "vector": np.array([sign, asked, 0], np.float32),
            "image": image,
            "dict": {"cue": sign, "rest": (np.array([asked, 0.5]), np.array([1, 0], np.int8))},
        }[self.sight]
        return observation, {"action_mask": self.mask} if self.kind == "masked" else {}


class Anything(gymnasium.Env):
    """Shows samples of any space, and insists that each action lies in its own."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = box(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


class Faulty(gymnasium.Env):
    """Goes wrong in the chosen way on its step number `at`, unless the file `mended` exists."""

    observation_space, action_space = box(2), spaces.Discrete(2)

    def __init__(self, fault="none", at=20):
        self.fault, self.at, self.steps = fault, at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.fault == "unseeded" else seed)
        self.age = 0
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), self.info("none")

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        fault = self.fault if self.steps == self.at and not os.path.exists("mended") else "none"  # noqa: PTH110
        if fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if fault in ("die", "interrupt"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "die" else signal.SIGINT)
        observation = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        observation[1] = {"nan_sight": np.nan, "outside": 7}.get(fault, observation[1])
        reward = {"nan_reward": np.nan, "huge_reward": 3e38}.get(fault, float(action))
        ended = self.age == 7 and self.fault != "endless"
        return observation, reward, ended, False, self.info(fault)

    def info(self, fault):
        allowed = fault != "stuck" and not (self.fault == "stuck" and self.age == 7)
        return {"action_mask": np.full(2, allowed)} if self.fault == "stuck" else {}

    def state_dict(self):
        return {"steps": self.steps, "age": self.age}

    def load_state_dict(self, state):
        self.steps, self.age = state["steps"], state["age"]


class OldGym(Counter):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, info


class TensorCue(purerl.TensorEnv):
    """Pays for naming the sign of a number. The third action is never allowed."""

    observation_space, action_space = spaces.Dict(number=box(1)), spaces.Discrete(3)
    reset_noise, max_episode_steps = 1, 1

    def reset(self, noise):
        return 2 * noise - 1

    def observe(self, state):
        return {"number": state}

    def step(self, state, action, noise):
        right = action == (state[:, 0] > 0)
        return state, right.float() - 100 * (action == 2), torch.ones_like(right)

    def mask(self, state):
        return torch.cat([state < 2, state < 2, state > 2], 1)


def counter_factory():
    return Counter()
