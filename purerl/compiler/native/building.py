"""From kernels to native code, which a later process loads without importing the compiler."""

import contextlib
import gc
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from purerl.compiler.cache import CannotCompileError, Entry, key_of, require_cpp_compiler
from purerl.compiler.lowering import Kernel
from purerl.compiler.native import cpp, loading
from purerl.compiler.native.steps import concurrent as concurrent
from purerl.compiler.native.steps import repeated as repeated
from purerl.compiler.plain import Call
from purerl.core.errors import first_line
from purerl.core.importing import without_collecting
from purerl.system.processes import start

Layout = list[tuple[Any, ...]]


def compile_kernels(
    jobs: Sequence[tuple[Kernel, list[Tensor]]], on_miss: Callable[[], Any]
) -> list[Call]:
    keys, missing = [], {}
    for kernel, tensors in jobs:
        layout: Layout = [(tuple(x.shape), x.stride(), x.dtype) for x in tensors]
        keys.append(key_of(kernel.threads, kernel.setup, kernel.lines, layout))
        missing[keys[-1]] = kernel, layout
    entries = {key: Entry(key) for key in missing}
    if missing := {key: job for key, job in missing.items() if not entries[key].is_whole}:
        require_cpp_compiler()
        on_miss()
        _inductor()
        # Each gets a process, which also keeps the compiler's state out of this one. The shorter
        # ones give way to the longer.
        order = sorted(missing, key=lambda key: -len(missing[key][0].lines))
        with contextlib.ExitStack() as stack:
            pipes = [
                stack.enter_context(_apart(2 * rank, _build, key, *missing[key]))
                for rank, key in enumerate(order)
            ]
            try:
                reasons = [pipe.recv() for pipe in pipes]
            except EOFError:
                reasons = ["the compiler's process died"]
        if any(reasons):
            raise CannotCompileError(next(filter(None, reasons)))
    return [loading.load(entries[key].folder, *job) for key, job in zip(keys, jobs, strict=True)]


def preparing() -> contextlib.AbstractContextManager[Any]:
    """Builds torch's headers and the runner on another core, while this one traces."""
    require_cpp_compiler()
    return _apart(0, cpp.runner_library)


def _inductor() -> ModuleType:
    with without_collecting():
        return importlib.import_module("purerl.compiler.native.inductor")


def _build(key: str, kernel: Kernel, layout: Layout) -> None:
    with (entry := Entry(key)).lock():
        if not entry.is_whole:
            with _inductor().build(kernel, layout) as files:
                entry.store(files)


@contextlib.contextmanager
def _apart(niceness: int, work: Callable[..., Any], *arguments: Any) -> Iterator[Connection]:
    child = start(_work, niceness, work, *arguments)
    try:
        yield child.pipe
    finally:
        child.stop()


def _work(pipe: Connection, niceness: int, work: Callable[..., Any], *arguments: Any) -> None:
    os.nice(niceness)
    torch.set_num_threads(1)
    gc.disable()  # The process is short-lived, and collecting would only slow it.
    try:
        pipe.send(work(*arguments))
    except Exception as error:
        pipe.send(f"compiling failed ({first_line(error)})")
