"""From kernels to native code, which a later process loads without importing the compiler."""

import contextlib
import gc
import importlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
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
from purerl.system.processes import available_cores, start

Job = tuple[Kernel, list[tuple[Any, ...]]]
"""With the shape, strides and type of each of its tensors."""


def compile_kernels(
    jobs: Sequence[tuple[Kernel, list[Tensor]]], on_miss: Callable[[], Any]
) -> list[Call]:
    keys, missing = [], {}
    for kernel, tensors in jobs:
        layout = [(tuple(x.shape), x.stride(), x.dtype) for x in tensors]
        keys.append(key_of(kernel.threads, kernel.setup, kernel.lines, layout))
        missing[keys[-1]] = kernel, layout
    entries = {key: Entry(key) for key in missing}
    if missing := {key: job for key, job in missing.items() if not entries[key].is_whole}:
        require_cpp_compiler()
        on_miss()
        _inductor()
        # A C++ file costs a second however short it is, so each core gets one. The processes also
        # keep the compiler's state out of this one.
        batches: list[dict[str, Job]] = [{} for _ in range(min(available_cores(), len(missing)))]
        for key, job in sorted(missing.items(), key=lambda pair: -len(pair[1][0].lines)):
            min(batches, key=lambda batch: sum(len(k.lines) for k, _ in batch.values()))[key] = job
        with contextlib.ExitStack() as stack:
            pipes = [stack.enter_context(_apart(_build, batch)) for batch in batches if batch]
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
    return _apart(cpp.runner_library)


def _inductor() -> ModuleType:
    with without_collecting():
        return importlib.import_module("purerl.compiler.native.inductor")


def _build(batch: dict[str, Job]) -> None:
    with contextlib.ExitStack() as stack:
        entries = {key: Entry(key) for key in sorted(batch)}
        for entry in entries.values():
            stack.enter_context(entry.lock())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="purerl-")))
        if wanted := [key for key in batch if not entries[key].is_whole]:
            loops = [_inductor().write(*batch[key], scratch / key) for key in wanted]
            cpp.build_library(scratch / loading.LIBRARY, "\n".join(loops))
        for key in wanted:
            entries[key].store([scratch / loading.LIBRARY, *(scratch / key).iterdir()])


@contextlib.contextmanager
def _apart(work: Callable[..., Any], *arguments: Any) -> Iterator[Connection]:
    child = start(_work, work, *arguments)
    try:
        yield child.pipe
    finally:
        child.stop()


def _work(pipe: Connection, work: Callable[..., Any], *arguments: Any) -> None:
    torch.set_num_threads(1)
    gc.disable()  # The process is short-lived, and collecting would only slow it.
    try:
        pipe.send(work(*arguments))
    except Exception as error:
        pipe.send(f"compiling failed ({first_line(error)})")
