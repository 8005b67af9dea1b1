"""Loading a built kernel: Inductor's fused loops, and its Python that calls them and matmuls."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from purerl.compiler.lowering import Kernel
from purerl.compiler.native.arena import Arena
from purerl.compiler.native.steps import Step, matmul, repeated, runner
from purerl.compiler.plain import Call

LIBRARY, SOURCE, CONSTANTS = "loops.so", "program.py", "constants.pt"
MOST_KEPT_BYTES = 32 * 2**20
Binder = Callable[..., Call]


def load(folder: Path, kernel: Kernel, tensors: list[Tensor]) -> Call:
    """One native step, unless it calls an operation of torch's own, such as a convolution."""
    names, library = _opened(folder)

    def call(using: Callable[[Binder], Any], **others: Any) -> Any:
        """`using` makes each of its functions from the one that binds it to arguments."""
        loops = {name: using(functools.partial(Step, library[name])) for name in names["LOOPS"]}
        multiply = using(functools.partial(matmul, threads=kernel.threads))
        extern = SimpleNamespace(**vars(torch) | {"mm": multiply, "bmm": multiply})
        stand_ins = loops | others | {"extern_kernels": extern}
        return FunctionType(names["call"].__code__, names | stand_ins)

    if names["ONLY_FILLS_BUFFERS"] and (steps := _bound_steps(call, tensors)):
        return repeated(steps)
    at_once = call(lambda bind: lambda *args, **kwargs: bind(*args, **kwargs)())
    return lambda: at_once(list(tensors))


@functools.cache
def _opened(folder: Path) -> tuple[dict[str, Any], ctypes.CDLL]:
    names: dict[str, Any] = torch.load(folder / CONSTANTS, weights_only=True)
    exec(compile((folder / SOURCE).read_bytes(), folder / SOURCE, "exec"), names)
    runner()  # Before the loops, which call its pool.
    return names, ctypes.CDLL(str(folder / LIBRARY))


def _bound_steps(call: Callable[..., Any], tensors: list[Tensor]) -> list[Call]:
    """The calls, each bound to buffers that are kept, or none if those would be large."""
    calls: list[tuple[Binder, tuple[Any, ...], dict[str, Any]]] = []
    buffers: list[Tensor] = []

    def noted(bind: Binder) -> Callable[..., None]:
        return lambda *args, **kwargs: calls.append((bind, args, kwargs))

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffers.append(torch.empty_strided(shape, strides, dtype=dtype))
        return buffers[-1]

    call(noted, empty_strided_cpu=allocate)(list(tensors))
    arena = Arena(buffers, ([*args, *kwargs.values()] for _, args, kwargs in calls))
    if arena.memory.nbytes > MOST_KEPT_BYTES:
        return []
    return [
        bind(*map(arena.moved, args), **{key: arena.moved(value) for key, value in kwargs.items()})
        for bind, args, kwargs in calls
    ]
