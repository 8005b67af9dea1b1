"""One population in a process of its own, which tells the sweep's display how it goes."""

import contextlib
import ctypes
import signal
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from purerl.core.errors import PurerlError
from purerl.sweep.grouping import Lineup
from purerl.system.allocator import keep_freed_memory
from purerl.system.isolation import isolated
from purerl.system.processes import SharedMemory, start
from purerl.system.sending import SendError
from purerl.system.stopping import StopRequest
from purerl.training.population import Population, Seat
from purerl.training.watchdog import NOBODY, Pulse

REPORT_SECONDS = 0.2


class RemoteListener:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self._unsent: dict[str, tuple[int, float | None]] = {}
        self._known: set[str] = set()
        self._sent_at = 0.0

    def note(self, message: str) -> None:
        self._send([("note", message)])

    def phase(self, name: str) -> None:
        self._send([("phase", name)])

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        self._unsent[trial] = env_steps, episode_return
        if trial not in self._known or time.monotonic() - self._sent_at > REPORT_SECONDS:
            self._known.add(trial)
            self._flush()

    def end(self, trial: str, status: str) -> None:
        self._flush()
        self._send([("end", trial, status)])

    def _flush(self) -> None:
        self._send([("advance", trial, *figures) for trial, figures in self._unsent.items()])
        self._unsent, self._sent_at = {}, time.monotonic()

    def _send(self, calls: list[tuple[Any, ...]]) -> None:
        with self._lock:
            self._pipe.send(calls)


class Worker:
    def __init__(self, lineup: Lineup, fresh: bool) -> None:
        memory = SharedMemory(ctypes.sizeof(Pulse))
        self.lineup, self.pulse = lineup, Pulse.from_buffer(memory.buffer)
        self.pulse.member = NOBODY
        try:
            self.process = start(_train, lineup, memory, fresh=fresh)
        except SendError as error:
            raise PurerlError(
                f"{error} Trials go to new processes if this one cannot fork, or has used a GPU, "
                "called torch.cuda.is_available() or taken gradients. Start the sweep before any "
                "of those, or give settings that cloudpickle can pickle."
            ) from None


def _train(pipe: Connection, lineup: Lineup, memory: SharedMemory) -> None:
    # Ctrl-C reaches the sweep's process, which passes it on as SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    keep_freed_memory()
    listener, pulse = RemoteListener(pipe), Pulse.from_buffer(memory.buffer)
    with isolated(), contextlib.ExitStack() as claims:
        members: list[Seat] = [None] * len(lineup.members)
        for index, trial in enumerate(lineup.members):
            try:
                if trial:
                    claims.enter_context(trial.folder.claimed())
                    members[index] = trial.plan, trial.folder
            except PurerlError as error:
                listener.note(str(error))
        if any(members):
            Population(members, listener, lineup.threads, pulse).train(
                StopRequest([signal.SIGTERM])
            )
