"""The driver, which adds the effects to the pure iteration. A run is a population of one."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Sequence

import torch

from purerl.compiler.program import Mode, Outcome, compile_programs
from purerl.core.errors import PurerlError
from purerl.envs.source import require_legal_actions
from purerl.runs.folder import RunFolder
from purerl.system.crowding import yielding_when_crowded
from purerl.system.isolation import let_others_run
from purerl.system.processes import available_cores
from purerl.system.progress import Listener
from purerl.system.stopping import StopRequest
from purerl.trainer.iteration import Iteration
from purerl.training.journal import Journal, versions
from purerl.training.learner import Learner
from purerl.training.member import Member
from purerl.training.members import Members
from purerl.training.plan import Plan
from purerl.training.supervisor import Supervisor
from purerl.training.watchdog import NOBODY, WARNING_SECONDS, Hang, Pulse, watching

Claim = tuple[Plan, RunFolder] | None
"""A trial and its claimed folder. `None` keeps a population's size, and so its rounding."""


class Population:
    """Members of one shape, stepped by the same programs. One that fails leaves the rest be.

    Whoever shares `pulse` can tell which member killed the process, or hangs.
    """

    def __init__(
        self, trials: Sequence[Claim], listener: Listener, threads: int, pulse: Pulse | None = None
    ) -> None:
        self.listener, self.threads, self.size = listener, threads, len(trials)
        self.owns_process, self.pulse = pulse is not None, pulse or Pulse()
        self.pulse.member = NOBODY
        self.deadlines: dict[int, float] = {}
        self.plans = {index: trial[0] for index, trial in enumerate(trials) if trial}
        self.journals = {
            index: Journal(trial[0].experiment, trial[1], listener)
            for index, trial in enumerate(trials)
            if trial
        }
        self.live: dict[int, Member] = {}

    def train(self, stop: StopRequest) -> None:
        """Each journal ends with its run's summary and, if it failed, the error."""
        with contextlib.ExitStack() as stack:
            plan = next(iter(self.plans.values()))
            torch.set_num_threads(plan.torch_threads(self.size, self.threads))
            for journal in self.journals.values():
                stack.callback(journal.close)
                journal.open()
            stack.enter_context(watching(self.pulse, stop.__bool__, self._warn, self._give_up))
            stack.callback(self._close_members)
            try:
                self.start()
                with stop, yielding_when_crowded():
                    self.loop(stop)
            except Exception as error:  # In code that all members share.
                for journal in self.journals.values():
                    if not journal.ended:
                        journal.fail(error)

    def _close_members(self) -> None:
        for member in self.live.values():
            with contextlib.suppress(Hang):
                member.close()

    def loop(self, stop: StopRequest) -> None:
        self._set_deadlines(
            {
                index: time.monotonic() + plan.experiment.max_seconds
                for index, plan in self.plans.items()
                if plan.experiment.max_seconds
            }
        )

        def finish_if_due(member: Member) -> None:
            done, deadline = member.is_done, self.deadlines.get(member.index, math.inf)
            if done or stop or time.monotonic() > deadline:
                self.supervisors[member.index].finish(evaluate=done or not stop)
                self.live.pop(member.index).close()
                self._set_deadlines({k: v for k, v in self.deadlines.items() if k in self.live})

        while self._each(finish_if_due):
            self._each(Member.before_rollout)
            for team, learner in self.learners.items():
                others = [index for index, member in self.live.items() if member.team != team]
                if len(others) < len(self.live):
                    with learner.pausing(others):
                        self._iterate(team, learner)
            self._each(lambda member: self.supervisors[member.index].after_iteration())
            let_others_run()

    def _set_deadlines(self, deadlines: dict[int, float]) -> None:
        self.deadlines, self.pulse.deadline = deadlines, min(deadlines.values(), default=0)

    def _iterate(self, team: str, learner: Learner) -> None:
        learner.actor.noise.upload()
        if learner.trainer.env is None:
            self._step_sources(team, learner)
            learner.actor.timestep.upload()
            learner.outcomes.upload()
        learner.run()
        learner.outcomes.download()
        learner.actor.decisions.download()
        self._each(Member.after_rollout, team)

    def _step_sources(self, team: str, learner: Learner) -> None:
        """`_each`, written out: with one environment, every call here shows in the run's speed."""
        spec, slots, pulse = learner.trainer.spec, learner.trainer.slots, self.pulse
        masked, tick = spec.masked, learner.actor.ticker()
        stepping = [(m, m.source) for m in self.live.values() if m.team == team and m.source]
        for t in range(learner.actor.time):
            tick()
            for member, source in stepping:
                pulse.member = member.index
                try:
                    if masked:
                        now, step = source.timestep, member.env_steps + t * slots
                        require_legal_actions(spec, now.mask, now.acting, step)
                    source.step(t)
                except (Exception, Hang) as error:
                    self._fail(member.index, error)
                    stepping = [pair for pair in stepping if pair[0] is not member]
            pulse.member = NOBODY

    def _each(self, action: Callable[[Member], None], team: str | None = None) -> bool:
        """Act on each live member, or each whose `team` is learning. Returns whether any lives."""
        for index, member in [*self.live.items()]:
            if team is None or member.team == team:
                self.pulse.member = index
                try:
                    action(member)
                except (Exception, Hang) as error:
                    self._fail(index, error)
        self.pulse.member = NOBODY
        return bool(self.live)

    def _fail(self, index: int, error: Exception | Hang) -> None:
        if isinstance(error, Hang):  # The others get back the time that they waited.
            self._set_deadlines({k: v + error.seconds for k, v in self.deadlines.items()})
            error = self._hang_error(index, error)
        if not self.journals[index].ended:  # Else only closing it went wrong.
            self.journals[index].fail(error)
        if member := self.live.pop(index, None):
            with contextlib.suppress(Exception, Hang):  # The first error is the one to tell.
                member.close()

    def _hang_error(self, index: int, hang: Hang) -> PurerlError:
        error = PurerlError(f"Its environment hung: a call did not return in {hang.seconds:.0f} s.")
        self.listener.note(f"{self.journals[index].folder.path.name}: {error}")
        return error

    def _warn(self) -> None:
        if journal := self.journals.get(self.pulse.member):
            self.listener.note(
                f"{journal.folder.path.name}: its environment has not answered for "
                f"{WARNING_SECONDS:.0f} s. If it hangs, Ctrl-C or SIGTERM ends it."
            )

    def _give_up(self, hang: Hang) -> None:
        """Save the others as they are, in mid-rollout, and end the process."""
        if not self.owns_process or (culprit := self.journals.get(self.pulse.member)) is None:
            return
        if not culprit.ended:
            culprit.fail(self._hang_error(self.pulse.member, hang))
        for index, member in self.live.items():
            if not self.journals[index].ended and member.env_steps:
                member.source = None  # Its episodes are ahead of its weights, and so restart.
                self.supervisors[index].save()
        os._exit(1)

    def start(self) -> None:
        plan = next(iter(self.plans.values()))
        experiment, nets = plan.experiment, [agent.nets for agent in plan.agents.values()]
        obstacle = next((each.vmap_obstacle for each in nets if each.vmap_obstacle), None)
        members = Members(
            self.size, torch.device(experiment.device), plan.description(), vmap=obstacle is None
        )
        numbers = experiment.numbers_at(0.0, 0)
        self.learners = {
            team: Learner(team, members, Iteration(*plan.trainer_arguments(team)), numbers)
            for team in plan.agents
        }
        in_sweep = self.owns_process or self.size > 1  # Its other trials have the other cores.
        cores = 1 if in_sweep else min(available_cores(), experiment.threads or sys.maxsize)
        self.live = {k: Member(own, k, self.learners, cores) for k, own in self.plans.items()}
        for note in plan.notes():
            self.listener.note(note)

        began = time.perf_counter()
        compiler = self._compile(plan.compile, obstacle)
        seconds = time.perf_counter() - began
        runtime = {
            "compiled": compiler != "eager",
            "compiler": compiler,
            "threads": self.threads,
            "population": self.size,
            "device": experiment.device,
            "backend": "tensor" if plan.task.tensor_env else "gymnasium",
            "versions": versions(),
        }
        self.supervisors = {
            k: Supervisor(m, self.journals[k], runtime) for k, m in self.live.items()
        }
        facts = {"compile_seconds": seconds, "image_layouts": plan.image_layouts}
        self._each(lambda member: self.supervisors[member.index].start(facts))
        self.listener.phase("training")

    def _compile(self, mode: Mode, obstacle: str | None) -> str:
        programs = [program for each in self.learners.values() for program in each.programs]
        programs += [side.actor.program for m in self.live.values() for side in m.sides.values()]
        compiler, reason = Outcome("eager", None if mode is False else obstacle)
        if not obstacle:
            compiler, reason = compile_programs(
                programs, mode, self.threads, lambda: self.listener.phase("compiling")
            )
        if compiler == "eager" and reason and mode != "auto":
            raise PurerlError(
                f"compile={str(mode).lower()}, but {reason}. Use compile=auto or compile=false to "
                "train eagerly."
            )
        if reason:
            how = "eagerly" if compiler == "eager" else "through torch.compile"
            self.listener.note(f"Training {how}, as {reason}.")
        return compiler
