"""Batched products that take only the first rows of their operands, as many as a tensor says.

Operands are `[member, matrix, rows, columns]`. Each member has its own number of rows, so that its
rounding does not depend on its neighbours.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]


def sum_over_first_rows(left: Tensor, right: Tensor, out: Tensor, size: int) -> Call:
    """`left[:size].mT @ right[:size]`."""
    return functools.partial(torch.bmm, left[:, :size].mT, right[:, :size], out=out)


def multiply_first_rows(left: Tensor, right: Tensor, out: Tensor, size: int) -> Call:
    """`left[:size] @ right`. The results lie end to end, as BLAS batches no others."""
    rows = out[: len(left) * size].view(len(left), size, -1)
    return functools.partial(torch.bmm, left[:, :size], right, out=rows)


PRODUCTS = {each.__name__: each for each in (sum_over_first_rows, multiply_first_rows)}


def bind(name: str, sizes: Tensor, *tensors: Tensor) -> Call:
    """A call that may be repeated on new values. Slicing is slow, so it keeps its slices."""

    @functools.cache
    def sliced(member: int, size: int) -> Call:
        left, right, out = (tensor[member] for tensor in tensors)
        return PRODUCTS[name](left, right, out, size)

    return lambda: [sliced(member, size)() for member, size in enumerate(sizes.tolist())]


def as_operator(name: str) -> Any:
    """For a traced graph. It takes the sizes, then left, right and out."""

    def run(*tensors: Tensor) -> None:
        bind(name, *tensors)()

    schema = "(Tensor sizes, Tensor left, Tensor right, Tensor(a!) out) -> ()"
    torch.library.define(f"purerl::{name}", schema)
    torch.library.impl(f"purerl::{name}", "cpu", run)
    return getattr(torch.ops.purerl, name)
