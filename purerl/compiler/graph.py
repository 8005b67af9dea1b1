"""A traced procedure: torch operations in the order they ran, with its loops still rolled up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Value:
    """A tensor of the trace. One that no operation makes is an input, a constant or a buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    maker: "Operation | None" = None
    base: "Value | None" = None
    """What it is a view of."""
    merged_into: "Value | None" = None

    def resolved(self) -> "Value":
        return self.merged_into.resolved() if self.merged_into else self

    def root(self) -> "Value":
        """The value that owns its memory."""
        own = self.resolved()
        return own.base.root() if own.base else own


@dataclass(eq=False)
class Operation:
    target: Any
    args: Any
    kwargs: dict[str, Any]
    reads: list[Value]
    writes: list[Value]
    block: "Block"
    results: list[Value | None] = field(default_factory=list)
    returns_many: bool = False


@dataclass(eq=False)
class Block:
    """A loop's body, or the whole procedure."""

    length: int = 1
    count: Value | None = None
    """Holds how many times it runs, where that is not always `length`."""
    concurrent: bool = False
    """Its steps are blocks that do not depend on one another."""
    steps: list["Operation | Block"] = field(default_factory=list)

    def walk(self) -> Iterator["Operation | Block"]:
        for step in self.steps:
            yield step
            if isinstance(step, Block):
                yield from step.walk()


@dataclass
class Graph:
    body: Block
    inputs: list[Value]
    constants: dict[Value, Tensor]
    results: list[Value]
