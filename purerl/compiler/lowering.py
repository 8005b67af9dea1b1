"""From a traced graph to a schedule: straight-line kernels on fixed buffers, and their loops."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purerl.compiler.graph import Block, Graph, Operation, Value

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Kernel(NamedTuple):
    """Python that reads and overwrites the tensors `b0`, `b1`, ..."""

    setup: list[str]
    """Lines whose results are the same on every call."""
    lines: list[str]
    tensors: list[int]
    written: list[int]
    calls: int
    """In one run of the schedule, with each loop that can stop early counted once."""
    multiplications: int
    threads: int


class Schedule(NamedTuple):
    """Tensors are numbered through the inputs, then the constants, then the buffers."""

    constants: list[Tensor]
    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, str]]
    kernels: list[Kernel]
    steps: list[Any]
    """Each is a kernel's number or a block: its length, the tensor that counts it, whether it is
    concurrent, and its steps."""
    results: list[int]


def lower(graph: Graph, threads: int) -> Schedule:
    _reuse_memory(graph)
    _drop_unused(graph)
    return _Lowering(graph).schedule(threads)


def _operations(graph: Graph) -> list[Operation]:
    return [
        step for step in graph.body.walk() if isinstance(step, Operation) and not _is_view(step)
    ]


def _is_view(operation: Operation) -> bool:
    return not operation.writes and all(v is None or v.base for v in operation.results)


def _counts(graph: Graph) -> list[Value]:
    return [step.count for step in graph.body.walk() if isinstance(step, Block) and step.count]


def _reuse_memory(graph: Graph) -> None:
    """A loop carries a copy of its state, and the result is copied back. Where nothing else needs
    the original, the loop works on that instead, and both copies go.
    """
    operations = _operations(graph)
    position = {operation: index for index, operation in enumerate(operations)}
    uses: dict[Value, list[Operation]] = defaultdict(list)
    for operation in operations:
        for root in {value.root() for value in operation.reads}:
            uses[root].append(operation)
    kept = {value.root() for value in (*graph.results, *_counts(graph))}

    def merge(value: Value, into: Value) -> None:
        if (value.shape, value.strides, value.dtype) == (into.shape, into.strides, into.dtype):
            value.merged_into = into
            uses[into] = sorted({*uses[into], *uses.pop(value, ())}, key=position.__getitem__)

    for operation in operations:
        if operation.target not in (aten.clone.default, aten.copy_.default):
            continue
        first, *rest = [value.resolved() for value in operation.reads]
        if first.base or first in kept:
            continue
        if operation.target is aten.clone.default and (copy := operation.results[0]):
            later = [use for use in uses[first] if position[use] > position[operation]]
            if copy not in kept and _is_dead(first, operation, later, uses[copy], position):
                merge(copy, first)
        elif operation.target is aten.copy_.default and uses[first] == [operation]:
            source = rest[0]  # A loop can stack its outputs straight into their destination.
            is_buffer = not (source.maker or source in graph.constants or source in graph.inputs)
            if is_buffer and source not in kept and uses[source][-1] is operation:
                merge(source, first)


def _is_dead(
    original: Value,
    clone: Operation,
    later: list[Operation],
    copy_uses: list[Operation],
    position: dict[Operation, int],
) -> bool:
    if not later:
        return original.maker is not None and original.maker.block is clone.block
    write = later[0]
    if write.target is not aten.copy_.default or write.block is not clone.block:
        return False
    target, source = write.reads[0].resolved(), write.reads[1].resolved()
    overlaps = source is not clone.results[0] and source.root() in (original, clone.results[0])
    after = [use for use in copy_uses if position[use] > position[write]]
    # Once it is copied back the two are equal, and either serves until one is written.
    equal = source is clone.results[0] and not any(
        value.root() in (original, source) for use in (*later[1:], *after) for value in use.writes
    )
    return target is original and not overlaps and (equal or not after)


def _drop_unused(graph: Graph) -> None:
    """Also views, which each kernel makes again from the tensors that it is given."""
    operations = [each for each in _operations(graph) if not _does_nothing(each)]
    live = {value.root() for value in (*graph.inputs, *graph.constants, *graph.results)}
    live |= {value.root() for value in _counts(graph)}
    needed: set[Operation] = set()
    while True:  # A loop's write can serve a read above it.
        before = len(needed)
        for operation in reversed(operations):
            if any(v and v.root() in live for v in (*operation.results, *operation.writes)):
                needed.add(operation)
                live.update(value.root() for value in operation.reads)
        if len(needed) == before:
            break
    for block in [graph.body, *(step for step in graph.body.walk() if isinstance(step, Block))]:
        block.steps = [step for step in block.steps if isinstance(step, Block) or step in needed]


def _does_nothing(operation: Operation) -> bool:
    values = [v.resolved() for v in (*operation.reads, *operation.results) if v]
    return operation.target in (aten.clone.default, aten.copy_.default) and len(set(values)) == 1


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.runs = graph, list[tuple[list[Operation], int, int]]()
        self.outside = [*graph.inputs, *graph.constants]
        self.numbers = {value: n for n, value in reversed(list(enumerate(self.outside)))}
        self.buffers: list[Value] = []
        self.mutated = {v.root() for each in _operations(graph) for v in each.writes}

    def schedule(self, threads: int) -> Schedule:
        steps = self._steps(self.graph.body, 1, threads)
        results = [self._number(value) for value in self.graph.results]
        for run, *_ in self.runs:  # Whatever passes from one kernel to another gets a buffer.
            made = {value for operation in run for value in operation.results}
            for root in (value.root() for operation in run for value in operation.reads):
                if root not in made:
                    self._number(root)
        return Schedule(
            [tensor.detach() for tensor in self.graph.constants.values()],
            [(v.shape, v.strides, v.dtype, v.device) for v in self.buffers],
            [_Writer(self, run).kernel(*rest) for run, *rest in self.runs],
            steps,
            results,
        )

    def _steps(self, block: Block, calls: int, threads: int) -> list[Any]:
        steps: list[Any] = []
        for step in block.steps:
            if isinstance(step, Block):
                count = None if step.count is None else self._number(step.count)
                each = calls if step.count else calls * step.length
                inner = self._steps(step, each, 1 if step.concurrent else threads)
                steps.append((step.length, count, step.concurrent, inner))
                continue
            if not steps or not isinstance(steps[-1], int):
                steps.append(len(self.runs))
                self.runs.append(([], calls, threads))
            self.runs[-1][0].append(step)
        return steps

    def _number(self, value: Value) -> int:
        if (value := value.resolved()) not in self.numbers:
            self.numbers[value] = len(self.outside) + len(self.buffers)
            self.buffers.append(value)
        return self.numbers[value]


class _Writer:
    def __init__(self, lowering: _Lowering, run: list[Operation]) -> None:
        self.lowering, self.run = lowering, run
        self.names: dict[Value, str] = {}
        self.tensors: list[Value] = []
        self.fixed: set[Value] = set()
        self.setup: list[str] = []
        self.lines: list[str] = []
        self.last_lines: dict[str, int] = {}

    def kernel(self, calls: int, threads: int) -> Kernel:
        numbers = self.lowering.numbers
        for operation in self.run:
            self._emit(operation)
        passed_on = [v for each in self.run for v in each.results if v in numbers and v]
        for value in passed_on:
            self.lines.append(f"b{len(self.tensors)}.copy_({self._name(value)})")
            self.tensors.append(value)
        for name, line in self.last_lines.items():
            self.lines[line] += f"; del {name}"
        written = {*passed_on, *(v.root() for each in self.run for v in each.writes)}
        return Kernel(
            self.setup,
            self.lines,
            [numbers[value] for value in self.tensors],
            [index for index, value in enumerate(self.tensors) if value in written],
            calls,
            sum(map(_multiplications, self.run)),
            threads,
        )

    def _emit(self, operation: Operation) -> None:
        for value in operation.reads:
            self._define(value.resolved())
        target, results = operation.target, [v for v in operation.results if v]
        if target in RESHAPES and operation.reads[0].root() not in self.lowering.mutated:
            target = aten.reshape.default  # A compiler may lay its input out another way.
        is_fixed = (_is_view(operation) and operation.reads[0].resolved() in self.fixed) or (
            target is aten.scalar_tensor.default and results[0] not in self.lowering.mutated
        )
        arguments = [*map(self._text, operation.args)]
        arguments += [f"{key}={self._text(value)}" for key, value in operation.kwargs.items()]
        for value in results:
            self.names[value] = f"v{len(self.names)}"
        names = [self.names[value] if value else "_" for value in operation.results]
        left = (
            f"[{', '.join(names)}] = "
            if operation.returns_many
            else f"{names[0]} = "
            if results
            else ""
        )
        if is_fixed:
            self.fixed.update(results)
        (self.setup if is_fixed else self.lines).append(
            f"{left}ops.{target}({', '.join(arguments)})"
        )

    def _define(self, value: Value) -> None:
        if value in self.names:
            return None
        if value.base and value.maker:
            return self._emit(value.maker)
        self.names[value] = f"b{len(self.tensors)}"
        self.tensors.append(value)
        self.fixed.add(value)
        return None

    def _name(self, value: Value) -> str:
        if (value := value.resolved()) not in self.fixed:
            self.last_lines[self.names[value]] = len(self.lines)
        return self.names[value]

    def _text(self, argument: Any) -> str:
        match argument:
            case Value():
                return self._name(argument)
            case list() | tuple():
                return f"[{', '.join(map(self._text, argument))}]"
            case torch.device():
                return f"torch.{argument!r}"
            case float() if not math.isfinite(argument):
                return f"float('{argument}')"
        return repr(argument)


def _multiplications(operation: Operation) -> int:
    """In matmuls and convolutions."""
    target, args, result = operation.target, operation.args, (operation.results or [None])[0]
    if target in MATMULS and result:
        return math.prod(result.shape) * int(args[-2].shape[-1])
    if target is aten.convolution.default and result:
        return math.prod(result.shape) * math.prod(args[1].shape[1:])
    if target is aten.convolution_backward.default:
        return math.prod(args[0].shape) * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
    return 0
