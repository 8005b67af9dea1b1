"""Gymnasium spaces as flat lists of leaves, and as plain data."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

from purerl.core.errors import PurerlError

Array = NDArray[Any]


class Leaf:
    """A space with no spaces inside it, and the keys that lead to it.

    Per-element facts are tuples of plain numbers, which `torch.compile` takes as constants.
    """

    def __init__(self, path: tuple[str | int, ...], space: Any) -> None:
        self.path, self.space = path, space
        self.shape = tuple(map(int, space.shape))
        self.size = math.prod(self.shape)
        # torch cannot compute with the wider unsigned types.
        self.dtype = np.dtype(
            np.int64 if space.dtype.kind == "u" and space.dtype.itemsize > 1 else space.dtype
        )
        self.is_discrete = isinstance(space, Discrete)
        self.dtype_name = self.dtype.name
        self.start = np.asarray(getattr(space, "start", 0), dtype=np.int64)
        self.offsets: tuple[int, ...] = tuple(self.start.ravel().tolist())
        counts = (
            2
            if isinstance(space, MultiBinary)
            else getattr(space, "nvec", getattr(space, "n", None))
        )
        self.choices: tuple[int, ...] = (
            () if counts is None else tuple(np.broadcast_to(counts, self.shape).ravel().tolist())
        )
        """How many values each element can take; empty for a Box."""

    def name(self, root: str) -> str:
        keys = self.path if self.path and isinstance(self.path[0], str) else (root, *self.path)
        return ".".join(map(str, keys))

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


def leaves(space: Space[Any], path: tuple[str | int, ...] = ()) -> tuple[Leaf, ...]:
    match space:
        case Box() | Discrete() | MultiDiscrete() | MultiBinary():
            return (Leaf(path, space),)
        case Dict():
            return tuple(leaf for key in space for leaf in leaves(space[key], (*path, key)))
        case Tuple():
            return tuple(leaf for i, part in enumerate(space) for leaf in leaves(part, (*path, i)))
    where = f" at {'.'.join(map(str, path))}" if path else ""
    raise PurerlError(
        f"{type(space).__module__}.{type(space).__name__} spaces are not supported{where}. Use "
        "Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
    )


def nest(space: Space[Any], values: Iterable[Any]) -> Any:
    """Arrange one value per leaf as the space is arranged."""
    remaining: Iterator[Any] = iter(values)
    match space:
        case Dict():
            return {key: nest(part, remaining) for key, part in space.items()}
        case Tuple():
            return tuple(nest(part, remaining) for part in space)
    return next(remaining)


def to_data(space: Any) -> dict[str, Any]:
    """Describe a space with plain values and arrays."""
    kind = next(
        kind
        for kind in (Box, Discrete, MultiDiscrete, MultiBinary, Dict, Tuple)
        if isinstance(space, kind)
    )
    data: dict[str, Any] = {"kind": kind.__name__}
    if kind is Box:
        return data | {"low": space.low, "high": space.high}
    if kind is Discrete:
        return data | {"n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
    if kind is MultiDiscrete:
        return data | {"nvec": space.nvec, "start": space.start}
    if kind is MultiBinary:
        return data | {"n": np.asarray(space.n).tolist()}
    if kind is Dict:
        return data | {"parts": [[key, to_data(part)] for key, part in space.items()]}
    return data | {"parts": [to_data(part) for part in space]}


def from_data(data: dict[str, Any]) -> Space[Any]:
    match data["kind"]:
        case "Box":
            return Box(data["low"], data["high"], data["low"].shape, data["low"].dtype)
        case "Discrete":
            space: Any = Discrete(data["n"], start=data["start"])
            space.dtype = np.dtype(data["dtype"])  # Older Gymnasiums take no such argument.
            space.n, space.start = map(space.dtype.type, (space.n, space.start))
            return space  # type: ignore[no-any-return]
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], data["nvec"].dtype, start=data["start"])
        case "MultiBinary":
            return MultiBinary(data["n"])
        case "Dict":
            return Dict([(key, from_data(part)) for key, part in data["parts"]])
    return Tuple(from_data(part) for part in data["parts"])


def first_difference(expected: Space[Any], found: Space[Any], root: str) -> str | None:
    """Name the first field in which two spaces differ."""
    wanted, given = ({leaf.name(root): leaf.space for leaf in leaves(s)} for s in (expected, found))
    for name in {**wanted, **given}:
        if wanted.get(name) != given.get(name):
            return f"{name} is {given.get(name, 'missing')}, not {wanted.get(name, 'expected')}"
    return None
