"""Weights & Biases as a copy of the local metrics, which can never hold up training.

W&B runs in a worker process that all live loggers share. Inside the training process it would set
an environment variable, start threads that do not survive a fork, and add an exit hook that waits
for ever during an outage. A process can be killed.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar, Literal

from purerl.runs.wandb_worker import Message, messages, one_line, start_server

START_SECONDS = 15.0
"""How long W&B's server has to open a run before it is recorded offline."""
FLUSH_SECONDS = 30.0
"""How long after `finish` a run is waited for. A short run may spend START_SECONDS of it."""
EXIT_SECONDS = 3.0
"""How long an idle worker has to exit before it is killed."""


class WandbLogger:
    """One run in W&B. Only `wait` blocks, and trouble becomes a line through `notify`.

    `notify` is called from another thread. The same `run_id` again continues the run.
    """

    def __init__(
        self,
        *,
        mode: Literal["offline", "online"],
        project: str,
        entity: str | None,
        group: str | None,
        tags: Sequence[str],
        run_id: str,
        folder: Path,
        config: dict[str, Any],
        notify: Callable[[str], None],
    ) -> None:
        self._notify = notify
        self._done = threading.Event()
        self._deadline: float | None = None
        self._worker: _Worker | None = None
        folder = folder.absolute()
        try:
            self._worker, self._key = _Worker.join(self._receive, folder)
        except OSError as error:
            notify(f"W&B could not start ({one_line(error)}). Local files are complete.")
        self._send(
            open={
                "mode": mode,
                "project": project,
                "entity": entity,
                "group": group,
                "tags": list(tags),
                "id": run_id,
                "name": folder.name,
                "dir": folder,
                "config": config,
            }
        )

    def log(self, row: dict[str, Any]) -> None:
        """Add a row. Its `env_steps` is the x axis of its other values."""
        self._send(row=row)

    def finish(self, summary: dict[str, Any], policy_file: Path | None, failed: bool) -> None:
        """Begin to close the run, with the policy as a model artifact. Later calls do nothing."""
        policy_file = policy_file and policy_file.absolute()
        self._send(finish={"summary": summary, "policy_file": policy_file, "failed": failed})
        self._deadline = self._deadline or time.monotonic() + FLUSH_SECONDS

    def wait(self) -> None:
        """Block until the run is flushed, or FLUSH_SECONDS after `finish`.

        A run that was never finished is closed as failed.
        """
        self.finish({}, None, failed=True)
        assert self._deadline is not None
        worker, self._worker = self._worker, None
        if worker is None:
            return
        try:
            if not self._done.wait(max(0, self._deadline - time.monotonic())):
                self._notify(
                    f"W&B did not finish in {FLUSH_SECONDS:g} s. To upload the rest later, "
                    "run `wandb sync --include-online` in the run's folder."
                )
        finally:
            worker.leave(self._key)

    def _send(self, **request: Any) -> None:
        if self._worker is not None and self._deadline is None and not self._done.is_set():
            # A copy, as the caller may go on to change its own, and one that needs no torch.
            plain = json.loads(json.dumps(request, default=_plain, skipkeys=True))
            self._worker.outbox.put({"key": self._key, **plain})

    def _receive(self, reply: Message) -> None:
        if self._done.is_set():
            return
        if "note" in reply:
            self._notify(reply["note"])
        if "done" in reply:
            self._done.set()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class _Worker:
    """The worker process, from its first logger's start to its last one's `wait`."""

    _shared: ClassVar["_Worker | None"] = None
    _lock: ClassVar[threading.Lock] = threading.Lock()

    @classmethod
    def join(cls, receive: Callable[[Message], None], folder: Path) -> tuple["_Worker", int]:
        """The shared worker, and the key under which `receive` gets its replies."""
        with cls._lock:
            if cls._shared is None or not cls._shared._child.is_alive():
                cls._shared = cls(folder)
            worker = cls._shared
            key = next(worker._keys)
            worker._receivers[key] = receive
            return worker, key

    @classmethod
    def forget(cls) -> None:
        """A forked child has none of the threads that serve its parent's worker."""
        cls._shared, cls._lock = None, threading.Lock()

    def __init__(self, folder: Path) -> None:
        self._child = start_server(folder, START_SECONDS, FLUSH_SECONDS)
        self._keys = itertools.count()
        self._receivers: dict[int, Callable[[Message], None]] = {}
        self.outbox: SimpleQueue[Message | None] = SimpleQueue()
        for target in (self._write, self._read):
            threading.Thread(target=target, name="wandb-logger", daemon=True).start()

    def leave(self, key: int) -> None:
        with self._lock:
            del self._receivers[key]
            if self._receivers:
                return
            if _Worker._shared is self:
                _Worker._shared = None
        self.outbox.put(None)
        self._child.stop(EXIT_SECONDS)

    def _write(self) -> None:
        with suppress(OSError):  # `_read` reports a dead worker.
            for request in itertools.chain(iter(self.outbox.get, None), [None]):
                self._child.pipe.send(request)

    def _read(self) -> None:
        for reply in messages(self._child.pipe):
            if receive := self._receivers.get(reply["key"]):
                receive(reply)
        note = "W&B's process stopped unexpectedly. Local files are complete."
        for receive in list(self._receivers.values()):
            receive({"note": note, "done": True})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Worker.forget)
