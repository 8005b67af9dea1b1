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
_import_lock, _reply_lock = threading.Lock(), threading.Lock()


def serve(pipe: Connection, folder: Path, start_seconds: float, logger: Callable[..., Any]) -> None:
    """Give each run a thread, so that one that hangs holds up no other.

    `logger` opens a run in yet another process, as the trainer did in this one.
    """
    os.environ.setdefault("WANDB_CACHE_DIR", str(folder / "wandb/cache"))
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.pop("WANDB_SERVICE", None)  # The service of the parent's own W&B runs.
    runs: dict[int, RunThread] = {}
    for request in messages(pipe):
        if "open" in request:
            runs[request["key"]] = RunThread(pipe, request, start_seconds, logger)
        else:
            runs[request["key"]].requests.put(request)
    for run in runs.values():
        run.requests.put({"finish": {"summary": {}, "policy_file": None, "failed": True}})
    for run in runs.values():
        run.join()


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


class RunThread(threading.Thread):
    """One W&B run, from its opening to its exit code."""

    def __init__(self, pipe: Connection, request: Message, patience: float, logger: Any) -> None:
        super().__init__(daemon=True)
        self.requests: SimpleQueue[Message] = SimpleQueue()
        self._pipe, self._key, self._options = pipe, request["key"], request["open"]
        self._patience, self._logger = patience, logger
        self._failed_actions: set[str] = set()
        self.start()

    def run(self) -> None:
        with self._reporting("record this run"):
            if (run := self._open()) is None:
                self._hand_over()
            else:
                self._record(run)
        self._reply(done=True)

    def _open(self) -> Any:
        """The W&B run, or None if it must start again offline in another process."""
        with _import_lock:
            import wandb

        options = dict(self._options)
        folder = options.pop("folder")
        options |= {"id": options.pop("run_id"), "name": Path(folder).name, "dir": folder}

        def init(mode: str) -> Any:
            # Rows carry no step of their own, so those of a resumed run are added, not dropped.
            given: Message = options | {"mode": mode}
            return wandb.init(**given, resume="allow", reinit="create_new", settings=SETTINGS)

        if self._options["mode"] == "offline":
            return init("offline")
        try:
            if within(self._patience, lambda: wandb.login(prompt=False, verify=False)):
                return within(self._patience, lambda: init("online"))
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
        """After a failed start, W&B's service holds the run's id and refuses to open it again."""
        changes = {"mode": "offline", "folder": Path(self._options["folder"])}
        logger = self._logger(**self._options | changes, notify=self._note)
        while "row" in (request := self.requests.get()):
            logger.log(request["row"])
        logger.finish(**request["finish"])
        logger.wait()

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
        self._reply(note=text)

    def _reply(self, **message: Any) -> None:
        with _reply_lock, suppress(OSError):  # The trainer has gone.
            self._pipe.send({"key": self._key, **message})
