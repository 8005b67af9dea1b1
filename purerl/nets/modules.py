"""An `nn.Module` only describes an architecture. Its weights live in a pytree."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

Weights = dict[str, Tensor]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules built in here draw their weights from `seed`, not from the caller's generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def weights_of(module: nn.Module) -> tuple[Weights, Weights]:
    """A module's trained and its frozen tensors. A tied weight appears once."""
    trained: Weights = {}
    frozen: Weights = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        (trained if tensor.requires_grad else frozen)[name] = tensor.detach().clone()
    return trained, frozen


def apply(
    module: nn.Module, trained: Weights, frozen: Weights, *arguments: Any, tied: bool = True
) -> Any:
    """Call a module with the given weights. Looking for `tied` ones is slow."""
    return functional_call(module, {**trained, **frozen}, arguments, tie_weights=tied)


def holding(module: nn.Module, weights: Weights) -> nn.Module:
    """A copy of the module that shares memory with these weights, and can be called directly."""
    twin = copy.deepcopy(module).requires_grad_(False)
    for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
        tensor.data = weights[name]
    return twin
