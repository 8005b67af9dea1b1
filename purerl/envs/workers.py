"""Copies of an environment, shared out among worker processes that write to shared memory."""

import contextlib
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import optree

from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.envs.copies import Copies
from purerl.envs.source import Outcomes, Source, TimeStep
from purerl.system.processes import Child, SharedMemory, start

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
        memory, (self._shared_timestep, self._shared_row, self._shared_score) = _share(spec, slots)
        self._children: list[Child] = []
        for copies in np.array_split(np.arange(slots), min(workers, slots)):
            job = memory, make, seed, spec, slots, slice(int(copies[0]), int(copies[-1]) + 1)
            self._children.append(start(_work, *job, fresh=True, linger=CLOSING_SECONDS))
        self._prepare(seed, stock=True, tapped=any(self._answers()))
        self._timestep_pairs = _pairs(timestep, self._shared_timestep)
        self._outcome_pairs = _pairs(outcomes, self._shared_row)

    def reset(self, seed: int) -> None:
        self._ask("reset", [seed] * len(self._children))
        self._read_timestep()

    def step(self, t: int) -> None:
        for own, shared in zip(self.timestep.action, self._shared_timestep.action, strict=True):
            shared[:] = own
        self._shared_row.clear()
        self._ask("step", [0] * len(self._children))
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
        return len(state) == len(self._children) and all(self._ask("restore", state))

    def save_generators(self) -> list[Any]:
        return self._ask("save_generators", None)

    def load_generators(self, state: Any) -> None:
        if isinstance(state, list):
            self._ask("load_generators", state)

    def render(self) -> Any:
        return self._ask("render", None)[0]

    def close(self) -> None:
        for child in self._children:
            with contextlib.suppress(OSError), child.pipe:
                child.pipe.send(None)
        for child in self._children:
            child.stop(CLOSING_SECONDS)

    def _read_timestep(self) -> None:
        for own, shared in self._timestep_pairs:
            own[:] = shared

    def _ask(self, method: str, arguments: list[Any] | None) -> list[Any]:
        for index, child in enumerate(self._children):
            with contextlib.suppress(ConnectionError):  # `_answers` reports a dead worker.
                child.pipe.send((method, () if arguments is None else (arguments[index],)))
        return self._answers()

    def _answers(self) -> list[Any]:
        results = []
        for child in self._children:
            try:
                result, infos = child.pipe.recv()
            except (EOFError, ConnectionError):
                result = PurerlError(f"An environment worker died with exit code {child.wait()}.")
            if isinstance(result, Exception):
                self.close()
                raise result
            results.append(result)
            self.final_infos += infos
        return results


def _pairs(own: Any, shared: Any) -> list[tuple[Any, Any]]:
    return list(zip(optree.tree_leaves(own), optree.tree_leaves(shared), strict=True))


def _share(spec: Spec, slots: int, given: SharedMemory | None = None) -> tuple[SharedMemory, Any]:
    """A timestep, one row of outcomes and its score, in the given memory or else in new."""
    row = Outcomes.empty(spec, 1, slots)
    template: Any = TimeStep.empty(spec, slots), row, row.reward[0]
    arrays, structure = optree.tree_flatten(template)
    # Each array begins on a cache line.
    *offsets, size = np.cumsum([0, *(-(-array.nbytes // 64) * 64 for array in arrays)]).tolist()
    memory, shared = given or SharedMemory(size), []
    for initial, offset in zip(arrays, offsets, strict=True):
        shared.append(np.ndarray(initial.shape, initial.dtype, memory.buffer, offset))
        if not given:
            shared[-1][...] = initial
    return memory, structure.unflatten(shared)


def _serve(
    pipe: Connection, memory: SharedMemory, make: Any, seed: int, spec: Spec, slots: int, own: slice
) -> None:
    timestep, row, score = _share(spec, slots, memory)[1]
    own_timestep: Any = optree.tree_map(lambda array: array[own], timestep)
    own_row: Any = optree.tree_map(lambda array: array[:, own], row)
    envs = [make(copy) for copy in range(own.start, own.stop)]
    with contextlib.closing(
        Copies(envs, spec, own_timestep, own_row, own.start, seed=seed)
    ) as copies:
        pipe.send((copies.task_reward is not None, []))
        while (request := pipe.recv()) is not None:
            result = getattr(copies, request[0])(*request[1])
            score[own] = copies.score[0]
            pipe.send((result, copies.final_infos))
            copies.final_infos.clear()


def _work(pipe: Connection, *job: Any) -> None:
    # The trainer gets this signal too, and needs its workers while it saves.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _serve(pipe, *job)
    except Exception as error:
        traced = WorkerError(f"{error!r} in a worker:\n{traceback.format_exc()}")
        with contextlib.suppress(OSError):
            pipe.send((error if isinstance(error, PurerlError) else traced, []))
