"""An LSTM that clears at episode starts, skips holes, and works under `vmap` and the compiler.

Tracing a loop over time would put every step in the graph, and compiling would take minutes. So
the two loops, forwards and backwards, are operators of their own, and the gradient is written out.
Only a gradient of that gradient goes through a plain loop.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class History(NamedTuple):
    """How the steps of a `[time, sequence]` batch follow one another."""

    start: Tensor
    advance: Tensor


class LSTM(nn.Module):
    """Its memory is the hidden and the cell state, side by side: `[..., 2 * width]`."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        # The gates in order: input, forget, output, candidate.
        self.from_input = nn.Linear(inputs, 4 * width)
        self.from_hidden = nn.Parameter(nn.init.orthogonal_(torch.empty(width, 4 * width)))
        nn.init.xavier_uniform_(self.from_input.weight)
        nn.init.zeros_(self.from_input.bias)
        nn.init.ones_(self.from_input.bias[width : 2 * width])

    def forward(self, inputs: Tensor, memory: Tensor | None, history: History | None) -> Tensor:
        """The memory after each step. With no history, each entry takes one step of its own."""
        drive = self.from_input(inputs)
        if memory is None:
            leading = drive.shape[:-1] if history is None else drive.shape[1:-1]
            memory = drive.new_zeros((*leading, 2 * self.width))
        if history is None:
            return step(drive, self.from_hidden, memory)
        keep, advance = (
            (flag[..., None]).to(drive.dtype) for flag in (~history.start, history.advance)
        )
        return Unroll.apply(drive, self.from_hidden, memory, keep, advance)  # type: ignore[no-any-return, no-untyped-call]


def _gates(total: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    width = total.shape[-1] // 4
    gates, candidate = total.split_with_sizes((3 * width, width), -1)
    write, forget, read = gates.sigmoid().split_with_sizes((width,) * 3, -1)
    return write, forget, read, candidate.tanh()


def step(drive: Tensor, weight: Tensor, memory: Tensor) -> Tensor:
    """drive, the input's share of the gates: `[..., 4H]`; weight: `[H, 4H]`."""
    hidden, cell = memory.split_with_sizes((weight.shape[-2],) * 2, -1)
    write, forget, read, candidate = _gates(drive + hidden @ weight)
    cell = torch.addcmul(forget * cell, write, candidate)
    return torch.cat([read * cell.tanh(), cell], -1)


def _steps(flag: Tensor) -> list[Tensor | None]:
    """Each step's `[..., B, 1]` flags, or `None` where all are 1 and so change nothing."""
    if not flag.is_cpu:  # Looking would make the host wait for the device.
        return list(flag.unbind(-3))
    usual = flag.movedim(-3, 0).flatten(1).all(1).tolist()
    return [None if same else now for same, now in zip(usual, flag.unbind(-3), strict=True)]


@torch.library.custom_op("purerl::lstm_forwards", mutates_args=())
def _forwards(
    drive: Tensor, weight: Tensor, memory: Tensor, keep: Tensor, advance: Tensor
) -> Tensor:
    memories = []
    with torch.inference_mode():
        for now, kept, moves in zip(drive.unbind(-3), _steps(keep), _steps(advance), strict=True):
            after = step(now, weight, memory if kept is None else memory * kept)
            memory = after if moves is None else torch.lerp(memory, after, moves)
            memories.append(memory)
    return torch.stack(memories, -3)


@torch.library.custom_op("purerl::lstm_backwards", mutates_args=())
def _backwards(
    incoming: Tensor, weight: Tensor, slopes: Tensor, keep: Tensor, advance: Tensor
) -> tuple[Tensor, Tensor]:
    width, transposed = weight.shape[-2], weight.mT.contiguous()
    carried = torch.zeros_like(incoming.select(-3, 0))
    drive_gradients = []
    with torch.inference_mode():
        columns = (x.unbind(-3) for x in (incoming, *slopes.split([4 * width, width, width], -1)))
        steps = list(zip(*columns, _steps(keep), _steps(advance), strict=True))
        for arriving, gate_slopes, cell_slope, forget, kept, moves in reversed(steps):
            total = arriving + carried
            hidden, cell = (total if moves is None else total * moves).chunk(2, -1)
            cell = torch.addcmul(cell, hidden, cell_slope)
            drive_gradients.append(torch.cat([cell, cell, hidden, cell], -1) * gate_slopes)
            carried = torch.cat([drive_gradients[-1] @ transposed, cell * forget], -1)
            carried = carried if kept is None else carried * kept
            carried = carried if moves is None else torch.lerp(total, carried, moves)
    return torch.stack(drive_gradients[::-1], -3), carried.clone()


@_forwards.register_fake
def _(drive: Tensor, weight: Tensor, memory: Tensor, *_: Tensor) -> Tensor:
    return drive.new_empty(*drive.shape[:-1], memory.shape[-1])


@_backwards.register_fake
def _(incoming: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    first = incoming.new_empty(incoming.select(-3, 0).shape)
    return incoming.new_empty(*incoming.shape[:-1], weight.shape[-1]), first


def _batched(loop: Any, info: Any, axes: Any, *tensors: Tensor) -> tuple[Any, int]:
    """Both loops accept any leading axes."""
    pairs, size = zip(tensors, axes, strict=True), info.batch_size
    return loop(*(x.expand(size, *x.shape) if k is None else x.movedim(k, 0) for x, k in pairs)), 0


_forwards.register_vmap(functools.partial(_batched, _forwards))
_backwards.register_vmap(functools.partial(_batched, _backwards))


class Unroll(torch.autograd.Function):
    """`step` along axis 0. drive: `[T, B, 4H]`; memory: `[B, 2H]`; keep, advance: `[T, B, 1]`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        drive: Tensor, weight: Tensor, memory: Tensor, keep: Tensor, advance: Tensor
    ) -> Tensor:
        return _forwards(drive, weight, memory, keep, advance)  # type: ignore[no-any-return]

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs, output)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, memories = context.saved_tensors
        return *_UnrollGradient.apply(incoming, *inputs, memories.detach()), None, None  # type: ignore[no-untyped-call]


class _UnrollGradient(torch.autograd.Function):
    """From the incoming gradient and `Unroll`'s inputs and output, its first three gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        incoming, drive, weight, first, keep, advance, memories = given
        # Every step's local derivatives at once, which leaves the loop only the chain rule.
        hidden, cell = (torch.cat([first[None], memories[:-1]]) * keep).chunk(2, -1)
        write, forget, read, candidate = _gates(drive + hidden @ weight)
        output = (forget * cell + write * candidate).tanh()
        slopes = [
            candidate * write * (1 - write),
            cell * forget * (1 - forget),
            output * read * (1 - read),
            write * (1 - candidate.square()),
            read * (1 - output.square()),
            forget,
        ]
        of_drive, of_first = _backwards(incoming, weight, torch.cat(slopes, -1), keep, advance)
        return of_drive, hidden.flatten(0, 1).mT @ of_drive.flatten(0, 1), of_first

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        context.save_for_backward(*inputs[:-1])

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, keep, advance = context.saved_tensors

        def unroll(drive: Tensor, weight: Tensor, memory: Tensor) -> Tensor:
            memories = []
            for now, kept, moves in zip(drive, keep, advance, strict=True):
                memory = torch.lerp(memory, step(now, weight, memory * kept), moves)
                memories.append(memory)
            return torch.stack(memories)

        def gradients(incoming: Tensor, *primals: Tensor) -> Any:
            return torch.func.vjp(unroll, *primals)[1](incoming)

        return *torch.func.vjp(gradients, *inputs)[1](outer), None, None, None
