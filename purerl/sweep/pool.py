"""Running a sweep's populations side by side, and surviving those that die."""

import signal
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path

from purerl.config import Experiment
from purerl.runs.fingerprinting import provenances
from purerl.runs.folder import RunFolder
from purerl.sweep.grouping import Lineup, form_populations
from purerl.sweep.matching import find_folders
from purerl.sweep.trials import Trial, plan_trials
from purerl.sweep.worker import Worker
from purerl.system.isolation import let_others_run
from purerl.system.memory import usable_memory
from purerl.system.processes import available_cores, can_fork
from purerl.system.progress import Display
from purerl.system.stopping import StopRequest
from purerl.training.run import Run, train_as_before
from purerl.training.scores import CUT_OFF
from purerl.training.watchdog import NOBODY

POLL_SECONDS = 0.1


def run_sweep(experiments: Sequence[Experiment], sweep: Path, display: Display) -> list[Run]:
    """Skip finished trials, continue unfinished ones and retry failed ones."""
    request = StopRequest()
    with provenances(experiments, strict=True) as origins:
        planned = plan_trials(experiments, origins, sweep)
        distinct = {own.identity.key: (plan, group, own) for plan, group, own in planned}
        display.expect(
            sum(plan.experiment.total_steps for plan, _, _ in distinct.values()),
            len(distinct),
            not experiments[0].log.progress,
        )
        with RunFolder(sweep).claimed():
            folders = find_folders(sweep, [own for *_, own in distinct.values()], display.note)
            trials = {
                key: Trial(plan, folder, group)
                for (key, (plan, group, _)), folder in zip(distinct.items(), folders, strict=True)
            }
            waiting = [trial for trial in trials.values() if not trial.is_done]
            for trial in set(trials.values()) - set(waiting):
                display.end(str(trial.folder.path), "skipped")
            if len(waiting) < len(trials):
                display.note(f"Skipping {len(trials) - len(waiting)} finished trials.")
            with request:
                Pool(form_populations(waiting, available_cores()), display).run(request)
    if request:
        display.note("The sweep is saved. Run the same command again to continue it.")
    request.pass_on()
    folders = [trials[own.identity.key].folder for *_, own in planned]
    runs = [Run(folder.path, folder.read_summary()) for folder in folders]
    if any(run.summary.get("eval_cut_off") for run in runs):
        display.note(CUT_OFF)
    return runs


def run_lone_trial(experiment: Experiment, sweep: Path, label: str, display: Display) -> Run:
    """One trial for another launcher, such as submitit's. A pre-empted job continues."""
    with provenances([experiment], strict=True) as origins:
        ((plan, group, request),) = plan_trials([experiment], origins, sweep)
        (folder,) = find_folders(sweep, [request._replace(label=label)], display.note)
        run = Run(folder.path, folder.read_summary(), signalled=True)
        # submitit lets a job live through SIGTERM, until its own signal asks for the requeue.
        while run.signalled and not Trial(plan, folder, group).is_done:
            with folder.claimed():
                plan.provenance.write(folder)
                run = train_as_before(plan, folder, {}, display)
    return run


class Pool:
    def __init__(self, lineups: list[Lineup], display: Display) -> None:
        self.display, self.cores = display, available_cores()
        self.queue = deque(lineups)
        self.workers: list[Worker] = []
        for lineup in lineups:
            lineup.record()

    def run(self, request: StopRequest) -> None:
        fresh = bool(self.queue) and not can_fork()
        try:
            while self.workers or (self.queue and not request):
                while self.queue and not request and self._has_room(self.queue[0]):
                    self.workers.append(Worker(self.queue.popleft(), fresh))
                wait([worker.process.pipe for worker in self.workers], POLL_SECONDS)
                let_others_run()
                for worker in [*self.workers]:
                    if request:
                        worker.pulse.stopping = True
                        worker.process.terminate()
                    if worker.pulse.is_frozen():
                        worker.process.stop()
                    if not self._relay(worker):
                        self.workers.remove(worker)
                        if worker.pulse.is_frozen() or (worker.process.exit_code and not request):
                            self._recover(worker)
        finally:
            for worker in self.workers:
                worker.process.stop()

    def _has_room(self, lineup: Lineup) -> bool:
        lineups = [lineup, *(worker.lineup for worker in self.workers)]
        return len(lineups) == 1 or (
            sum(each.threads for each in lineups) <= self.cores
            and sum(each.memory for each in lineups) <= usable_memory()
            and sum(each.runs_alone for each in lineups) <= 1
        )

    def _relay(self, worker: Worker) -> bool:
        """Pass a worker's news on to the display, and say whether it is still alive."""
        alive = worker.process.is_alive()
        try:
            while worker.process.pipe.poll():
                for method, *arguments in worker.process.pipe.recv():
                    getattr(self.display, method)(*arguments)
        except (EOFError, OSError):
            worker.process.wait(POLL_SECONDS)
        return alive

    def _recover(self, worker: Worker) -> None:
        """Fail the member that killed the process. Its fellows go on from their checkpoints."""
        lineup, index = worker.lineup, worker.pulse.member
        unfinished = [trial for trial in lineup.trials if trial.status == "interrupted"]
        if index == NOBODY and len(unfinished) > 1:  # Alone, each shows whether it was the cause.
            retries = [Lineup([trial], lineup.threads) for trial in unfinished]
            for retry in retries:
                retry.record()
            self.queue.extend(retries)
            return
        for culprit in unfinished:
            if index == NOBODY or culprit is lineup.members[index]:
                self._fail(culprit, worker)
        members = [
            trial if trial and trial.status == "interrupted" else None for trial in lineup.members
        ]
        if any(members):
            self.queue.appendleft(Lineup(members, lineup.threads))

    def _fail(self, trial: Trial, worker: Worker) -> None:
        code = worker.process.exit_code or 0
        cause = f"exit code {code}" if code > 0 else signal.strsignal(-code)
        failure = {"status": "failed", "error": f"Its process died ({cause})."}
        if worker.pulse.is_frozen():
            failure["error"] = "It hung, and its process was killed."
            self.display.note(f"{trial.folder.path.name}: {failure['error']}")
        trial.folder.write_summary(trial.folder.read_summary() | failure)
        self.display.end(str(trial.folder.path), "failed")
