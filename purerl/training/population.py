"""The one training loop. A run is a population of one."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence

import torch

from purerl.algos.base import OnPolicy
from purerl.compiler import compile_kernels
from purerl.core.errors import PurerlError
from purerl.envs.source import require_legal_actions
from purerl.runs.folder import RunFolder
from purerl.system.crowding import yielding_when_crowded
from purerl.system.isolation import let_others_run
from purerl.system.progress import Listener
from purerl.system.stopping import StopRequest
from purerl.training.journal import Journal, versions
from purerl.training.learner import Learner
from purerl.training.lockstep import Lockstep
from purerl.training.member import Member
from purerl.training.off_policy import OffPolicyLearner
from purerl.training.on_policy import OnPolicyLearner
from purerl.training.plan import Plan
from purerl.training.rollout import Collector
from purerl.training.watchdog import NOBODY, WARNING_SECONDS, Hang, Pulse, watching

Seat = tuple[Plan, RunFolder] | None
"""A trial and its claimed folder. An empty seat keeps a population's size, and so its rounding."""


class Population:
    """Members with the same shapes, stepped by the same kernels. One that fails leaves the rest be.

    Whoever shares `pulse` can tell which member killed the process, or hangs.
    """

    def __init__(
        self, trials: Sequence[Seat], listener: Listener, threads: int, pulse: Pulse | None = None
    ) -> None:
        self.listener, self.threads, self.size = listener, threads, len(trials)
        self.owns_process, self.pulse = pulse is not None, pulse or Pulse()
        self.pulse.member = NOBODY
        self.deadlines: dict[int, float] = {}
        self.plans = {index: seat[0] for index, seat in enumerate(trials) if seat}
        self.journals = {
            index: Journal(seat[0].experiment, seat[1], listener)
            for index, seat in enumerate(trials)
            if seat
        }
        self.live: dict[int, Member] = {}

    def train(self, stop: StopRequest) -> None:
        """Each journal ends with its run's summary and, if it failed, the error."""
        with contextlib.ExitStack() as stack:
            torch.set_num_threads(self.threads)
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
                seat: time.monotonic() + plan.experiment.max_seconds
                for seat, plan in self.plans.items()
                if plan.experiment.max_seconds
            }
        )

        def finish_if_due(member: Member) -> None:
            journal = self.journals[member.seat]
            done = member.env_steps >= member.experiment.total_steps
            if done or stop or time.monotonic() > self.deadlines.get(member.seat, math.inf):
                journal.finish(member, evaluate=done or not stop)
                self.live.pop(member.seat).close()
                self._set_deadlines({k: v for k, v in self.deadlines.items() if k in self.live})

        while self._each(finish_if_due):
            self._each(Member.before_rollout)
            for team, learner in self.learners.items():
                if any(member.team == team for member in self.live.values()):
                    with learner.pausing(
                        [seat for seat, member in self.live.items() if member.team != team]
                    ):
                        self.collect(team, learner)
                        self._learn(team, learner)
            self._each(lambda member: self.journals[member.seat].after_iteration(member))
            let_others_run()

    def _set_deadlines(self, deadlines: dict[int, float]) -> None:
        self.deadlines, self.pulse.deadline = deadlines, min(deadlines.values(), default=0)

    def collect(self, team: str, learner: Learner) -> None:
        collector = learner.collector
        collector.noise.upload()
        if collector.env is not None:
            for _ in range(collector.time):
                collector.kernel.run()
            collector.timestep.download()
            collector.outcomes.download()
        else:
            self._step_sources(team, collector)
            collector.timestep.upload()
            collector.outcomes.upload()
        collector.decisions.download()
        self._each(Member.after_rollout, team)

    def _step_sources(self, team: str, collector: Collector) -> None:
        """`_each`, written out: with one environment, every call here shows in the run's speed."""
        spec, pulse = collector.agent.spec, self.pulse
        masked, tick = spec.masked, collector.ticker()
        stepping = [(m, m.source) for m in self.live.values() if m.team == team and m.source]
        for t in range(collector.time):
            tick()
            for member, source in stepping:
                pulse.member = member.seat
                try:
                    if masked:
                        step = member.env_steps + t * collector.slots
                        require_legal_actions(
                            spec, source.timestep.mask, source.timestep.acting, step
                        )
                    source.step(t)
                except (Exception, Hang) as error:
                    self._fail(member.seat, error)
                    stepping = [pair for pair in stepping if pair[0] is not member]
            pulse.member = NOBODY

    def _learn(self, team: str, learner: Learner) -> None:
        members = {seat: member for seat, member in self.live.items() if member.team == team}
        generators = {seat: member.streams["updates"] for seat, member in members.items()}
        learner.learn(
            generators, {seat: member.team_steps[team] for seat, member in members.items()}
        )
        for seat, member in members.items():
            if metric := learner.diverged_metric(seat):
                self._fail(seat, member.divergence(metric))

    def _each(self, action: Callable[[Member], None], team: str | None = None) -> bool:
        """Act on each live member, or each whose `team` is learning. Returns whether any lives."""
        for seat, member in [*self.live.items()]:
            if team is None or member.team == team:
                self.pulse.member = seat
                try:
                    action(member)
                except (Exception, Hang) as error:
                    self._fail(seat, error)
        self.pulse.member = NOBODY
        return bool(self.live)

    def _fail(self, seat: int, error: Exception | Hang) -> None:
        if isinstance(error, Hang):  # The others get back the time that they waited.
            self._set_deadlines({k: v + error.seconds for k, v in self.deadlines.items()})
            error = self._hang_error(seat, error)
        if not self.journals[seat].ended:  # Else only closing it went wrong.
            self.journals[seat].fail(error)
        if member := self.live.pop(seat, None):
            with contextlib.suppress(Exception, Hang):  # The first error is the one to tell.
                member.close()

    def _hang_error(self, seat: int, hang: Hang) -> PurerlError:
        error = PurerlError(f"Its environment hung: a call did not return in {hang.seconds:.0f} s.")
        self.listener.note(f"{self.journals[seat].folder.path.name}: {error}")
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
        for learner in self.learners.values():
            learner.collector.carry.row.zero_()
        for seat, member in self.live.items():
            if not self.journals[seat].ended and member.env_steps:
                member.source = None  # Its episodes are ahead of its weights, and so restart.
                self.journals[seat].save(member)
        os._exit(1)

    def start(self) -> None:
        plan = next(iter(self.plans.values()))
        experiment = plan.experiment
        obstacle = next(
            filter(None, (agent.nets.vmap_obstacle for agent in plan.agents.values())), None
        )
        lockstep = Lockstep(
            self.size,
            torch.device(experiment.device),
            vmap=obstacle is None,
            bf16=experiment.precision == "bf16",
        )
        kind = OnPolicyLearner if isinstance(experiment.algo, OnPolicy) else OffPolicyLearner
        self.learners: dict[str, Learner] = {
            team: kind(
                lockstep,
                agent,
                plan.slots[team],
                experiment.numbers_at(0.0, 0),
                plan.demos[team],
                plan.task.tensor_env,
            )
            for team, agent in plan.agents.items()
        }
        self.live = {seat: Member(own, seat, self.learners) for seat, own in self.plans.items()}
        for note in plan.notes():
            self.listener.note(note)

        began = time.perf_counter()
        compiled = self._speed_up(plan, obstacle)
        seconds = time.perf_counter() - began
        runtime = {
            "compiled": compiled,
            "threads": self.threads,
            "population": self.size,
            "device": experiment.device,
            "backend": "tensor" if plan.task.tensor_env else "gymnasium",
            "versions": versions(),
        }
        self._each(lambda member: self.journals[member.seat].start(member, runtime, seconds))
        self.listener.phase("training")

    def _speed_up(self, plan: Plan, obstacle: str | None) -> bool:
        """Returns whether the kernels are compiled."""
        kernels = []
        for team, learner in self.learners.items():
            sides = [member.sides[team] for member in self.live.values() if member.sides]
            for kernel in (*learner.kernels, *(side.collector.kernel for side in sides)):
                kernel.name = f"{team}/{kernel.name}"  # Teams may differ in more than shapes.
                kernels.append(kernel)
                if not plan.has_user_code:
                    kernel.use_tape()
        experiment = plan.experiment
        if plan.compile is False:
            return False
        description = (
            None if plan.has_user_code else [experiment.program_shapes(), plan.task.shapes()]
        )
        reason = obstacle or compile_kernels(
            kernels, description, self.threads, lambda: self.listener.phase("compiling")
        )
        if reason and experiment.compile is True:
            raise PurerlError(
                f"compile=true, but {reason}. Use compile=auto or compile=false to train eagerly."
            )
        if reason:
            self.listener.note(f"Training eagerly, as {reason}.")
        return reason is None
