"""Running a built program: Inductor's fused loops in one library, and a function that calls those
and torch's own products in turn.
"""

import functools
import importlib.util
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purerl.training.compiler import ragged
from purerl.training.compiler.products import fastest

LIBRARY, SOURCE, CONSTANTS = "loops.so", "program.py", "constants.pt"
WRITE_INTO_BUFFERS = ("mm", "bmm", "addmm", "baddbmm")
MOST_KEPT_BYTES = 32 * 2**20


def load(folder: Path, tensors: list[Tensor]) -> Callable[[], Any]:
    # Inductor's bindings find a tensor's data through the function at this address.
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(
        torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    )
    names: dict[str, Any] = {
        "extern_kernels": _with_products(lambda call: call()),
        "ragged": ragged.run,
    }
    exec(compile((folder / SOURCE).read_bytes(), folder / SOURCE, "exec"), names)
    names |= {name: _loop(folder / LIBRARY, entry) for name, entry in names["LOOPS"].items()}
    first_inputs, constants = torch.load(folder / CONSTANTS, weights_only=True)
    names |= constants
    tensors = [*first_inputs, *tensors]
    if names["ONLY_FILLS_BUFFERS"] and (steps := _bound_steps(names, tensors)):
        return functools.partial(_run_all, steps)
    return lambda: names["call"](list(tensors))


def _loop(library: Path, entry: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"{__name__}.{entry}", library)
    return getattr(importlib.util.module_from_spec(spec), entry)


def _with_products(take: Callable[[Callable[[], Any]], Any]) -> types.SimpleNamespace:
    """Torch's functions, with products that hand their bound call to `take`."""

    def bind(name: str, *operands: Tensor, **options: Any) -> Any:
        product = fastest(getattr(torch, name), *operands[-2:])
        return take(functools.partial(product, *operands, **options))

    products = {name: functools.partial(bind, name) for name in WRITE_INTO_BUFFERS}
    return types.SimpleNamespace(**vars(torch) | products)


def _bound_steps(names: dict[str, Any], tensors: list[Tensor]) -> list[Callable[[], Any]]:
    """The calls, each bound to buffers that are kept, or none if those would be large.

    In a small program, making buffers and views takes as long as the loops do.
    """
    steps: list[Callable[[], Any]] = []
    sizes: list[int] = []

    def deferred(function: Callable[..., Any]) -> Callable[..., None]:
        return lambda *args, **kwargs: steps.append(functools.partial(function, *args, **kwargs))

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = torch.empty_strided(shape, strides, dtype=dtype)
        sizes.append(buffer.nbytes)
        return buffer

    stand_ins: dict[str, Any] = {name: deferred(names[name]) for name in names["LOOPS"]}
    stand_ins |= {
        "extern_kernels": _with_products(steps.append),
        "ragged": lambda *arguments: steps.append(ragged.bind(*arguments)),
        "empty_strided_cpu": allocate,
    }
    types.FunctionType(names["call"].__code__, names | stand_ins)(list(tensors))
    return steps if sum(sizes) <= MOST_KEPT_BYTES else []


def _run_all(steps: list[Callable[[], Any]]) -> None:
    with torch._C._InferenceMode(True):  # Else autograd looks at each product.
        for step in steps:
            step()
