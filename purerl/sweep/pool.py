"""Running a sweep's populations side by side, and surviving those that die."""

import signal
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path

from purerl.config import Experiment
from purerl.runs.folder import RunFolder
from purerl.sweep.seating import Table, seat_trials
from purerl.sweep.trials import Trial, plan_trials
from purerl.sweep.worker import Worker
from purerl.training.loop import NOBODY
from purerl.training.processes import available_cores, stop
from purerl.training.progress import Display
from purerl.training.run import Run
from purerl.training.signals import StopRequest
from purerl.training.sizes import usable_memory

POLL_SECONDS = 0.1


def run_sweep(experiments: Sequence[Experiment], sweep: Path, display: Display) -> list[Run]:
    """Skip finished trials, continue unfinished ones and retry failed ones."""
    ordered = plan_trials(experiments, sweep)
    trials = list(dict.fromkeys(ordered))
    display.expect(
        sum(t.plan.experiment.total_steps for t in trials),
        len(trials),
        not experiments[0].log.progress,
    )
    request = StopRequest()
    with RunFolder(sweep).claimed():
        waiting = [trial for trial in trials if trial.status != "finished"]
        for trial in set(trials) - set(waiting):
            display.end(str(trial.folder.path), "skipped")
        if len(waiting) < len(trials):
            display.note(f"Skipping {len(trials) - len(waiting)} finished trials.")
        with request:
            Pool(seat_trials(waiting, available_cores()), display).run(request)
    if request:
        display.note("The sweep is saved. Run the same command again to continue it.")
    request.pass_on()
    return [Run(trial.folder.path, trial.folder.read_summary()) for trial in ordered]


class Pool:
    def __init__(self, tables: list[Table], display: Display) -> None:
        self.display, self.cores = display, available_cores()
        self.queue = deque(tables)
        self.workers: list[Worker] = []
        for table in tables:
            table.record()

    def run(self, request: StopRequest) -> None:
        try:
            while self.workers or (self.queue and not request):
                while self.queue and not request and self._has_room(self.queue[0]):
                    self.workers.append(Worker(self.queue.popleft()))
                wait([worker.pipe for worker in self.workers], POLL_SECONDS)
                for worker in [*self.workers]:
                    if request:
                        worker.process.terminate()
                    if not self._relay(worker):
                        self.workers.remove(worker)
                        if worker.process.exitcode and not request:
                            self._recover(worker)
        finally:
            for worker in self.workers:
                stop(worker.process)

    def _has_room(self, table: Table) -> bool:
        tables = [table, *(worker.table for worker in self.workers)]
        return len(tables) == 1 or (
            sum(each.threads for each in tables) <= self.cores
            and sum(each.memory for each in tables) <= usable_memory()
            and sum(each.on_gpu for each in tables) <= 1
        )

    def _relay(self, worker: Worker) -> bool:
        """Pass a worker's news on to the display, and say whether it is still alive."""
        alive = worker.process.is_alive()
        try:
            while worker.pipe.poll():
                for method, *arguments in worker.pipe.recv():
                    getattr(self.display, method)(*arguments)
        except (EOFError, OSError):
            worker.process.join(POLL_SECONDS)
        return alive

    def _recover(self, worker: Worker) -> None:
        """Fail the member that killed the process. Its fellows go on from their checkpoints."""
        table, seat = worker.table, worker.busy[0]
        unfinished = [trial for trial in table.trials if trial.status == "interrupted"]
        if seat == NOBODY and len(unfinished) > 1:  # Alone, each shows whether it was the cause.
            retries = [Table([trial], table.threads) for trial in unfinished]
            for retry in retries:
                retry.record()
            self.queue.extend(retries)
            return
        for culprit in unfinished:
            if seat == NOBODY or culprit is table.seats[seat]:
                self._fail(culprit, worker.process.exitcode or 0)
        seats = [
            trial if trial and trial.status == "interrupted" else None for trial in table.seats
        ]
        if any(seats):
            self.queue.appendleft(Table(seats, table.threads))

    def _fail(self, trial: Trial, code: int) -> None:
        cause = f"exit code {code}" if code > 0 else signal.strsignal(-code)
        failure = {"status": "failed", "error": f"Its process died ({cause})."}
        trial.folder.write_summary(trial.folder.read_summary() | failure)
        self.display.end(str(trial.folder.path), "failed")
