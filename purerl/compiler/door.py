"""From a procedure over fixed tensors to native code.

A procedure is traced to a flat graph, from which Inductor writes a program. On a CPU that is built
ahead of time and cached, so a later process loads it without tracing or importing the compiler.
"""

import functools
import gc
import importlib
import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import torch

from purerl.compiler import cuda
from purerl.compiler.cache import Entry, digest, machine, source_digest
from purerl.compiler.kernel import Kernel
from purerl.compiler.native import cpp as native
from purerl.compiler.native import runner as program
from purerl.core.errors import first_line
from purerl.core.importing import without_collecting
from purerl.system import processes


def compile_kernels(
    kernels: Sequence[Kernel], description: Any | None, threads: int, on_miss: Callable[[], None]
) -> str | None:
    """Make all the kernels fast, or leave all as they are and return the reason.

    `description` is plain data that, with the package's source, determines the procedures. Give
    `None` where a user's code is involved: the traced graph and its constants are then the key.
    """
    on_cpu = kernels[0].tensors[0].is_cpu
    graphs: list[Any] = [None] * len(kernels)
    if description is None or not on_cpu:
        on_miss()
        try:
            graphs = [_inductor().trace(kernel, threads) for kernel in kernels]
        except Exception as error:
            return _untraceable(error)
    if not on_cpu:
        return cuda.compile_and_capture(kernels, graphs)

    entries = [
        _entry(kernel, description, graph, threads)
        for kernel, graph in zip(kernels, graphs, strict=True)
    ]
    jobs = zip(kernels, graphs, entries, strict=True)
    if missing := {job[2].folder: job for job in jobs if job[2].notes() is None}:
        if reason := native.missing_tool():
            return reason
        on_miss()
        if reason := _build_all([*missing.values()], threads):
            return reason
    try:
        calls = [program.load(e.folder, k.tensors) for k, e in zip(kernels, entries, strict=True)]
    except ImportError as error:
        return f"the compiled code cannot be loaded ({first_line(error)})"
    for kernel, entry, call in zip(kernels, entries, calls, strict=True):
        kernel.run, kernel.notes = call, entry.notes() or {}
    return None


def _inductor() -> ModuleType:
    """Importing the compiler takes seconds, which a warm start does without."""
    with without_collecting():
        return importlib.import_module("purerl.compiler.native.inductor")


def _untraceable(error: Exception) -> str:
    return f"the code cannot be traced ({first_line(error)})"


def _entry(kernel: Kernel, description: Any, graph: Any, threads: int) -> Entry:
    code = description if graph is None else [_inductor().fingerprint(graph), kernel.notes]
    layout = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in kernel.tensors]
    return Entry(digest(source_digest(), machine(), threads, kernel.name, code, layout))


def _build_all(jobs: list[tuple[Kernel, Any, Entry]], threads: int) -> str | None:
    if not processes.has_fork():
        return "kernels are built in forked processes, and this one cannot fork"
    if not processes.ask_fork(lambda: torch.ones((), requires_grad=True).backward() or True):
        try:
            jobs = [(k, graph or _inductor().trace(k, threads), entry) for k, graph, entry in jobs]
        except Exception as error:
            return _untraceable(error)
    reasons = _in_parallel([functools.partial(_build, *job, threads) for job in jobs])
    return next(filter(None, reasons), None)


def _build(kernel: Kernel, graph: Any, entry: Entry, threads: int) -> None:
    with entry.lock():
        if entry.notes() is None:  # Another process may have built it while this one waited.
            graph = graph or _inductor().trace(kernel, threads)
            with _inductor().build(kernel, graph, threads) as files:
                entry.store(files, kernel.notes)


def _in_parallel(builds: Sequence[Callable[[], None]]) -> list[str | None]:
    """Each build gets a process, which also keeps the compiler's state out of this one.

    Returns the reason for each that failed.
    """
    children = []

    def start(work: Callable[[], Any], niceness: int = 0) -> Connection:
        children.append(processes.start(_work_apart, work, niceness))
        return children[-1].pipe

    try:
        pipes = [start(native.precompiled_header)]  # On a second core, during the import.
        _inductor()
        # The earlier ones take longer, so the later ones give way to them.
        pipes += [start(build, 2 * index) for index, build in enumerate(builds)]
        return [pipe.recv() for pipe in pipes[1:]]
    except EOFError:
        return ["the compiler's process died"]
    finally:
        for child in children:
            child.stop()


def _work_apart(pipe: Connection, work: Callable[[], Any], niceness: int) -> None:
    os.nice(niceness)
    torch.set_num_threads(1)
    gc.disable()  # The process is short-lived, and collecting would only slow it.
    try:
        pipe.send(work())
    except Exception as error:
        pipe.send(f"compiling failed ({first_line(error)})")
