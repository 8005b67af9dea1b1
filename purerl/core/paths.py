"""Relative paths mean what they did when purerl was called, whatever an environment does since."""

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
