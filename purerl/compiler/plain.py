"""Running a kernel with torch's public names alone: as it is, or through `torch.compile`."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purerl.compiler.cache import require_cpp_compiler
from purerl.compiler.lowering import Kernel
from purerl.compiler.matmuls import fastest, onednn_is_faster
from purerl.core.errors import quietly

Call = Callable[[], Any]
WARM_UP_CALLS = 2


class Calls(NamedTuple):
    """A kernel that is ready to run, or several in turn."""

    steps: list[Call]
    mode: Callable[[], Any] = contextlib.nullcontext

    def run(self, times: int | Tensor = 1) -> None:
        steps, mode = self
        with mode():
            for _ in range(int(times)):
                for step in steps:
                    step()


def as_function(kernel: Kernel) -> Callable[..., tuple[()]]:
    return _defined(kernel, [*kernel.setup, *kernel.lines, "return ()"])


def replayed(kernel: Kernel, tensors: list[Tensor]) -> Calls:
    """The operations, without the cost of `grad`, `vmap`, modules and pytrees."""
    lines = kernel.lines
    if onednn_is_faster():
        lines = [re.sub(r"(ops\.aten\.(b|add)?mm\.default)\(", r"matmul(\1, ", x) for x in lines]
    body = [*kernel.setup, "def run():", *(f"    {line}" for line in lines), "return run"]
    return Calls([_defined(kernel, body)(*tensors)], torch.inference_mode)


def _defined(kernel: Kernel, body: list[str]) -> Callable[..., Any]:
    names: dict[str, Any] = {"__name__": __name__, "torch": torch, "ops": torch.ops}
    names["matmul"] = lambda op, *args, **kwargs: fastest(op, *args[-2:])(*args, **kwargs)
    parameters = ", ".join(f"b{index}" for index in range(len(kernel.tensors)))
    exec("\n    ".join([f"def kernel({parameters}):", *body]), names)
    return names["kernel"]  # type: ignore[no-any-return]


def compile_kernels(
    jobs: Sequence[tuple[Kernel, list[Tensor]]], threads: int, on_miss: Call
) -> list[Calls]:
    """On a GPU, each is then replayed as one CUDA graph."""
    if any(tensors[0].is_cpu for _, tensors in jobs):
        require_cpp_compiler()
    on_miss()
    with quietly():
        return [Calls([_compiled(kernel, tensors)]) for kernel, tensors in jobs]


def _compiled(kernel: Kernel, tensors: list[Tensor]) -> Call:
    function = torch.compile(as_function(kernel), fullgraph=True, dynamic=False)
    call = torch.no_grad()(functools.partial(function, *tensors))
    before = {index: tensors[index].to("cpu", copy=True) for index in kernel.written}

    def warm_up() -> None:
        """Compiling and tuning happen here, in steps that are no part of the run."""
        try:
            call()
        finally:
            for index, value in before.items():
                tensors[index].copy_(value)

    if tensors[0].is_cpu:
        warm_up()
        return call
    return capture(call, warm_up, tensors[0].device)


def capture(call: Call, warm_up: Call, device: torch.device) -> Call:
    """Capturing fails if the call waits for the host, so a replay is sure not to."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_CALLS):
                warm_up()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            call()
    # A graph holds only addresses, so the call must live on with its constants.
    return functools.partial(lambda _: graph.replay(), call)
