"""Operations that the CPU does faster when spelled another way. Each is exact to rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.test_operators
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

aten = torch.ops.aten
stored: Callable[[Tensor], Tensor] = torch.ops._inductor_test.realize.default
"""Has Inductor keep a value in memory, where it would fold its formula into each reader."""

# The [13/6] rational approximation that Eigen and XLA use, highest power first.
TANH_ODD = (
    -2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08,
    1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03,
)  # fmt: skip
TANH_EVEN = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03)
TANH_SATURATES = 7.90531110763549805
THIN = 4


def _polynomial(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def tanh(x: Tensor) -> Any:
    """With torch's own, PPO's update takes 70% longer."""
    if x.dtype != torch.float32:
        return NotImplemented
    x = x.clamp(-TANH_SATURATES, TANH_SATURATES)
    square = x * x
    return _laid_out(x * _polynomial(square, TANH_ODD) / _polynomial(square, TANH_EVEN))


def _laid_out(x: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Contiguous in memory. Inductor would fold a plain `contiguous()` into strided loads."""
    model = torch.empty(x.shape, device="meta", memory_format=layout)
    return force_stride_order(x, model.stride())  # type: ignore[no-any-return]


def matmul(left: Tensor, right: Tensor) -> Any:
    """A matmul with a thin side, as loops that fuse with their neighbours. 6% of PPO's update."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if 0 < inner <= THIN:
        right = _laid_out(right)
        first, *rest = (left[..., k : k + 1] * right[..., k : k + 1, :] for k in range(inner))
        return sum(rest, first)
    if columns <= THIN and left.stride(-1) == 1:
        return (left[..., None, :] * _laid_out(right.mT)[..., None, :, :]).sum(-1)
    if rows == 1 and left.dim() == 3:  # Inductor would do this too, but after `passes.tidy`.
        return (left.mT * right).sum(1, keepdim=True)
    return NotImplemented


def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """The runner's matmul has no bias. Added afterwards, that fuses with the activation."""
    if beta != 1 or alpha != 1:
        return NotImplemented
    result = matmul(left, right)
    return (left @ right if result is NotImplemented else result) + bias


def _on_channels_last(operation: Any, images: int, groups_at: int) -> Callable[..., Any]:
    """oneDNN would otherwise reorder each image on its way in and out."""

    def rewritten(*arguments: Any) -> Any:
        first, rest = arguments[:images], arguments[images:]
        done = all(x.is_contiguous(memory_format=torch.channels_last) for x in first)
        if done or first[0].dim() != 4 or arguments[groups_at] != 1:
            return NotImplemented
        return operation(*(_laid_out(x, torch.channels_last) for x in first), *rest)

    return rewritten


def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Counting flags by doubling, as Inductor would leave its loops to call torch."""
    if x.dtype != torch.bool or dtype:
        return NotImplemented
    total, reach = x.long().movedim(dim, -1), 1
    while reach < total.shape[-1]:
        total = stored(total + torch.nn.functional.pad(total[..., :-reach], (reach, 0)))
        reach *= 2
    return total.movedim(-1, dim)


def cpu_rewrites() -> dict[Any, Callable[..., Any]]:
    forward, backward = aten.convolution.default, aten.convolution_backward.default
    return {
        aten.tanh.default: tanh,
        aten.cumsum.default: cumsum,
        aten.mm.default: matmul,
        aten.bmm.default: matmul,
        aten.addmm.default: addmm,
        forward: _on_channels_last(forward, 2, 8),
        backward: _on_channels_last(backward, 3, 9),
    }
