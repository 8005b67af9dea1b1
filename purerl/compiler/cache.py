"""Compiled programs on disk, shared by all of a user's processes.

A stale entry would be a silent wrong result, so a key covers all that a program depends on. An
entry counts only once its manifest, which is written last, matches its files.
"""

import functools
import hashlib
import json
import os
import platform
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch

from purerl.core.paths import absolute, replacing

PACKAGE = Path(__file__).parents[2]
PROGRAM_SOURCES = ("core", "nets", "algos", "envs", "training")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@functools.cache
def source_digest() -> str:
    files = sorted(path for name in PROGRAM_SOURCES for path in (PACKAGE / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def machine() -> list[Any]:
    features = {k: v for k, v in torch.cpu.get_capabilities().items() if not k.startswith("num_")}
    return [torch.__version__, sysconfig.get_config_var("SOABI"), platform.libc_ver(), features]


def cache_folder() -> Path:
    return absolute(os.environ.get("PURERL_CACHE") or platformdirs.user_cache_dir("purerl"))


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="purerl-")


class Entry:
    def __init__(self, key: str) -> None:
        self.folder = cache_folder() / "kernels" / key
        if self.notes() is None and not self._is_writable():
            self.folder = Path(_spare_folder().name) / key
            self.folder.mkdir(exist_ok=True)

    def lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / "lock")

    def notes(self) -> dict[str, Any] | None:
        """What was noted while tracing, or `None` if the entry is absent or damaged."""
        try:
            manifest = json.loads((self.folder / "manifest.json").read_bytes())
            whole = all(
                _checksum(self.folder / name) == value for name, value in manifest["files"].items()
            )
            return dict(manifest["notes"]) if whole and manifest["files"] else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def store(self, files: list[Path], notes: dict[str, Any]) -> None:
        for path in files:
            with replacing(self.folder / path.name) as partial:
                shutil.copy(path, partial)
        self.seal(files, notes)

    def seal(self, files: list[Path], notes: dict[str, Any]) -> None:
        """Declare the entry whole."""
        manifest = {"files": {path.name: _checksum(path) for path in files}, "notes": notes}
        with replacing(self.folder / "manifest.json") as partial:
            partial.write_text(json.dumps(manifest))

    def _is_writable(self) -> bool:
        try:
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds native code.
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return False
        return os.access(self.folder, os.W_OK)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
