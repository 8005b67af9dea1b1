"""A critic's gradient through its last hidden layer, from only the units that switch.

Under a head with one output, the gradient at a ReLU layer is `slope[sample] * weight[unit]` where
the unit is on, and zero elsewhere. It enters two large products, for the gradients of the layer's
inputs and of its weights. But many of a critic's units are off for a whole batch, and add nothing.
Many are on for a whole batch, and differ only by their weight, so one row can stand for them all.
Only a unit that switches within the batch needs a row of its own. This is exact to rounding.

Shapes stay fixed, with room for every unit, and the products take the rows that are in use.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from purerl.training.compiler import ragged
from purerl.training.compiler.rewrites import stored

aten = torch.ops.aten
sum_over_first_rows = ragged.as_operator("sum_over_first_rows")
multiply_first_rows = ragged.as_operator("multiply_first_rows")
BLOCK = 16


class Gradient(NamedTuple):
    """Each field begins with `[member, critic]`. Row 0 stands for all units that do not switch."""

    slopes: Tensor
    """`[rows, samples]`: the sample's slope where the row's unit is on."""
    weights: Tensor
    """`[units]`: the head's, and zero for a unit that is never on."""
    row_of_unit: Tensor
    unit_of_row: Tensor
    used: Tensor
    """How many rows are in use."""


def compress(slope: Tensor, weights: Tensor, hidden: Tensor, members: int) -> Gradient:
    """slope: `[N, samples, 1]`; weights: `[N, 1, units]`; hidden: the layer's output."""
    hidden = hidden.reshape(len(slope), slope.shape[1], -1)
    slope, weights, hidden = (
        x.unflatten(0, (members, -1)) for x in (stored(slope).mT, weights[:, 0], hidden.mT)
    )
    # A sample with no slope has no say, as when another critic is its minimum.
    on = torch.where(hidden > 0, slope.abs(), 0.0).sum(-1)
    off = torch.where(hidden > 0, 0.0, slope.abs()).sum(-1)
    switches = stored(torch.where(torch.minimum(on, off) > 0, 1.0, 0.0))
    rank = _running_sum(switches)
    row_of_unit, units = (rank * switches).long(), weights.shape[-1]
    unit_of_row = row_of_unit.new_zeros(*weights.shape[:2], units + 1)
    unit_of_row = unit_of_row.scatter(2, row_of_unit, torch.arange(units).expand_as(weights))
    is_on = _pick(hidden, unit_of_row) + _only_first(units + 1) > 0
    return Gradient(
        slopes=torch.where(is_on, slope, 0.0).contiguous(),
        weights=torch.where(on == 0, 0.0, weights),
        row_of_unit=row_of_unit,
        unit_of_row=unit_of_row,
        used=rank[..., -1:].long() + 1,
    )


def times(gradient: Gradient, layer: Tensor) -> Tensor:
    """`gradient @ layer`, for the layer's weights: `[N, units, inputs]`."""
    slopes, weights, row_of_unit, unit_of_row, used = gradient
    layer, row = layer.unflatten(0, slopes.shape[:2]), torch.arange(slopes.shape[2])
    steady = stored(torch.where(row_of_unit == 0, weights, 0.0))
    own = stored(torch.where((row > 0) & (row < used), _pick(weights, unit_of_row), 0.0))
    shared = (steady[..., None] * layer).sum(2, keepdim=True)
    rows = own[..., None] * _pick(layer, unit_of_row) + _only_first(len(row)) * shared
    out = layer.new_empty(*slopes.shape[:2], slopes.shape[3], layer.shape[3])
    sum_over_first_rows(used.amax((1, 2)), slopes, rows.contiguous(), out)
    return out.flatten(0, 1)


def times_from_left(gradient: Gradient, inputs: Tensor) -> Tensor:
    """`inputs @ gradient`, for the layer's inputs: `[N, inputs, samples]`."""
    members, critics, room, _ = gradient.slopes.shape
    inputs, sizes = inputs.mT.unflatten(0, (members, critics)), gradient.used.amax((1, 2))
    out = inputs.new_empty(members, critics * room, inputs.shape[3])
    multiply_first_rows(sizes, gradient.slopes, inputs, out)
    at = stored(gradient.row_of_unit + torch.arange(critics)[:, None] * sizes[:, None, None])
    rows = _pick(out[:, None].expand(-1, critics, -1, -1), at)
    return stored(gradient.weights[..., None] * rows).flatten(0, 1).mT


def _pick(x: Tensor, index: Tensor) -> Tensor:
    """Each critic's own rows. They are in range, and checking would cost as much as reading."""
    member, critic = torch.arange(x.shape[0])[:, None, None], torch.arange(x.shape[1])[:, None]
    return aten._unsafe_index(x, [member, critic, index])  # type: ignore[no-any-return]


def _only_first(rows: int) -> Tensor:
    return stored((torch.arange(rows) == 0).float())[:, None]


def _running_sum(x: Tensor) -> Tensor:
    """`cumsum`, for which the program would leave its loops."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    count = blocks.shape[-2]
    within = (torch.ones(BLOCK, BLOCK).triu() * blocks[..., None]).sum(-2)
    before = (torch.ones(count, count).triu(1) * within[..., -1:]).sum(-2)
    sums: Tensor = within + before[..., None]
    return sums.flatten(-2)[..., : x.shape[-1]]
