"""`precision=bf16`: large matmuls round their inputs to bfloat16, and all else stays float32.

`torch.autocast` would also hand bfloat16 activations on to distributions and losses.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from purerl.compiler.lowering import MATMULS
from purerl.core.trees import tree_map

aten = torch.ops.aten
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
NARROWEST = 32
"""Narrower matmuls, such as a network's first and last, would lose digits and gain no time."""


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    features = torch.cpu.get_capabilities()
    return device.type == "cuda" or any(features[name] for name in features if "bf16" in name)


class BFloat16Matmuls(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wide = op in MATMULS and min(*args[-2].shape[-2:], args[-1].shape[-1]) >= NARROWEST
        if kwargs or not (wide or op in CONVOLUTIONS) or args[1].dtype != torch.float32:
            return op(*args, **(kwargs or {}))
        if op is aten.addmm.default:
            return _in_bfloat16(aten.mm.default, args[1:]) + args[0]
        return _in_bfloat16(op, args)


def _in_bfloat16(op: Any, arguments: Any) -> Any:
    # Without the instructions, rounding and then multiplying in float32 gives the same sums sooner.
    narrow = Tensor.bfloat16 if has_bfloat16(arguments[0].device) else _rounded
    result = op(*(narrow(x) if isinstance(x, Tensor) else x for x in arguments))
    return tree_map(lambda part: narrow(part).float(), result)


def _rounded(x: Tensor) -> Tensor:
    """`x.bfloat16().float()`, which the compiler would take for doing nothing."""
    bits = x.view(torch.int32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).view(torch.float32)
