"""The process that talks to W&B for the loggers of one training process. It imports no torch.

Each message has the `key` of its logger. A run's requests are `open`, any number of `row`, and
`finish`. Its replies are any number of `note`, and `done`. `None` ends the process.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from purerl.system.processes import Child, start

Message = dict[str, Any]

# W&B's own checks of the machine would describe this process, not the training, and cost CPU.
SETTINGS = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    # If this process is killed during an outage, the rows are on disk for `wandb sync`.
    "x_transaction_log_flush_interval": 1,
}


def start_server(folder: Path, start_seconds: float, flush_seconds: float) -> Child:
    """With no terminal to prompt on. If the trainer dies, it still flushes the open runs."""
    return start(_serve, folder, start_seconds, flush_seconds, detached=True, linger=flush_seconds)


def _serve(pipe: Connection, folder: Path, start_seconds: float, flush_seconds: float) -> None:
    os.environ.setdefault("WANDB_CACHE_DIR", str(folder / "wandb/cache"))
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.pop("WANDB_SERVICE", None)  # The service of the parent's own W&B runs.
    Server(pipe, start_seconds, lambda: start_server(folder, start_seconds, flush_seconds)).serve()


def messages(pipe: Connection) -> Iterator[Message]:
    """Until `None`, or until the other end has gone."""
    with suppress(EOFError, OSError):
        yield from iter(pipe.recv, None)


def one_line(error: BaseException) -> str:
    return (" ".join(str(error).split()) or type(error).__name__)[:300].rstrip(".")


def within(seconds: float, call: Callable[[], Any]) -> Any:
    """The result of a call, which is left behind on its own thread if it takes too long."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return future.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer in {seconds:g} s") from None


class Server:
    """Gives each run a thread, so that one that hangs holds up no other."""

    def __init__(self, pipe: Connection, start_seconds: float, again: Callable[[], Child]) -> None:
        """`again` starts another server like this one."""
        self.start_seconds, self.import_lock = start_seconds, threading.Lock()
        self._pipe, self._reply_lock = pipe, threading.Lock()
        self._again, self._offline_lock = again, threading.Lock()
        self._offline: Child | None = None

    def serve(self) -> None:
        runs: dict[int, RunThread] = {}
        for request in messages(self._pipe):
            if "open" in request:
                runs[request["key"]] = RunThread(self, request["key"], request["open"])
            else:
                runs[request["key"]].requests.put(request)
        abandoned: Message = {"summary": {}, "policy_file": None, "failed": True}
        for key, run in runs.items():
            run.requests.put({"key": key, "finish": abandoned})
        for run in runs.values():
            run.join()
        if self._offline is not None:
            self._offline.pipe.send(None)
            self._offline.wait()

    def reply(self, message: Message) -> None:
        with self._reply_lock, suppress(OSError):  # The trainer has gone.
            self._pipe.send(message)

    def forward_offline(self, request: Message) -> None:
        """Pass a request to a second server, whose replies go on to the trainer.

        After a failed start, W&B's service still holds the run's id and refuses to open it again.
        """
        with self._offline_lock:
            if self._offline is None:
                self._offline = self._again()
                threading.Thread(target=self._relay, args=[self._offline], daemon=True).start()
            self._offline.pipe.send(request)

    def _relay(self, offline: Child) -> None:
        for message in messages(offline.pipe):
            self.reply(message)


class RunThread(threading.Thread):
    """One W&B run, from its opening to its exit code."""

    def __init__(self, server: Server, key: int, options: Message) -> None:
        super().__init__(daemon=True)
        self.requests: SimpleQueue[Message] = SimpleQueue()
        self._server = server
        self._key = key
        self._options = options
        self._failed_actions: set[str] = set()
        self.start()

    def run(self) -> None:
        with self._reporting("record this run"):
            run = self._open()
            if run is None:
                self._hand_over()
                return
            self._record(run)
        self._server.reply({"key": self._key, "done": True})

    def _open(self) -> Any:
        """The W&B run, or None if it must start again offline in another process."""
        with self._server.import_lock:
            import wandb

        def init(mode: str) -> Any:
            # Rows carry no step of their own, so those of a resumed run are added, not dropped.
            options: Message = self._options | {"mode": mode}
            return wandb.init(**options, resume="allow", reinit="create_new", settings=SETTINGS)

        if self._options["mode"] == "offline":
            return init("offline")
        patience = self._server.start_seconds
        try:
            if within(patience, lambda: wandb.login(prompt=False, verify=False)):
                return within(patience, lambda: init("online"))
        except Exception as error:
            self._note(
                f"W&B could not start online ({one_line(error)}), so it records offline. "
                "To upload later, run `wandb sync` in the run's folder."
            )
            return None
        self._note(
            "W&B has no login, so it records offline. "
            "To upload later, run `wandb login`, then `wandb sync` in the run's folder."
        )
        return init("offline")

    def _hand_over(self) -> None:
        request: Message = {"key": self._key, "open": self._options | {"mode": "offline"}}
        self._server.forward_offline(request)
        while "finish" not in request:
            request = self.requests.get()
            self._server.forward_offline(request)

    def _record(self, run: Any) -> None:
        with self._reporting("set the x axis"):
            run.define_metric("*", step_metric="env_steps")
        while "row" in (request := self.requests.get()):
            with self._reporting("log a row"):
                run.log(request["row"])
        ending = request["finish"]
        with self._reporting("save the summary"):
            run.summary.update(ending["summary"])
        if ending["policy_file"] is not None:
            with self._reporting("save the policy"):
                self._save_policy(run, Path(ending["policy_file"]))
        run.finish(exit_code=int(ending["failed"]))

    def _save_policy(self, run: Any, policy_file: Path) -> None:
        import wandb

        # W&B would stage its copy in the home folder. This one stays with the run, and is still
        # there for a late `wandb sync` after the original has been pruned or replaced.
        staging = Path(run.dir).parent / "artifact"
        staging.mkdir(exist_ok=True)
        artifact = wandb.Artifact(f"policy-{run.id}", type="model")
        copy = shutil.copyfile(policy_file, staging / policy_file.name)
        artifact.add_file(str(copy), policy="immutable", skip_cache=True)
        run.log_artifact(artifact)

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        """Turn an error into one line, the first time that this action fails."""
        try:
            yield
        except Exception as error:
            if action not in self._failed_actions:
                self._failed_actions.add(action)
                self._note(f"W&B could not {action} ({one_line(error)}). Local files are complete.")

    def _note(self, text: str) -> None:
        self._server.reply({"key": self._key, "note": text})
