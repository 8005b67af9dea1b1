"""From a procedure over fixed tensors to one native call.

A procedure is traced to a flat graph, which Inductor compiles ahead of time to a shared library.
Calling that costs microseconds, and a later process loads it without tracing or importing the
compiler.
"""

import functools
import importlib
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from purerl.core.errors import first_line
from purerl.training.compiler.cache import Entry, digest, machine, source_digest
from purerl.training.processes import fork, stop


class Kernel:
    """`run()` calls `procedure(*tensors)`, which reads those tensors and overwrites some of them.

    The procedure may return a dict of plain data that is the same on every call. It becomes
    `notes`.
    """

    def __init__(
        self, name: str, procedure: Callable[..., dict[str, Any] | None], tensors: list[Tensor]
    ) -> None:
        self.name, self.procedure, self.tensors = name, procedure, tensors
        self.notes: dict[str, Any] = {}
        self.run: Callable[[], Any] = self._run_eagerly

    def _run_eagerly(self) -> None:
        self.notes = self.procedure(*self.tensors) or {}


def compile_kernels(
    kernels: Sequence[Kernel], description: Any | None, threads: int, on_miss: Callable[[], None]
) -> str | None:
    """Make all the kernels fast, or leave all eager and return the reason.

    `description` is plain data that, with the package's source, determines the procedures. Give
    `None` where a user's code is involved: the traced graph and its constants are then the key.
    """
    device = kernels[0].tensors[0].device
    graphs: list[Any] = [None] * len(kernels)
    if description is None:
        on_miss()
        try:
            graphs = [_inductor().trace(kernel) for kernel in kernels]
        except Exception as error:
            return f"the code cannot be traced ({first_line(error)})"
    entries = []
    for kernel, graph in zip(kernels, graphs, strict=True):
        program = description if graph is None else [_inductor().fingerprint(graph), kernel.notes]
        layout = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in kernel.tensors]
        entries.append(
            Entry(digest(source_digest(), machine(device), threads, kernel.name, program, layout))
        )

    jobs = {
        e.folder: (k, g, e)
        for k, g, e in zip(kernels, graphs, entries, strict=True)
        if e.notes() is None
    }
    if jobs:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if not shutil.which(compiler):
            return f"there is no C++ compiler ({compiler})"
        on_miss()
        _inductor()
        builds = [functools.partial(_build, *job, threads) for job in jobs.values()]
        # CUDA does not survive a fork.
        reasons = _in_parallel(builds) if device.type == "cpu" else [build() for build in builds]
        if reason := next(filter(None, reasons), None):
            return reason
    try:
        calls = [
            _load(entry, kernel.tensors) for kernel, entry in zip(kernels, entries, strict=True)
        ]
    except RuntimeError as error:
        return f"the compiled code cannot be loaded ({first_line(error)})"
    for kernel, entry, call in zip(kernels, entries, calls, strict=True):
        kernel.run, kernel.notes = call, entry.notes() or {}
    return None


def _inductor() -> ModuleType:
    """Importing the compiler takes seconds, which a warm start does without."""
    return importlib.import_module("purerl.training.compiler.inductor")


def _build(kernel: Kernel, graph: Any, entry: Entry, threads: int) -> str | None:
    try:
        with entry.lock():
            if entry.notes() is None:  # Another process may have built it while this one waited.
                with _inductor().build(
                    graph or _inductor().trace(kernel), kernel.tensors, threads
                ) as files:
                    entry.store(files, kernel.notes)
    except Exception as error:
        return f"compiling failed ({first_line(error)})"
    return None


def _in_parallel(builds: Sequence[Callable[[], str | None]]) -> list[str | None]:
    """Each build gets a process, which also keeps the compiler's state out of this one."""

    def child(build: Callable[[], str | None], pipe: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        torch.set_num_threads(1)
        pipe.send(build())

    started = []
    try:
        for build in builds:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            started.append((ours, fork(functools.partial(child, build, theirs))))
            theirs.close()
        return [pipe.recv() for pipe, _ in started]
    except EOFError:
        return ["the compiler's process died"]
    finally:
        for _, process in started:
            stop(process)


def _load(entry: Entry, tensors: list[Tensor]) -> Callable[[], Any]:
    runners, device = torch._C._aoti, tensors[0].device
    if device.type == "cpu":
        return functools.partial(
            runners.AOTIModelContainerRunnerCpu(str(entry.library), 1).run, tensors
        )
    return functools.partial(
        runners.AOTIModelContainerRunnerCuda(str(entry.library), 1, str(device)).run, tensors
    )
