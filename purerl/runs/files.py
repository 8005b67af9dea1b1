"""Nested plain data and arrays as one safetensors file. Nothing is pickled."""

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from purerl.core.errors import PurerlError
from purerl.core.paths import replacing

Array = np.ndarray[Any, Any]  # Reports read these files, and import neither torch nor Gymnasium.
FORMAT_VERSION = 2


class DamagedFileError(PurerlError):
    pass


def write_file(path: Path, data: Mapping[str, Any]) -> None:
    """Write atomically: a reader, or a crash, finds the old file or the new one."""
    arrays: dict[str, Array] = {}
    outline = json.dumps(_outline(data, "", arrays))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        metadata = {"purerl_format": str(FORMAT_VERSION), "outline": outline}
        partial.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_file(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return dict(_fill(json.loads(file.metadata()["outline"]), arrays, path))


def require_whole(path: Path) -> None:
    """Without reading its arrays."""
    with _opened(path):
        pass


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = int(file.metadata()["purerl_format"])
            if version > FORMAT_VERSION:
                raise PurerlError(
                    f"{path} has format version {version}, and this purerl reads up to "
                    f"{FORMAT_VERSION}. Upgrade purerl."
                )
            yield file
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing.") from None
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise DamagedFileError(f"{path} is cut short or damaged ({error}).") from None


def _outline(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """JSON for a value, in which every object is a tag and its content. Arrays go to `arrays`."""

    def inner(key: Any, item: Any) -> Any:
        return _outline(item, f"{path}/{key}" if path else str(key), arrays)

    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[inner("key", key), inner(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        if len(value) > 1 and _are_alike(value):  # An episode's actions, say.
            return {"rows": inner("rows", np.stack(value)), "tuple": isinstance(value, tuple)}
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"items": items}
    if isinstance(value, np.generic):
        return {
            "scalar": value.item(),
            "dtype": value.dtype.name if value.dtype.kind in "biuf" else "str",
        }
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {"tensor": inner("tensor", value.numpy(force=True))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        name = path if path not in arrays else f"{path}#{len(arrays)}"
        arrays[name] = np.require(value, requirements="C")
        return {"array": name}
    raise PurerlError(
        f"Cannot save {path}, a {type(value).__name__}. A state_dict may hold numbers, text, "
        "arrays and tensors, in lists, tuples and dicts."
    )


def _are_alike(values: Any) -> bool:
    first = values[0]
    return all(
        isinstance(v, np.ndarray) and (v.shape, v.dtype) == (first.shape, first.dtype)
        for v in values
    )


def _fill(outline: Any, arrays: dict[str, Array], path: Path) -> Any:
    def inner(item: Any) -> Any:
        return _fill(item, arrays, path)

    match outline:
        case list():
            return [inner(item) for item in outline]
        case {"dict": pairs}:
            return {inner(key): inner(item) for key, item in pairs}
        case {"items": items}:
            return tuple(inner(items))
        case {"rows": rows, "tuple": is_tuple}:
            stacked = inner(rows)
            return (tuple if is_tuple else list)(stacked[row, ...] for row in range(len(stacked)))
        case {"scalar": scalar, "dtype": dtype}:
            return np.dtype(dtype).type(scalar)
        case {"tensor": array}:
            return importlib.import_module("torch").from_numpy(inner(array))
        case {"array": name}:
            if name not in arrays:
                raise DamagedFileError(f"{path} lacks the tensor {name}.")
            return arrays[name]
    return outline
