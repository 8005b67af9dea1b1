"""Deep Sea (Osband et al. 2019), a task that only deliberate exploration solves."""

import torch
from gymnasium import spaces
from torch import Tensor

from purerl.envs.tensor import TensorEnv


class DeepSea(TensorEnv):
    """A diver sinks one row a step, moving left or right. Each move right costs a little, and only
    `size` of them in a row reach the treasure, so chance finds it once in `2 ** size` episodes.

    Which action moves right differs from cell to cell. The best return is 0.99.
    """

    reset_noise = 1

    def __init__(self, size: int = 20) -> None:
        self.size = size
        self.observation_space = spaces.Discrete((size + 1) ** 2)
        self.action_space = spaces.Discrete(2)

    def reset(self, noise: Tensor) -> Tensor:
        return torch.zeros_like(noise[:, 0], dtype=torch.int64)

    def observe(self, state: Tensor) -> Tensor:
        return state

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width = self.size + 1
        row, column = state // width + 1, state % width
        right = action == state * state * 7_919 % 101 % 2  # A fixed scramble of the cells.
        column = torch.where(right, column + 1, (column - 1).clamp(min=0))
        reward = (column == self.size).float() - 0.01 / self.size * right
        return row * width + column, reward, row == self.size
