"""Calls as data for `runner.cpp`, so that a whole program is one call from Python."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from purerl.compiler.native import cpp
from purerl.compiler.plain import Call

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
MULTIPLICATIONS_PER_THREAD = 2_000_000
FEWEST_SHARED = 32_768
"""A loop over fewer elements would not pay for the barrier."""
_raised: list[BaseException] = []


@functools.cache
def runner() -> ctypes.CDLL:
    library = ctypes.CDLL(str(cpp.runner_library()), ctypes.RTLD_GLOBAL)  # Loops call its pool.
    library.run.restype = ctypes.c_char_p
    return library


class Step:
    """A native function with its arguments, which it keeps alive."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function, self.arguments, self._run = function, arguments, runner().run
        words: list[Any] = [*map(_word, (function, *arguments))]
        self.words = (ctypes.c_int64 * len(words))(*words)

    def __call__(self) -> None:
        if message := self._run(self.words):
            raise _raised.pop() if message == b"callback" else RuntimeError(message.decode())


def _word(argument: Any) -> int | None:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, int):
        return argument
    return ctypes.cast(getattr(argument, "words", argument), ctypes.c_void_p).value


def repeated(calls: Sequence[Call], times: int | Tensor = 1) -> Call:
    return Step(runner().repeat, torch.as_tensor(times, dtype=torch.int64), *map(_step, calls), 0)


def concurrent(calls: Sequence[Call]) -> Call:
    return Step(runner().concurrent, len(calls), *map(_step, calls))


def _step(call: Call) -> Step:
    def fails() -> bool:
        try:
            call()
        except BaseException as error:  # It cannot pass through C++.
            _raised.append(error)
            return True
        return False

    callback = ctypes.CFUNCTYPE(ctypes.c_bool)
    return call if isinstance(call, Step) else Step(runner().python, callback(fails))


def matmul(left: Tensor, right: Tensor, *, out: Tensor, threads: int) -> Call:
    """`torch.mm` or `torch.bmm`."""
    if out.dtype != torch.float32 or not left.numel():
        return functools.partial(torch.matmul, left, right, out=out)
    left, right, out = min((left, right, out), (right.mT, left.mT, out.mT), key=_cycles)
    batches, (rows, inner), columns = math.prod(out.shape[:-2]), left.shape[-2:], out.shape[-1]
    # What the loops around it have shared out is in the threads' own caches.
    largest, work = max(left.numel(), right.numel(), out.numel()), out.numel() * inner
    threads = min(threads, max(1, 2 * largest // FEWEST_SHARED, work // MULTIPLICATIONS_PER_THREAD))
    parts = threads // math.gcd(batches, threads)
    by_rows = rows >= min(columns, LANES * parts)
    sizes = batches, rows, inner, columns, *((parts, 1) if by_rows else (1, parts)), threads
    matrices = (word for x in (left, right, out) for word in (x, x.stride(0), *_strides(x)))
    return Step(runner().matmul, *sizes, *matrices)


def _strides(matrices: Tensor) -> tuple[int, int]:
    """An axis of one entry can have any stride, so it gets that of row-major order."""
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.stride()[-2:]
    across = across if columns > 1 else 1
    return down if rows > 1 else columns * across, across


def _cycles(operands: tuple[Tensor, Tensor, Tensor]) -> float:
    """Roughly. `brgemm` vectorises along the columns, and what is not row-major is copied."""
    left, right, _ = operands
    copied = [x.shape[-2:] for x in operands if _strides(x)[1] != 1]
    tiles = sum(math.ceil(rows / LANES) * math.ceil(columns / LANES) for rows, columns in copied)
    return 4 * LANES * tiles + math.prod(left.shape[-2:]) * math.ceil(right.shape[-1] / LANES) / 2
