"""Child processes, forked or in a fresh interpreter, that do not outlive their parent.

Environment workers and W&B's process begin here, so this imports neither torch nor Gymnasium.
"""

import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from purerl.core.paths import pinned, working_folder
from purerl.system.sending import pack, unpack

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# Not multiprocessing's `spawn`, which runs the user's script again and leaves a helper process.
FRESH_START = """# purerl
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:], sys.argv[:] = pipe.recv()
from purerl.system.processes import _run_fresh
_run_fresh(pipe, *pipe.recv())
"""


class Child:
    """`pipe` is duplex, and raises `EOFError` or `OSError` once the other end has gone."""

    def __init__(self, pipe: Connection, process: BaseProcess | subprocess.Popen[bytes]) -> None:
        self.pipe, self._process = pipe, process

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit code, which is minus the number of a fatal signal. `None` if it still runs."""
        if isinstance(self._process, BaseProcess):
            self._process.join(seconds)
            return self._process.exitcode
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    @property
    def exit_code(self) -> int | None:
        return self.wait(0)

    def is_alive(self) -> bool:
        return self.exit_code is None

    def terminate(self) -> None:
        """Send it SIGTERM."""
        self._process.terminate()

    def stop(self, patience: float = 0) -> None:
        """Kill it and whatever it has started, unless it ends within `patience` seconds."""
        if self.wait(patience) is None:
            _kill_tree(self._process.pid)
            self.wait()


class SharedMemory:
    """Zeroed bytes that a child shares, if it gets this as one of `start`'s own arguments."""

    def __init__(self, size: int, descriptor: int | None = None) -> None:
        if descriptor is None:
            with tempfile.TemporaryFile() as file:  # It has no name, so a kill leaves nothing.
                file.truncate(size)
                descriptor = os.dup(file.fileno())
        self.descriptor, self.buffer = descriptor, mmap.mmap(descriptor, size)
        weakref.finalize(self, os.close, descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (len(self.buffer), self.descriptor)


def start(
    work: Callable[..., object],
    *args: Any,
    fresh: bool = False,
    detached: bool = False,
    linger: float = 0,
) -> Child:
    """Run `work(pipe, *args)` in a child, which leaves Ctrl-C to its parent.

    The child is forked where that is possible, unless it is to be `fresh`. A fresh one gets its
    work by `cloudpickle`, or else this raises `SendError`. A `detached` one is fresh, and has no
    terminal or standard streams. When its parent dies, a child has `linger` seconds to end.
    """
    ours, theirs = multiprocessing.Pipe()
    _parents_ends.add(ours)
    common = os.getpid(), linger
    with theirs:
        if has_fork() and not (fresh or detached):
            return Child(ours, _fork(theirs, *common, work, args))
        job, folder = pack((work, args)), working_folder()
        shared = [each.descriptor for each in args if isinstance(each, SharedMemory)]
        streams = subprocess.DEVNULL if detached else None
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", FRESH_START, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=streams,
            stderr=streams,
            pass_fds=[theirs.fileno(), *shared],
            start_new_session=detached,
        )
    with suppress(OSError):  # Whoever reads the pipe learns that the child has died.
        ours.send(([*sys.path, str(folder)], sys.argv))  # The folder is for a `module:Name`.
        ours.send((*common, folder, job))
    return Child(ours, process)


def has_fork() -> bool:
    """A worker of a `multiprocessing.Pool` has none either: it is allowed no such children."""
    return hasattr(os, "fork") and not multiprocessing.current_process().daemon


def ask_fork(question: Callable[[], Any]) -> Any:
    """What `question()` returns in a fork, which leaves this process as it is. Else `None`."""

    def answer(pipe: Connection) -> None:
        with suppress(Exception):
            pipe.send(question())

    if has_fork():
        child = start(answer)
        try:
            with suppress(EOFError):
                return child.pipe.recv()
        finally:
            child.stop()
    return None


def can_fork() -> bool:
    """Whether a forked child could train, on any device.

    Even `torch.cuda.is_available()` keeps CUDA from starting in later forks, and leaves no public
    trace of that, so a child tries.
    """
    import torch

    def train() -> bool:
        if torch.cuda.device_count():
            torch.cuda.get_device_properties(0)
        torch.ones((), requires_grad=True).backward()
        return True

    return not torch.cuda.is_initialized() and bool(ask_fork(train))


def available_cores() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container may see more cores than it has time on.
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def _fork(pipe: Connection, parent: int, linger: float, work: Any, args: Any) -> BaseProcess:
    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _exit_with(parent, linger)
        work(pipe, *args)

    process = multiprocessing.get_context("fork").Process(target=run)
    errors: list[OSError] = []

    def fork() -> None:
        try:
            process.start()
        except OSError as error:
            errors.append(error)

    # A thread that has used OpenMP would leave its child waiting for a pool that was not copied.
    starter = threading.Thread(target=fork)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        starter.start()
        starter.join()
    if errors:
        raise errors[0]
    return process


def _run_fresh(pipe: Connection, parent: int, linger: float, folder: Any, job: bytes) -> None:
    os.set_inheritable(pipe.fileno(), False)
    _exit_with(parent, linger)
    with pinned(folder):
        work, args = unpack(job)
        work(pipe, *args)


def _exit_with(parent: int, linger: float) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        if linger:
            time.sleep(linger)
            _kill_tree(os.getpid())
        os._exit(1)  # Its own children notice in turn, and may linger.

    threading.Thread(target=watch, daemon=True).start()


def _kill_tree(pid: int | None) -> None:
    """Not by process group, which W&B's service leaves."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                process.kill()


def _close_parents_ends() -> None:
    """While any fork held one open, its child would not see the pipe close."""
    for pipe in list(_parents_ends):
        with suppress(OSError):
            pipe.close()


_parents_ends: weakref.WeakSet[Connection] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_parents_ends)
