"""Batched products that take only the first rows of their operands, as many as a tensor says.

Operands are `[member, matrix, rows, columns]`. Each member has its own number of rows, so that its
rounding does not depend on its neighbours.
"""

import torch
from torch import Tensor


def sum_over_first_rows(sizes: Tensor, left: Tensor, right: Tensor, out: Tensor) -> None:
    """`left[:size].mT @ right[:size]`."""
    for member, size in enumerate(sizes.tolist()):
        torch.bmm(left[member, :, :size].mT, right[member, :, :size], out=out[member])


def multiply_first_rows(sizes: Tensor, left: Tensor, right: Tensor, out: Tensor) -> None:
    """`left[:size] @ right`. A member's results lie end to end, as BLAS batches no others."""
    matrices = left.shape[1]
    for member, size in enumerate(sizes.tolist()):
        rows = out[member, : matrices * size].view(matrices, size, -1)
        torch.bmm(left[member, :, :size], right[member], out=rows)


FUNCTIONS = {each.__name__: each for each in (sum_over_first_rows, multiply_first_rows)}
for _name, _function in FUNCTIONS.items():
    _schema = "(Tensor sizes, Tensor left, Tensor right, Tensor(a!) out) -> ()"
    torch.library.define(f"purerl::{_name}", _schema)
    torch.library.impl(f"purerl::{_name}", "cpu", _function)
