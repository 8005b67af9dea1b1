"""An LSTM that clears at episode starts, skips holes, and works under `vmap` and the compiler.

Autograd would put every step in the graph, and compiling would take minutes. So the gradient is
written out, and each direction is a `scan`. Only a gradient of that gradient takes a plain loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from purerl.compiler.loops import TAPE, scan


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


def _forwards(
    drive: Tensor, weight: Tensor, first: Tensor, keep: Tensor, advance: Tensor
) -> Tensor:
    def one(memory: Tensor, now: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        drive, kept, moves = now
        memory = torch.lerp(memory, step(drive, weight, memory * kept), moves)
        return memory, memory

    steps = tuple(x.movedim(-3, 0) for x in (drive, keep, advance))
    return scan(one, first, steps)[1].movedim(0, -3).contiguous()  # type: ignore[no-any-return]


def _backwards(
    incoming: Tensor, weight: Tensor, slopes: Tensor, keep: Tensor, advance: Tensor
) -> tuple[Tensor, Tensor]:
    width, transposed = weight.shape[-2], weight.mT.contiguous()

    def one(carried: Tensor, now: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        arriving, gate_slopes, cell_slope, forget, kept, moves = now
        total = arriving + carried
        hidden, cell = (total * moves).chunk(2, -1)
        cell = torch.addcmul(cell, hidden, cell_slope)
        of_drive = torch.cat([cell, cell, hidden, cell], -1) * gate_slopes
        carried = torch.cat([of_drive @ transposed, cell * forget], -1) * kept
        return torch.lerp(total, carried, moves), of_drive

    columns = incoming, *slopes.split([4 * width, width, width], -1), keep, advance
    steps = tuple(x.movedim(-3, 0) for x in columns)
    of_first, of_drive = scan(one, torch.zeros_like(steps[0][0]), steps, reverse=True)
    return of_drive.movedim(0, -3).contiguous(), of_first


def _operator(loop: Callable[..., Any], returns: str, shapes: Callable[..., Any]) -> Any:
    """Register a loop, which accepts any leading axes, as an operator that only `jit` looks into.

    `torch.compile` would unroll it, and `vmap` would slow each of its steps.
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
    return lambda *x: (loop if not torch.compiler.is_compiling() and TAPE.get() else operator)(*x)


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
