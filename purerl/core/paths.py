"""Paths that no `chdir` by an environment moves, and files that are replaced whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_pinned: list[Path] = []


def working_folder() -> Path:
    return _pinned[-1] if _pinned else Path.cwd()


def absolute(path: str | os.PathLike[str]) -> Path:
    return working_folder() / Path(path).expanduser()


@contextlib.contextmanager
def pinned(folder: Path) -> Iterator[None]:
    """Take paths from `folder`, and undo any `chdir` at the end."""
    _pinned.append(folder)
    try:
        with contextlib.chdir(Path.cwd()):
            yield
    finally:
        _pinned.pop()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
