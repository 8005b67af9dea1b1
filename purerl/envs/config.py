"""Which environment to train on, and how many copies of it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainSerializer, field_serializer, field_validator

from purerl.core.names import name_of
from purerl.core.settings import Code, Count, Settings, Size


def _plain(value: Any) -> Any:
    """Plain data, with a name in place of each Python object."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    is_plain = value is None or type(value) in (bool, int, float, str)
    return value if is_plain else f"<python {name_of(value)}>"


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _tuple_paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, tuple):
        yield path
    for key, item in _items(value):
        yield from _tuple_paths(item, f"{path}.{key}")


def _with_tuples(value: Any, path: str, tuples: tuple[str, ...]) -> Any:
    """What holds none of these paths stays the very same object."""
    if type(value) not in (dict, list) or not any(f"{p}.".startswith(f"{path}.") for p in tuples):
        return value
    items = {key: _with_tuples(item, f"{path}.{key}", tuples) for key, item in _items(value)}
    return items if isinstance(value, dict) else (tuple if path in tuples else list)(items.values())


Arguments = Annotated[dict[str, Any], PlainSerializer(_plain)]


class Wrapper(Settings):
    name: Code
    """`module:Name`, or just the name of one of `gymnasium.wrappers`."""
    kwargs: Arguments = Field(default_factory=dict)


class Env(Settings):
    id: Annotated[Any, PlainSerializer(name_of)] = "CartPole-v1"
    """An id, `module:Id-v0`, `module:Name`, or from Python a class, factory or instance."""
    kwargs: Arguments = Field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()
    num_envs: Size = 8
    workers: Count | None = None
    """Processes that step the copies; 0 steps them in the training process. `None` gives the same
    bits as 0, and shares the copies out among the cores where that is safe and pays."""
    backend: Literal["auto", "gymnasium", "tensor"] = "auto"
    use_masks: bool = True
    tuples: tuple[str, ...] = ()
    """The lists among the arguments that stand for tuples, such as `wrappers.0.kwargs.shape`."""

    @property
    def has_python_objects(self) -> bool:
        return "<python " in repr(_plain(self.arguments()))

    def arguments(self) -> dict[str, dict[str, Any]]:
        """The environment's and then each wrapper's, by their path, with their tuples."""
        given = {"kwargs": self.kwargs} | {
            f"wrappers.{index}.kwargs": each.kwargs for index, each in enumerate(self.wrappers)
        }
        return {path: _with_tuples(own, path, self.tuples) for path, own in given.items()}

    @field_serializer("tuples")
    def _record_tuples(self, _: Any) -> list[str]:
        return [each for path, own in self.arguments().items() for each in _tuple_paths(own, path)]

    @field_validator("wrappers", mode="before")
    @classmethod
    def _allow_bare_names(cls, wrappers: Any) -> Any:
        if not isinstance(wrappers, list | tuple):
            return wrappers
        return [each if isinstance(each, dict | Wrapper) else {"name": each} for each in wrappers]
