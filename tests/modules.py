"""Networks as users write them."""

import random

import numpy as np
import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(space.shape[0], 8)

    def forward(self, observation):
        return self.layer(observation).tanh()


class Particular(Plain):
    """Tied and frozen weights, a loose tensor, and layers that it has put in evaluation mode."""

    def __init__(self, space):
        super().__init__(space)
        self.first, self.second, self.fixed = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        nn.init.constant_(self.fixed.weight, 0.1)
        self.fixed.requires_grad_(False)
        self.shift = torch.randn(8)
        self.calm = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5)).eval()

    def forward(self, observation):
        features = self.second(self.first(super().forward(observation)))
        return self.calm(features + self.fixed(features) + self.shift)


class WithDropout(nn.Sequential):
    def __init__(self, space):
        super().__init__(Plain(space), nn.Dropout(0.1))


class WithBatchNorm(nn.Sequential):
    def __init__(self, space):
        super().__init__(Plain(space), nn.BatchNorm1d(8))


class Noisy(Plain):
    def forward(self, observation):
        return super().forward(observation + torch.randn_like(observation))


class WithLSTM(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.lstm = nn.LSTM(space.shape[0], 8, batch_first=True)

    def forward(self, observation):
        return self.lstm(observation[:, None].expand(-1, 2, -1))[0][:, -1]


class Branching(Plain):
    def forward(self, observation):
        return super().forward(observation if observation.abs().max() < 100 else observation / 100)


class BatchDependent(Plain):
    def forward(self, observation):
        return super().forward(observation - observation.mean(0))


class Whole(nn.Sequential):
    """An actor or a critic. Only a Q critic of continuous actions is given the action."""

    def __init__(self, observation_space, action_space, outputs):
        super().__init__(nn.LazyLinear(32), nn.Tanh(), nn.Linear(32, outputs))

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


class Copying(Plain):
    def forward(self, observation):
        return super().forward(observation - 0.5)


class Overwriting(Plain):
    def forward(self, observation):
        observation -= 0.5
        return super().forward(observation)


class CopyingWhole(Whole):
    def forward(self, *inputs):
        return super().forward(*(each * 2 for each in inputs))


class OverwritingWhole(Whole):
    def forward(self, *inputs):
        return super().forward(*(each.mul_(2) for each in inputs))


class WeightNorm(Plain):
    def __init__(self, space):
        super().__init__(space)
        nn.utils.parametrizations.weight_norm(self.layer)


class OldWeightNorm(Plain):
    def __init__(self, space):
        super().__init__(space)
        nn.utils.weight_norm(self.layer)


class Scripted(nn.Sequential):
    def __init__(self, space):
        layers = nn.Sequential(nn.Linear(space.shape[0], 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        super().__init__(torch.jit.script(layers))


def traced(space):
    return torch.jit.trace(Plain(space), torch.zeros(2, *space.shape))


class WithClosure(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.encode = lambda observation: self.layer(observation)

    def forward(self, observation):
        return self.encode(observation).tanh()


class Bookkeeping(Plain):
    """Counts its calls, keeps its last output, and holds a generator that it is done with."""

    def __init__(self, space):
        super().__init__(space)
        self.calls, self.rng = 0, np.random.default_rng(0)

    def forward(self, observation):
        self.calls += 1
        self.last = super().forward(observation)
        return self.last


class NumpyInit(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.shift = nn.Parameter(torch.tensor(np.random.rand(8), dtype=torch.float32))
        self.scale = torch.tensor(1 + random.random())

    def forward(self, observation):
        return self.scale * super().forward(observation) + self.shift
