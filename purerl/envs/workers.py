"""Copies of an environment, shared out among worker processes that write to shared memory."""

import contextlib
import gc
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import optree

from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.envs.copies import Copies
from purerl.envs.source import Arrays, Outcomes, Source, TimeStep
from purerl.system.doorbell import Doorbell
from purerl.system.processes import Child, SharedMemory, start

CLOSING_SECONDS = 5
STEP, LAST_STEP, MESSAGE = range(3)
"""What a doorbell means. After a rollout's `LAST_STEP` a worker sends its final infos, and leaves
its core to the learner."""


class WorkerError(RuntimeError):
    """An exception in a worker, with its traceback as the message."""


class Job(NamedTuple):
    make: Callable[[int], Any]
    """It takes the number of a copy."""
    seed: int
    spec: Spec
    slots: int
    own: slice

    def open(self, timestep: TimeStep, outcomes: Outcomes) -> Copies:
        envs = [self.make(copy) for copy in range(self.own.start, self.own.stop)]
        return Copies(
            envs, (self.spec, *_part(self.own, timestep, outcomes)), self.seed, self.own.start
        )


class Bells(NamedTuple):
    request: Doorbell
    answer: Doorbell
    meaning: Any
    """A shared byte. It holds the request, and then `MESSAGE` if the answer is in the pipe."""


class Workers(Source):
    """Workers are fresh interpreters that import no torch, and end when their pipe closes.

    With `forks`, they are forks instead, which start at once and are called by doorbell. This
    process then steps the first share itself.
    """

    def __init__(
        self, make: Callable[[int], Any], arrays: Arrays, seed: int, shares: int, forks: bool
    ) -> None:
        super().__init__(*arrays)
        slots = len(self.timestep.start)
        memory, shared = _share(self.spec, slots)
        self._shares = [
            slice(int(copies[0]), int(copies[-1]) + 1)
            for copies in np.array_split(np.arange(slots), min(shares, slots))
        ]
        jobs = [Job(make, seed, self.spec, slots, own) for own in self._shares]
        own_job = jobs.pop(0) if forks else None
        self._local: Copies | None = None
        self._children: list[Child] = []
        self._bells: list[Bells] = []
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            for job in jobs:
                self._start(memory, job, forks)
            self._local = own_job.open(self.timestep, self.outcomes) if own_job else None
            if any(list(map(self._answer, self._children))):  # A wrapper may change the reward.
                self.task_reward = np.zeros_like(self.outcomes.reward)
            on_error.pop_all()
        if self._local:
            self._local.final_infos = self.final_infos
            if self.task_reward is not None:
                self._local.task_reward = self.task_reward[:, self._shares[0]]
        self._last = len(self.outcomes.reward) - 1
        self._pair_arrays(slice(jobs[0].own.start, slots), *shared)

    def reset(self, seed: int) -> None:
        self._ask("reset", [seed] * len(self._shares))
        for own, shared in self._observed:
            own[...] = shared

    def step(self, t: int) -> None:
        for own, shared in self._actions:
            shared[...] = own
        if self._local:
            for request, _, meaning in self._bells:
                meaning[0] = LAST_STEP if t == self._last else STEP
                request.ring()
            self._local.step(t)
            for child, (_, answer, meaning) in zip(self._children, self._bells, strict=True):
                if not answer.wait(may_ring=child.is_alive) or meaning[0] == MESSAGE:
                    self._answer(child)
        else:
            self._ask("step", [0] * len(self._shares))
        for own, shared in self._observed:
            own[...] = shared
        for own, shared in self._rows:
            own[t] = shared

    def state_dict(self) -> list[Any]:
        """One state for each copy, as `Copies` gives, so that either can go on from the other's."""
        return [copy for share in self._ask("state_dict", None) for copy in share]

    def restore(self, state: list[Any]) -> bool:
        if isinstance(state[0], list):  # Version 0.3 kept a list for each worker.
            state = [copy for share in state for copy in share]
        for own, shared in self._observed:
            shared[...] = own
        return all(self._ask("restore", [state[own] for own in self._shares]))

    def save_generators(self) -> list[Any]:
        return self._ask("save_generators", None)

    def load_generators(self, state: Any) -> None:
        if isinstance(state, list) and len(state) == len(self._shares):
            self._ask("load_generators", state)

    def render(self) -> Any:
        return self._ask("render", None)[0]

    def close(self) -> None:
        self._send([None] * len(self._children))
        for child in self._children:
            child.pipe.close()
        children, local, self._children, self._local = self._children, self._local, [], None
        for child in children:
            child.stop(CLOSING_SECONDS)
        if local:
            local.close()

    def _start(self, memory: SharedMemory, job: Job, forks: bool) -> None:
        if forks:
            self._bells.append(Bells(Doorbell(), Doorbell(), SharedMemory(1).buffer))
            child = start(_work, memory, job, self._bells[-1])
        else:
            child = start(_work, memory, job, None, fresh=True, linger=CLOSING_SECONDS)
        self._children.append(child)

    def _pair_arrays(self, theirs: slice, timestep: TimeStep, row: Outcomes, score: Any) -> None:
        """For the workers' slots, each array that a step copies, with its twin in shared memory."""
        own, own_rows = _part(theirs, self.timestep, self.outcomes._replace(valid=None))
        shared, shared_row = _part(theirs, timestep, row._replace(valid=None))
        self._actions = _pairs(own.action, shared.action)
        self._observed = _pairs(*((x.observation, x.mask, x.start) for x in (own, shared)))
        self._rows = [(rows, twin[0]) for rows, twin in _pairs(own_rows, shared_row)]
        if self.task_reward is not None:
            self._rows.append((self.task_reward[:, theirs], score[theirs]))

    def _ask(self, method: str, arguments: list[Any] | None) -> list[Any]:
        """Call a method of each share's `Copies`."""
        given = [()] * len(self._shares) if arguments is None else [(each,) for each in arguments]
        self._send([(method, own) for own in given[bool(self._local) :]])
        results = [getattr(self._local, method)(*given[0])] if self._local else []
        return results + list(map(self._answer, self._children))

    def _send(self, messages: list[Any]) -> None:
        for request, _, meaning in self._bells:
            meaning[0] = MESSAGE
            request.ring()
        for child, message in zip(self._children, messages, strict=True):
            with contextlib.suppress(OSError):  # `_answer` reports a dead worker.
                child.pipe.send(message)

    def _answer(self, child: Child) -> Any:
        try:
            result, infos = child.pipe.recv()
        except (EOFError, ConnectionError):
            result = PurerlError(f"An environment worker died with exit code {child.wait()}.")
        if isinstance(result, Exception):
            self.close()
            raise result
        self.final_infos += infos
        return result


