"""Compiled programs on disk, shared by all of a user's processes.

A stale entry would be a silent wrong result, so a key covers all that a program depends on. An
entry counts only once its manifest, which is written last, matches its files.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch

from purerl.compiler.lowering import Kernel, Schedule
from purerl.core.fingerprints import digest
from purerl.core.paths import absolute, replacing

PACKAGE = Path(__file__).parents[1]
PROGRAM_SOURCES = ("core", "compiler", "nets", "algos", "envs", "trainer", "training")


class CannotCompileError(Exception):
    """Its message finishes the sentence "Training eagerly, as ..."."""


def cpp_compiler() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def require_cpp_compiler() -> None:
    if not shutil.which(cpp_compiler()):
        raise CannotCompileError(f"there is no C++ compiler ({cpp_compiler()})")


@functools.cache
def source_digest(*folders: str) -> str:
    files = sorted(path for name in folders for path in (PACKAGE / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def machine() -> list[Any]:
    features = {k: v for k, v in torch.cpu.get_capabilities().items() if not k.startswith("num_")}
    return [torch.__version__, sysconfig.get_config_var("SOABI"), platform.libc_ver(), features]


def key_of(*parts: Any) -> str:
    return digest(source_digest("compiler"), machine(), str(torch.get_default_dtype()), *parts)


def cache_folder() -> Path:
    return absolute(os.environ.get("PURERL_CACHE") or platformdirs.user_cache_dir("purerl"))


def schedule(description: Any, trace: Callable[[], tuple[Schedule, Any]]) -> tuple[Schedule, Any]:
    """What `trace` returns. Taking a gradient imports torch's compiler, which takes a second."""
    entry = Entry(key_of(source_digest(*PROGRAM_SOURCES), description))
    path = entry.folder / "schedule.pt"
    with entry.lock():
        if entry.is_whole:
            fields, notes = torch.load(path, weights_only=True)
            found = Schedule(*fields)
            return found._replace(kernels=[Kernel(*each) for each in found.kernels]), notes
        found, notes = trace()
        torch.save((tuple(found._replace(kernels=list(map(tuple, found.kernels)))), notes), path)  # type: ignore[arg-type]
        entry.seal([path])
        return found, notes


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="purerl-")


class Entry:
    def __init__(self, key: str) -> None:
        self.folder = cache_folder() / "kernels" / key
        self.is_whole = self._matches_manifest()
        if not self.is_whole and not self._is_writable():
            self.folder = Path(_spare_folder().name) / key
            self.folder.mkdir(exist_ok=True)
            self.is_whole = self._matches_manifest()

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """For building it. Afterwards `is_whole` says whether another process already has."""
        return contextlib.nullcontext() if self.is_whole else self._locked()

    def store(self, files: list[Path]) -> None:
        for path in files:
            with replacing(self.folder / path.name) as partial:
                shutil.copy(path, partial)
        self.seal(files)

    def seal(self, files: list[Path]) -> None:
        """Declare the entry whole."""
        with replacing(self.folder / "manifest.json") as partial:
            partial.write_text(json.dumps({path.name: _checksum(path) for path in files}))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with filelock.FileLock(self.folder / "lock"):
            self.is_whole = self._matches_manifest()
            yield

    def _matches_manifest(self) -> bool:
        try:
            files = json.loads((self.folder / "manifest.json").read_bytes())
            return bool(files) and all(_checksum(self.folder / k) == v for k, v in files.items())
        except (OSError, ValueError, AttributeError):
            return False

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
