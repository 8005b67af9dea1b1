"""Running a built program: Inductor's fused loops in one library, and a function that calls those
and torch's own matmuls in turn.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from purerl.compiler.matmuls import fastest
from purerl.compiler.native.arena import Arena
from purerl.compiler.plain import Call, Calls

LIBRARY, SOURCE, CONSTANTS = "loops.so", "program.py", "constants.pt"
WRITE_INTO_BUFFERS = ("mm", "bmm", "addmm", "baddbmm")
MOST_KEPT_BYTES = 32 * 2**20
Binder = Callable[..., Call]


def load(folder: Path, tensors: list[Tensor]) -> Calls:
    # Inductor's bindings find a tensor's data through the function at this address.
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(
        torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    )
    names: dict[str, Any] = {}
    exec(compile((folder / SOURCE).read_bytes(), folder / SOURCE, "exec"), names)
    names |= {name: _loop(folder / LIBRARY, entry) for name, entry in names["LOOPS"].items()}
    names |= torch.load(folder / CONSTANTS, weights_only=True)
    if names["ONLY_FILLS_BUFFERS"] and (steps := _bound_steps(names, tensors)):
        # Else autograd looks at each matmul. The public name takes microseconds longer.
        return Calls(steps, functools.partial(torch._C._InferenceMode, True))
    names |= _matmuls(lambda bind: lambda *args, **kwargs: bind(*args, **kwargs)())
    return Calls([lambda: names["call"](list(tensors))])


def _loop(library: Path, entry: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"{__name__}.{entry}", library)
    return getattr(importlib.util.module_from_spec(spec), entry)


def _matmuls(using: Callable[[Binder], Callable[..., Any]]) -> dict[str, Any]:
    """The program's names for matmuls. `using` makes each from the function that binds it."""
    dense = {name: using(functools.partial(_bind_matmul, name)) for name in WRITE_INTO_BUFFERS}
    return {"extern_kernels": SimpleNamespace(**vars(torch) | dense)}


def _bind_matmul(name: str, *operands: Tensor, **options: Any) -> Call:
    return functools.partial(fastest(getattr(torch, name), *operands[-2:]), *operands, **options)


def _bound_steps(names: dict[str, Any], tensors: list[Tensor]) -> list[Call]:
    """The calls, each bound to buffers that are kept, or none if those would be large.

    In a small program, making buffers and views takes as long as the loops do.
    """
    calls: list[tuple[Binder, tuple[Any, ...], dict[str, Any]]] = []
    buffers: list[Tensor] = []

    def noted(bind: Binder, *first: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: calls.append((bind, (*first, *args), kwargs))

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffers.append(torch.empty_strided(shape, strides, dtype=dtype))
        return buffers[-1]

    stand_ins: dict[str, Any] = {
        name: noted(functools.partial, names[name]) for name in names["LOOPS"]
    }
    stand_ins |= _matmuls(noted) | {"empty_strided_cpu": allocate}
    FunctionType(names["call"].__code__, names | stand_ins)(list(tensors))
    arena = Arena(buffers, ([*args, *kwargs.values()] for _, args, kwargs in calls))
    if arena.memory.nbytes > MOST_KEPT_BYTES:
        return []
    return [
        bind(*map(arena.moved, args), **{key: arena.moved(value) for key, value in kwargs.items()})
        for bind, args, kwargs in calls
    ]
