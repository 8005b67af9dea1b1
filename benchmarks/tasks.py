"""Small tasks for the benchmarks, which both purerl and its peers can import."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Pixels(gymnasium.Env):
    """Steer a square to the right edge of a stack of 84x84 frames. A step costs next to nothing."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.integers(0, 10, 2), 0
        return self.frame(), {}

    def step(self, action):
        self.place[action % 2] = np.clip(self.place[action % 2] + 2 * (action // 2) - 1, 0, 19)
        self.steps += 1
        arrived = bool(self.place[1] == 19)
        return self.frame(), float(arrived), arrived, self.steps >= 100, {}

    def frame(self):
        frame, (row, column) = np.zeros((4, 84, 84), np.uint8), 4 * self.place
        frame[:, row : row + 8, column : column + 8] = 255
        return frame


class Rover(gymnasium.Env):
    """Drive to a goal, seen through a Dict of three kinds of space."""

    observation_space = spaces.Dict(
        goal=spaces.Box(-9, 9, (2,)), gear=spaces.Discrete(3), lamps=spaces.MultiBinary(6)
    )
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.steps = self.np_random.uniform(-4, 4, 2).astype(np.float32), 0
        return self.look(), {}

    def step(self, action):
        self.goal, self.steps = self.goal - 0.1 * action, self.steps + 1
        return self.look(), -float(self.goal @ self.goal), False, self.steps >= 50, {}

    def look(self):
        return {"goal": self.goal, "gear": self.steps % 3, "lamps": np.ones(6, np.int8)}