def _part(own: slice, timestep: Any, outcomes: Any) -> tuple[Any, Any]:
    return optree.tree_map(lambda x: x[own], timestep), optree.tree_map(
        lambda x: x[:, own], outcomes
    )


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


def _serve(pipe: Connection, memory: SharedMemory, job: Job, bells: Bells | None) -> None:
    timestep, row, score = _share(job.spec, job.slots, memory)[1]
    with contextlib.closing(job.open(timestep, row)) as copies:

        def call(method: str, arguments: tuple[Any, ...]) -> Any:
            copies.outcomes.clear()
            result = getattr(copies, method)(*arguments)
            if copies.task_reward is not None:
                score[job.own] = copies.task_reward[0]
            return result

        def answer(result: Any) -> None:
            pipe.send((result, copies.final_infos))
            copies.final_infos.clear()

        answer(copies.task_reward is not None)
        while True:
            meaning = MESSAGE
            while bells and bells.request.wait(spin=meaning == STEP):
                if (meaning := bells.meaning[0]) == MESSAGE:
                    break
                call("step", (0,))
                if reports := meaning == LAST_STEP and copies.final_infos:
                    bells.meaning[0] = MESSAGE
                bells.answer.ring()
                if reports:
                    answer(None)
            if (request := pipe.recv()) is None:
                return
            answer(call(*request))


def _work(pipe: Connection, memory: SharedMemory, job: Job, bells: Bells | None) -> None:
    gc.freeze()  # A fork must not finalise its parent's garbage, such as tensors on a GPU.
    # The trainer gets this signal too, and needs its workers while it saves.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _serve(pipe, memory, job, bells)
    except Exception as error:
        traced = WorkerError(f"{error!r} in a worker:\n{traceback.format_exc()}")
        with contextlib.suppress(OSError):
            pipe.send((error if isinstance(error, PurerlError) else traced, []))
