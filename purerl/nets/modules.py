"""An `nn.Module` only describes an architecture. Its weights live in a pytree."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from purerl.core.generators import seeded

Weights = dict[str, Tensor]


@contextmanager
def initializing(seed: int) -> Iterator[None]:
    """Modules built in here draw their weights from `seed`, not from the caller's generators."""
    dtype = torch.get_default_dtype()
    with seeded(seed), torch.inference_mode(False), ExitStack() as afterwards:
        afterwards.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
        # Torch takes the seed as it is, so that a seed has the same weights in every version.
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
) -> tuple[Any, Weights]:
    """A module's output with the given weights, and its buffers afterwards. `tied` is slow."""
    weights = {**trained, **frozen}
    output = functional_call(module, weights, arguments, tie_weights=tied)
    return output, {name: weights[name] for name in frozen}


def holding(module: nn.Module, weights: Weights) -> nn.Module:
    """A copy of the module that shares memory with these weights, and can be called directly."""
    # What the last call left behind, such as `weight_norm`'s weight, may not be copyable.
    held = (value for layer in module.modules() for value in vars(layer).values())
    left = {each for each in held if isinstance(each, Tensor)} - {*module.buffers()}
    twin = copy.deepcopy(module, {id(each): each for each in left})
    for name, tensor in (*twin.named_parameters(), *twin.named_buffers()):
        tensor.detach_().data = weights[name]
    return twin
