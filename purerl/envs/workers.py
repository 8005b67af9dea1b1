"""Copies of an environment, shared out among worker processes that write to shared memory."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import optree

from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.envs.copies import Copies
from purerl.envs.sending import pack, unpack
from purerl.envs.source import Outcomes, Source, TimeStep

CLOSING_SECONDS = 5


class WorkerError(RuntimeError):
    """An exception in a worker, with its traceback as the message."""


class Workers(Source):
    """Workers are fresh interpreters that import no torch, and end when their pipe closes."""

    def __init__(
        self,
        make: Callable[[int], Any],
        workers: int,
        spec: Spec,
        timestep: TimeStep,
        outcomes: Outcomes,
        seed: int,
    ) -> None:
        """`make` takes the number of a copy."""
        super().__init__(spec, timestep, outcomes)
        slots = len(timestep.start)
        self._pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        with tempfile.NamedTemporaryFile(prefix="purerl-") as file:
            self._shared_timestep, self._shared_row, self._shared_score = _shared_arrays(
                file.name, "w+", spec, slots
            )
            for share in np.array_split(np.arange(slots), min(workers, slots)):
                self._start(
                    (make, seed, spec, file.name, slots, slice(int(share[0]), int(share[-1]) + 1))
                )
            self._prepare(seed, stock=True, tapped=any(self._answers()))
        self._timestep_pairs = _pairs(timestep, self._shared_timestep)
        self._outcome_pairs = _pairs(outcomes, self._shared_row)

    def reset(self, seed: int) -> None:
        self._ask("reset", [seed] * len(self._pipes))
        self._read_timestep()

    def step(self, t: int) -> None:
        for own, shared in zip(self.timestep.action, self._shared_timestep.action, strict=True):
            shared[:] = own
        self._shared_row.clear()
        self._ask("step", [0] * len(self._pipes))
        self._read_timestep()
        for own, shared in self._outcome_pairs:
            own[t] = shared[0]
        if self.task_reward is not None:
            self.task_reward[t] = self._shared_score

    def state_dict(self) -> list[Any]:
        return self._ask("state_dict", None)

    def restore(self, state: list[Any]) -> bool:
        for own, shared in self._timestep_pairs:
            shared[:] = own
        return len(state) == len(self._pipes) and all(self._ask("restore", state))

    def save_generators(self) -> list[Any]:
        return self._ask("save_generators", None)

    def load_generators(self, state: Any) -> None:
        if isinstance(state, list):
            self._ask("load_generators", state)

    def render(self) -> Any:
        return self._ask("render", None)[0]

    def close(self) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
            pipe.close()
        for process in self._processes:
            try:
                process.wait(CLOSING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _start(self, job: tuple[Any, ...]) -> None:
        ours, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        theirs.close()
        self._pipes.append(ours)
        ours.send([*sys.path, str(Path.cwd())])
        ours.send_bytes(pack(job))

    def _read_timestep(self) -> None:
        for own, shared in self._timestep_pairs:
            own[:] = shared

    def _ask(self, method: str, arguments: list[Any] | None) -> list[Any]:
        for index, pipe in enumerate(self._pipes):
            with contextlib.suppress(BrokenPipeError):  # `_answers` reports a dead worker.
                pipe.send((method, () if arguments is None else (arguments[index],)))
        return self._answers()

    def _answers(self) -> list[Any]:
        results = []
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            try:
                result, infos = pipe.recv()
            except (EOFError, ConnectionError):
                result, infos = (
                    PurerlError(f"An environment worker died with exit code {process.wait()}."),
                    [],
                )
            if isinstance(result, Exception):
                self.close()
                raise result
            results.append(result)
            self.final_infos += infos
        return results


def _pairs(own: Any, shared: Any) -> list[tuple[Any, Any]]:
    return list(zip(optree.tree_leaves(own), optree.tree_leaves(shared), strict=True))


def _shared_arrays(path: str, mode: Any, spec: Spec, slots: int) -> tuple[TimeStep, Outcomes, Any]:
    row = Outcomes.empty(spec, 1, slots)
    template: Any = TimeStep.empty(spec, slots), row, row.reward[0]
    arrays, structure = optree.tree_flatten(template)
    offsets = np.cumsum([0, *(-(-array.nbytes // 64) * 64 for array in arrays)]).tolist()
    memory = np.memmap(path, np.uint8, mode, shape=offsets[-1])
    shared = [
        np.ndarray(a.shape, a.dtype, memory, offset)
        for a, offset in zip(arrays, offsets, strict=False)
    ]
    for array, initial in zip(shared, arrays, strict=True) if mode == "w+" else ():
        array[...] = initial
    return structure.unflatten(shared)  # type: ignore[return-value]


def _serve(pipe: Connection) -> None:
    sys.path[:] = pipe.recv()
    make, seed, spec, path, slots, share = unpack(pipe.recv_bytes())
    timestep, row, score = _shared_arrays(path, "r+", spec, slots)
    own_timestep: Any = optree.tree_map(lambda array: array[share], timestep)  # type: ignore[arg-type]
    own_row: Any = optree.tree_map(lambda array: array[:, share], row)  # type: ignore[arg-type]
    envs = [make(copy) for copy in range(share.start, share.stop)]
    with contextlib.closing(
        Copies(envs, spec, own_timestep, own_row, share.start, seed=seed)
    ) as copies:
        pipe.send((copies.task_reward is not None, []))
        while (request := pipe.recv()) is not None:
            result = getattr(copies, request[0])(*request[1])
            score[share] = copies.score[0]
            pipe.send((result, copies.final_infos))
            copies.final_infos.clear()


def _main(pipe: Connection) -> None:
    # The trainer gets these signals too, and needs its workers while it saves.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        _serve(pipe)
    except Exception as error:
        # The class by its importable name, as this file runs as `__main__`.
        from purerl.envs.workers import WorkerError

        failure = (
            error
            if isinstance(error, PurerlError)
            else WorkerError(f"{error!r} in a worker:\n{traceback.format_exc()}")
        )
        with contextlib.suppress(OSError):
            pipe.send((failure, []))


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
