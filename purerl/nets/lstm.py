"""An LSTM that clears at episode starts, skips holes, and works under `vmap` and the compiler.

Tracing a loop over time would put every step in the graph, and compiling would take minutes. So
the two loops, forwards and backwards, are operators of their own, and the gradient is written out.
Only a gradient of that gradient goes through a plain loop.
"""

from collections.abc import Callable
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
        keep, advance = (x[..., None].to(drive.dtype) for x in (~history.start, history.advance))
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


def _operator(loop: Callable[..., Any], returns: str, shapes: Callable[..., Any]) -> Any:
    """Register a loop, which accepts any leading axes, as one opaque operator.

    `torch.library.custom_op` would import Dynamo, which costs a run most of a second.
    """
    name = f"lstm{loop.__name__}"
    _LIBRARY.define(f"{name}(Tensor a, Tensor b, Tensor c, Tensor d, Tensor e) -> {returns}")
    _LIBRARY.impl(name, loop, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, shapes, "Meta")
    operator = getattr(torch.ops.purerl, name).default

    def batched(info: Any, axes: tuple[int | None, ...], *tensors: Tensor) -> tuple[Any, int]:
        size, pairs = info.batch_size, zip(tensors, axes, strict=True)
        leading = (x.expand(size, *x.shape) if k is None else x.movedim(k, 0) for x, k in pairs)
        return operator(*leading), 0

    torch.library.register_vmap(operator, batched)
    return operator


def _like(steps: Tensor, width: int) -> Tensor:
    return steps.new_empty(*steps.shape[:-1], width)


_LIBRARY = torch.library.Library("purerl", "FRAGMENT")
_run_forwards = _operator(_forwards, "Tensor", lambda drive, _, m, *__: _like(drive, m.shape[-1]))
_run_backwards = _operator(
    _backwards,
    "(Tensor, Tensor)",
    lambda x, weight, *_: (_like(x, weight.shape[-1]), _like(x.select(-3, 0), x.shape[-1])),
)


class Unroll(torch.autograd.Function):
    """`step` along axis 0. drive: `[T, B, 4H]`; memory: `[B, 2H]`; keep, advance: `[T, B, 1]`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        drive: Tensor, weight: Tensor, memory: Tensor, keep: Tensor, advance: Tensor
    ) -> Any:
        return _run_forwards(drive, weight, memory, keep, advance)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs, output)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, memories = context.saved_tensors
        return *_UnrollGradient.apply(incoming, *inputs, memories.detach()), None, None  # type: ignore[no-untyped-call]


class _UnrollGradient(torch.autograd.Function):
    """`Unroll`'s backward pass, as a function that has a gradient of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        incoming: Tensor,
        drive: Tensor,
        weight: Tensor,
        first: Tensor,
        keep: Tensor,
        advance: Tensor,
        memories: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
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
        of_drive, of_first = _run_backwards(incoming, weight, torch.cat(slopes, -1), keep, advance)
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
