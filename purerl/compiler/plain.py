"""Running a kernel with torch's public names alone: as it is, or through `torch.compile`."""

import functools
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purerl.compiler.cache import CannotCompileError, require_cpp_compiler
from purerl.compiler.lowering import Kernel
from purerl.core.errors import quietly

Call = Callable[[], Any]


def repeated(calls: Sequence[Call], times: int | Tensor = 1) -> Call:
    def run() -> None:
        for _ in range(int(times)):
            for call in calls:
                call()

    return run


def as_function(kernel: Kernel) -> Callable[..., tuple[()]]:
    return _defined(kernel, [*kernel.setup, *kernel.lines, "return ()"])


def replayed(kernel: Kernel, tensors: list[Tensor]) -> Call:
    """The operations, without the cost of `grad`, `vmap`, modules and pytrees."""
    lines = (f"        {line}" for line in kernel.lines)
    body = [*kernel.setup, "def run():", "    with torch.inference_mode():", *lines, "return run"]
    return _defined(kernel, body)(*tensors)  # type: ignore[no-any-return]


def _defined(kernel: Kernel, body: list[str]) -> Callable[..., Any]:
    names: dict[str, Any] = {"__name__": __name__, "torch": torch, "ops": torch.ops}
    parameters = ", ".join(f"b{index}" for index in range(len(kernel.tensors)))
    exec("\n    ".join([f"def kernel({parameters}):", *body]), names)
    return names["kernel"]  # type: ignore[no-any-return]


def compile_kernels(jobs: Sequence[tuple[Kernel, list[Tensor]]], on_miss: Call) -> list[Call]:
    if all(x.is_cpu for _, tensors in jobs for x in tensors):
        require_cpp_compiler()
        if not Path(sysconfig.get_path("include"), "Python.h").is_file():
            raise CannotCompileError("Python's headers are missing (on Debian: python3-dev)")
    on_miss()
    with quietly():
        return [_compiled(kernel, tensors) for kernel, tensors in jobs]


def _compiled(kernel: Kernel, tensors: list[Tensor]) -> Call:
    # It would take a float64 scalar for a Python number, and lose each write to it.
    scalars = [k for k, x in enumerate(tensors) if not x.dim() and x.dtype == torch.float64]
    kernel = kernel._replace(setup=[*(f"b{k} = b{k}[0]" for k in scalars), *kernel.setup])
    given = [x[None] if k in scalars else x for k, x in enumerate(tensors)]
    function = torch.compile(as_function(kernel), fullgraph=True, dynamic=False)
    call = torch.no_grad()(functools.partial(function, *given))
    before = {index: tensors[index].to("cpu", copy=True) for index in kernel.written}
    try:
        call()  # Compiling and tuning happen here, in a step that is no part of the run.
    finally:
        for index, value in before.items():
            tensors[index].copy_(value)
    return call
