"""One population in a process of its own, which tells the sweep's display how it goes."""

import contextlib
import ctypes
import signal
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from purerl.core.errors import PurerlError
from purerl.runs.fingerprinting import reseed_own_generators
from purerl.sweep.grouping import Lineup
from purerl.system.allocator import keep_freed_memory
from purerl.system.isolation import isolated
from purerl.system.processes import SharedMemory, start
from purerl.system.sending import SendError
from purerl.system.stopping import StopRequest
from purerl.training.population import Claim, Population
from purerl.training.watchdog import NOBODY, Pulse

REPORT_SECONDS = 0.2


class RemoteListener:
    """Sends each call down the pipe, but a trial's steps only now and then."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self._latest: dict[str, tuple[int, float | None]] = {}
        self._due: dict[str, float] = {}

    def note(self, message: str) -> None:
        self._send("note", message)

    def phase(self, name: str) -> None:
        self._send("phase", name)

    def advance(self, trial: str, env_steps: int, episode_return: float | None) -> None:
        self._latest[trial] = env_steps, episode_return
        if (now := time.monotonic()) > self._due.get(trial, 0):
            self._due[trial] = now + REPORT_SECONDS
            self._send("advance", trial, env_steps, episode_return)

    def end(self, trial: str, status: str) -> None:
        if trial in self._latest:
            self._send("advance", trial, *self._latest[trial])
        self._send("end", trial, status)

    def _send(self, *call: Any) -> None:
        with self._lock:
            self._pipe.send(call)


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
        members: list[Claim] = [None] * len(lineup.members)
        for index, trial in enumerate(lineup.members):
            try:
                if trial:
                    claims.enter_context(trial.folder.claimed())
                    members[index] = trial.plan, trial.folder
            except PurerlError as error:
                listener.note(str(error))
        if any(members):
            reseed_own_generators(lineup.trials[0].plan.experiment)
            population = Population(members, listener, lineup.threads, pulse)
            population.train(StopRequest([signal.SIGTERM]))
