"""Which of torch's two libraries takes a matmul on a CPU.

MKL takes them by default, but on AMD's processors it leaves AVX-512 unused, and from Zen 5 on that
is half of their speed. oneDNN uses it. Torch sends it a float32 matmul only with leave to round to
bfloat16, which oneDNN takes only on Intel's AMX. That it does not round here is checked.
"""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
FEWEST_MULTIPLICATIONS, NARROWEST = 2**21, 8
"""Below these, oneDNN's overhead costs more than it saves."""


def fastest(matmul: Callable[..., Tensor], left: Tensor, right: Tensor) -> Callable[..., Tensor]:
    """`mm`, `bmm` or their kin, as it is best called on such operands."""
    return _through_onednn(matmul) if suits_onednn(left, right) else matmul


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """By shapes and not by timing, so that a run's rounding is the same each time."""
    return (
        left.numel() * right.shape[-1] >= FEWEST_MULTIPLICATIONS
        and min(*left.shape[-2:], right.shape[-1]) >= NARROWEST
        and left.is_cpu
        and left.dtype == torch.float32
        and onednn_is_faster()
        and onednn_keeps_float32()
    )


@functools.cache
def onednn_is_faster() -> bool:
    features = torch.cpu.get_capabilities()  # Only AMD has the first, and Zen 5 added the second.
    return bool(features.get("sse4a") and features.get("avx512_vp2intersect"))


@functools.cache
def onednn_keeps_float32() -> bool:
    """Tried on a thread of its own, which no trace that is under way can see."""

    def attempt() -> bool:
        last_bit_set = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32)
        unit = torch.eye(256, dtype=torch.float32)
        return torch.equal(_through_onednn(torch.mm)(last_bit_set, unit), last_bit_set)

    with ThreadPoolExecutor(1) as thread, contextlib.suppress(AttributeError):  # A private name.
        return thread.submit(attempt).result()
    return False


def _through_onednn(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def onednn_matmul(*operands: Tensor, **options: Any) -> Tensor:
        before = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
        torch._C._set_fp32_precision_setter("mkldnn", "matmul", "bf16")
        try:
            return matmul(*operands, **options)
        finally:
            torch._C._set_fp32_precision_setter("mkldnn", "matmul", before)

    return onednn_matmul
