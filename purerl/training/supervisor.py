"""When one member is restored, logged, evaluated and saved."""

import time
from typing import Any

from purerl.runs.checkpoints import Checkpoints
from purerl.runs.files import write_file
from purerl.training.journal import Journal
from purerl.training.member import Member
from purerl.training.scores import Scores

EVALUATIONS_PER_RUN = 5


class Supervisor:
    def __init__(self, member: Member, journal: Journal, runtime: dict[str, Any]) -> None:
        """runtime: what, beside the settings, a run's rounding depends on."""
        self.member, self.journal, self.runtime = member, journal, runtime
        self.experiment, self.note = member.experiment, journal.listener.note
        self.checkpoints = Checkpoints(journal.folder)
        self.scores = Scores(self.experiment.eval, self.checkpoints, self.note)
        self._saved_steps = self._seen_steps = 0
        self._saved_at = time.perf_counter()

    def start(self, facts: dict[str, Any]) -> None:
        """Begin the member, or bring it back from the newest checkpoint."""
        if not (saved := self._restore() if self.checkpoints.all() else None):
            self.member.begin()
        self._saved_steps = self._seen_steps = self.member.env_steps
        self._saved_at = time.perf_counter()
        self.journal.begin(self.runtime | facts | self._figures(), saved)

    def after_iteration(self) -> None:
        member, experiment = self.member, self.experiment
        before, steps, self._seen_steps = self._seen_steps, member.env_steps, member.env_steps
        self.journal.listener.advance(self.journal.name, steps, member.recent_return)
        if steps >= experiment.total_steps:
            return  # `finish` does the rest.

        def crossed(every: int | None) -> bool:
            return every is not None and steps // every > before // every

        every = experiment.eval.every or -(-experiment.total_steps // EVALUATIONS_PER_RUN)
        evaluate = crossed(every) and bool(experiment.eval.episodes) and member.evaluates_in_mid_run
        if evaluate or crossed(experiment.log.every):
            self._log(evaluate)
        seconds = experiment.checkpoint.seconds
        if crossed(experiment.checkpoint.every) or (
            seconds and time.perf_counter() - self._saved_at > seconds
        ):
            self.save()

    def finish(self, *, evaluate: bool) -> None:
        """End at `total_steps`, or earlier with a checkpoint to go on from."""
        steps = self.member.env_steps
        if evaluate and self.experiment.eval.episodes and not self.scores.at(steps):
            if steps > self._saved_steps:
                self.save()  # An evaluation that fails must not cost the training.
            self._log(evaluate=True)
        elif evaluate and self.journal.logged_steps < steps:
            self._log(evaluate=False)
        self.save()
        ending: dict[str, Any] = {"status": "finished"} if self.member.is_done else {}
        if score := self.scores.at(steps):
            ending |= {"eval_return": score.mean, "eval_cut_off": score.cut_off}
        self.journal.write_summary(ending)
        if self.journal.wandb:  # The checkpoint would also upload the optimiser and environments.
            write_file(self.checkpoints.policy, self.member.policies_as_data())
        self.journal.end(self.checkpoints.policy)

    def save(self) -> None:
        member = self.member
        member.require_finite_weights()
        own = {"runtime": self.runtime} | self.scores.state_dict() | self.journal.state_dict()
        keep = self.experiment.checkpoint.keep
        self.checkpoints.save(member.env_steps, member.save(self.checkpoints) | own, keep)
        self.journal.write_summary(self._figures())
        self._saved_at, self._saved_steps = time.perf_counter(), member.env_steps

    def _restore(self) -> dict[str, Any]:
        path, saved = self.checkpoints.read("last", self.note, whole=True)
        if not self.member.restore(saved, path, self.checkpoints):
            self.note(
                "The environments' state could not be restored, so their open episodes restart."
            )
        now, then = self.runtime, saved["runtime"]
        if changes := [
            f"{k} was {v}, now {now.get(k)}" for k, v in then.items() if now.get(k) != v
        ]:
            self.note(f"Rounding may differ from an unbroken run: {'; '.join(changes)}.")
        self.checkpoints.set_aside_after(path)
        self.scores.restore(saved)
        return saved

    def _log(self, evaluate: bool) -> None:
        row = self.journal.timings(self.member.env_steps) | self.member.take_metrics()
        self.journal.log(row, self.scores.evaluate(self.member) if evaluate else {})

    def _figures(self) -> dict[str, Any]:
        return {
            "env_steps": self.member.env_steps,
            "train_return": self.member.recent_return,
            "best_eval_return": (best := self.scores.best) and best.mean,
            "best_eval_cut_off": best and best.cut_off,
        }
