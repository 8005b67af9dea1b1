"""A procedure over fixed tensors, and the chain of compilers that make it fast."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from purerl.compiler import cache, plain
from purerl.compiler.loops import DONATING, TAPE
from purerl.compiler.lowering import Schedule, lower
from purerl.compiler.plain import Call
from purerl.core.errors import first_line
from purerl.core.importing import without_collecting

Mode = Literal["auto", "torch", True, False]
Compiler = Literal["native", "torch", "eager"]
NATIVE_TORCH = (2, 11), (2, 14)
"""The first and last versions that the native runner, with its private names, is tested on."""


class Program:
    """`run()` calls `procedure(*tensors)`, which overwrites some of them or returns others.

    It may put plain data in `notes`. Where no user's code is involved, `description` is plain data
    that determines it, with the package's source. A later process then need not trace it again.

    `members` are alike programs that do the same work in turn. The native runner takes those: it
    has no overhead for `vmap` to spread, and one member's buffers fit in a core's cache.
    """

    def __init__(
        self,
        procedure: Callable[..., Sequence[Tensor] | None],
        tensors: list[Tensor],
        description: Any = None,
        notes: dict[str, Any] | None = None,
        members: Sequence["Program"] = (),
    ) -> None:
        self.members = members
        self.procedure, self.tensors, self.description = procedure, tensors, description
        self.notes = {} if notes is None else notes
        self.results: Sequence[Tensor] = ()
        self.run: Call = self.call_python
        self._schedules: dict[int, Schedule] = {}

    def call_python(self) -> None:
        with _set(DONATING, True):
            self.results = self.procedure(*self.tensors) or ()

    def trace(self, threads: int = 1, on_miss: Call | None = None) -> Schedule:
        """With `on_miss`, it may come from the cache."""

        def record() -> tuple[Schedule, dict[str, Any]]:
            on_miss() if on_miss else None
            tape = _imported("tape").Tape(self.tensors, threads)
            with _set(TAPE, tape), _set(DONATING, True), without_collecting():
                graph = tape.record(lambda: self.procedure(*self.tensors) or ())
                return lower(graph, threads), self.notes

        if threads not in self._schedules and on_miss and self.description is not None:
            layout = [(x.shape, x.stride(), x.dtype, x.device) for x in self.tensors]
            found, notes = cache.schedule([self.description, layout, threads], record)
            self._schedules[threads] = found
            self.notes.update(notes)
        self._schedules[threads] = self._schedules.get(threads) or record()[0]
        return self._schedules[threads]


class Outcome(NamedTuple):
    compiler: Compiler
    reason: str | None = None
    """Why it is not the first choice."""


def compile_programs(
    programs: Sequence[Program], mode: Mode, threads: int, on_miss: Call = lambda: None
) -> Outcome:
    """By the native runner, else by `torch.compile`, else by repeating the traced operations.

    With `mode=False`, a procedure with the user's code in it is left to be called each time.
    """
    chain = _chain(mode, all(x.is_cpu for each in programs for x in each.tensors))
    with contextlib.ExitStack() as stack:

        @functools.cache
        def begin() -> None:
            on_miss() if chain else None
            with contextlib.suppress(Exception):  # Compiling will meet it again, and tell.
                if "native" in chain:
                    stack.enter_context(_imported("native.building").preparing())

        wanted = [each for each in programs if chain or each.description is not None]
        reason = None
        names: list[Compiler] = [*chain, "eager"]
        for name in names:
            try:
                bound = [_Bound(each, name, threads, begin if chain else None) for each in wanted]
            except Exception as error:
                reason = f"the code cannot be traced ({first_line(error)})"
                return Outcome("eager", reason if chain else None)
            try:
                _install(bound, name, begin)
                break
            except cache.CannotCompileError as error:
                reason = reason or str(error)
            except Exception as error:
                reason = reason or f"compiling failed ({first_line(error)})"
    return Outcome(name, reason)


def _install(bound: list["_Bound"], name: str, on_miss: Call) -> None:
    jobs = [job for each in bound for job in each.jobs]
    backend = _imported("native.building") if name == "native" else plain
    if name == "torch" and any(x.is_cuda for _, tensors in jobs for x in tensors):
        backend = _imported("cuda")
    kernels: Iterator[Call] = starmap(plain.replayed, jobs)
    if name != "eager":
        kernels = iter(backend.compile_kernels(jobs, on_miss))
    for each in bound:
        each.install(kernels, backend)


def _chain(mode: Mode, on_cpu: bool) -> list[Compiler]:
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    native = on_cpu and mode != "torch" and NATIVE_TORCH[0] <= version <= NATIVE_TORCH[1]
    return [] if mode is False else ["native", "torch"] if native else ["torch"]


def _imported(name: str) -> ModuleType:
    """Only when it is needed, as it uses private names that a newer torch may lack."""
    return importlib.import_module(f"purerl.compiler.{name}")


@contextlib.contextmanager
def _set(variable: Any, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Bound:
    """A program's schedule, with each member's tensors. They take turns, and so share buffers."""

    def __init__(self, program: Program, name: str, threads: int, on_miss: Call | None) -> None:
        members = (name == "native" and program.members) or [program]
        self.program = program
        self.schedule = schedule = members[0].trace(threads if name == "native" else 1, on_miss)
        buffers = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
            for shape, strides, dtype, device in schedule.buffers
        ]
        self.tensors = [[*each.tensors, *schedule.constants, *buffers] for each in members]
        self.jobs = [
            (kernel, [own[number] for number in kernel.tensors])
            for own in self.tensors
            for kernel in schedule.kernels
        ]

    def install(self, calls: Iterator[Call], backend: ModuleType) -> None:
        """calls: one for each job."""

        def block(length: int, count: int | None, concurrent: bool, steps: list[Any]) -> Any:
            inner = [kernels[x] if isinstance(x, int) else block(*x) for x in steps if _runs(x)]
            times = length if count is None else own[count]
            return backend.concurrent(inner) if concurrent else backend.repeated(inner, times)

        turns = []
        for own in self.tensors:
            kernels = [next(calls) for _ in self.schedule.kernels]
            self.program.results = [own[number] for number in self.schedule.results]
            turns.append(block(1, None, False, self.schedule.steps))
        self.program.run = backend.repeated(turns)


def _runs(step: Any) -> bool:
    """A loop whose results nothing reads has been emptied."""
    return isinstance(step, int) or any(map(_runs, step[-1]))
