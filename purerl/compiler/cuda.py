"""Running kernels on a GPU: through `torch.compile`, and many of them as one CUDA graph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from purerl.compiler import plain
from purerl.compiler.lowering import Kernel
from purerl.compiler.plain import Call

MOST_CALLS = 2_048
"""Of kernels, in one graph. A longer loop replays its body's graph."""


@dataclass
class Launches:
    """Calls that never wait for the host, and that are yet to be captured."""

    launch: Call
    calls: int
    stream: torch.cuda.Stream

    def __call__(self) -> None:
        self.launch()

    def captured(self) -> Call:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.stream.device), torch.cuda.graph(graph, stream=self.stream):
            self.launch()
        # A graph holds only addresses, so the calls must live on with their constants.
        return functools.partial(lambda _: graph.replay(), self)


def compile_kernels(jobs: Sequence[tuple[Kernel, list[Tensor]]], on_miss: Call) -> list[Call]:
    """On the stream that captures them, as libraries set each stream up at its first call."""
    device = next(x.device for _, tensors in jobs for x in tensors if x.is_cuda)
    stream = torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        calls = plain.compile_kernels(jobs, on_miss)
    torch.cuda.synchronize(device)
    return [Launches(call, 1, stream) for call in calls]


def repeated(calls: Sequence[Call], times: int | Tensor | None = None) -> Call:
    """A loop joins the graph around it, unless the host must count it. No `times` is a program."""
    merged: list[Call] = []
    for call in calls:
        if merged and isinstance(last := merged[-1], Launches) and isinstance(call, Launches):
            both = plain.repeated([last, call])
            merged[-1] = Launches(both, last.calls + call.calls, last.stream)
        else:
            merged.append(call)
    match merged:
        case [Launches(_, count, stream)] if isinstance(times, int) and times * count <= MOST_CALLS:
            return Launches(plain.repeated(merged, times), times * count, stream)
    graphs = [each.captured() if isinstance(each, Launches) else each for each in merged]
    return plain.repeated(graphs, 1 if times is None else times)
