"""On a GPU, each kernel is compiled in this process and replayed as one CUDA graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from purerl.compiler.kernel import Kernel
from purerl.core.errors import first_line

WARM_UP_CALLS = 2


def compile_and_capture(kernels: Sequence[Kernel], graphs: Sequence[GraphModule]) -> str | None:
    try:
        calls = [_prepared(*pair) for pair in zip(kernels, graphs, strict=True)]
    except Exception as error:
        return f"compiling failed ({first_line(error)})"
    for kernel, call in zip(kernels, calls, strict=True):
        kernel.run = call
    return None


def _prepared(kernel: Kernel, graph: GraphModule) -> Callable[[], Any]:
    call = functools.partial(torch.compile(graph, fullgraph=True, dynamic=False), *kernel.tensors)
    before = [tensor.clone() for tensor in kernel.tensors]
    try:
        return capture(call, kernel.tensors[0].device)
    finally:  # The warm-up's steps are not part of the run.
        for tensor, value in zip(kernel.tensors, before, strict=True):
            tensor.copy_(value)


def capture(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Capturing fails if the call waits for the host, so a replay is sure not to."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_CALLS):  # Compiling and tuning happen here.
                call()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            call()
    # A graph holds only addresses, so the call must live on with its constants.
    return functools.partial(lambda _: graph.replay(), call)
