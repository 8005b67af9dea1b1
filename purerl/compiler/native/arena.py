"""One block of memory for a program's buffers, shared by those that are not needed at once.

A buffer is then written where another has just been, which is still in the processor's caches.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

CACHE_LINE = 64


class Place(NamedTuple):
    begin: int
    end: int
    first_call: int
    last_call: int


class Arena:
    def __init__(self, buffers: Sequence[Tensor], calls: Iterable[Iterable[Any]]) -> None:
        """calls: each call's arguments, in order. They may be views of the buffers."""
        uses: dict[int | None, list[int]] = {}
        for index, arguments in enumerate(calls):
            for argument in arguments:
                uses.setdefault(_address(argument), []).append(index)
        self._places: dict[int | None, Place] = {}
        for buffer in sorted(buffers, key=_bytes, reverse=True):
            if own := uses.get(_address(buffer)):
                self._places[_address(buffer)] = self._lowest_gap(_bytes(buffer), own[0], own[-1])
        size = max((place.end for place in self._places.values()), default=0)
        self.memory = torch.empty(size, dtype=torch.uint8)

    def moved(self, argument: Any) -> Any:
        """A buffer's view as the same view of its place, and anything else as it is."""
        if (place := self._places.get(_address(argument))) is None:
            return argument
        offset = place.begin // argument.itemsize + argument.storage_offset()
        return self.memory.view(argument.dtype).as_strided(
            argument.shape, argument.stride(), offset
        )

    def _lowest_gap(self, size: int, first: int, last: int) -> Place:
        taken = [p for p in self._places.values() if p.first_call <= last and first <= p.last_call]
        begin = 0
        for place in sorted(taken):
            if place.begin < begin + size:
                begin = max(begin, place.end)
        return Place(begin, begin + size, first, last)


def _address(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) else None


def _bytes(buffer: Tensor) -> int:
    return -(-buffer.untyped_storage().nbytes() // CACHE_LINE) * CACHE_LINE
