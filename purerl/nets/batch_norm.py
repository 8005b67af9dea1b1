"""Batch normalisation (Ioffe and Szegedy 2015) that composes with `vmap` and `grad`."""

import torch
from torch import Tensor, nn


class BatchNorm(nn.Module):
    """`nn.BatchNorm1d` over all leading axes. It replaces its buffers, where that overwrites."""

    def __init__(self, features: int, momentum: float = 0.1, eps: float = 1e-5) -> None:
        super().__init__()
        self.momentum, self.eps = momentum, eps
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.running_mean: Tensor = nn.Buffer(torch.zeros(features))
        self.running_var: Tensor = nn.Buffer(torch.ones(features))

    def forward(self, inputs: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        if self.training:
            rows = inputs.reshape(-1, inputs.shape[-1])
            mean = rows.mean(0)
            variance = (rows - mean).square().mean(0)
            unbiased = variance * (len(rows) / max(1, len(rows) - 1))
            self.running_mean = self.running_mean.lerp(mean, self.momentum)
            self.running_var = self.running_var.lerp(unbiased, self.momentum)
        return (inputs - mean) * (self.weight * (variance + self.eps).rsqrt()) + self.bias
