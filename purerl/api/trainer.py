"""`Trainer`: the pure iteration, made from `train`'s arguments."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from purerl.algos.base import Algorithm
from purerl.api import experiment_of
from purerl.compiler.loops import assign, require_unspent
from purerl.config import Experiment
from purerl.core.errors import PurerlError, suggestion
from purerl.core.state import Numbers
from purerl.core.trees import named_leaves, stack, tree_map, unstack
from purerl.runs.fingerprinting import provenances
from purerl.runs.folder import RunFolder
from purerl.system.isolation import isolated
from purerl.system.progress import Display
from purerl.trainer.iteration import Iteration, TrainState, require_one_member
from purerl.training.inheriting import with_origins_network
from purerl.training.journal import Journal, versions
from purerl.training.learner import Learner
from purerl.training.member import Member
from purerl.training.members import Members
from purerl.training.plan import Plan
from purerl.training.run import require_unused
from purerl.training.supervisor import Supervisor


class Trainer(Iteration):
    """Pure functions over a `TrainState`. `purerl.train` is these, with files and logs around them.

    Of the settings, those of the effects (`eval`, `log`, `checkpoint` and so on) are only saved.
    """

    @isolated()
    def __init__(
        self,
        algo: Algorithm | str | Mapping[str, Any] = "ppo",
        env: Any = "CartPole-v1",
        **settings: Any,
    ) -> None:
        experiment = with_origins_network(experiment_of(algo, env, settings))
        if experiment.self_play:
            raise PurerlError("Self-play keeps a pool of opponents, so it needs purerl.train.")
        with provenances([experiment]) as (provenance,):
            self.plan = Plan(experiment, provenance=provenance)
            self.plan.require_fit_to_start()
        (self._team,) = self.plan.agents
        super().__init__(*self.plan.trainer_arguments(self._team))
        self._saved: dict[Path, tuple[int, int]] = {}
        self._adjustable, first = experiment.adjustable_numbers(), self._numbers_at(0)
        self._first = {k: v for k, v in first.items() if k in self._adjustable}
        self._fixed = {
            key: torch.tensor(value, dtype=torch.float32, device=self.device)
            for key, value in first.items()
            if key not in self._adjustable
        }

    @isolated()
    def init(self, seed: int | None = None) -> TrainState:
        """The state that `purerl.train` starts from with this seed."""
        seed = self.plan.experiment.seed if seed is None else int(seed)
        state = self.start(self.plan.first_state(self._team, seed), self._first, seed)
        return tree_map(lambda leaf: leaf.to(self.device), state)

    def scheduled(self, state: TrainState) -> TrainState:
        """The state, or a population's, with each schedule's value at its step."""
        if state.env_steps.dim():
            numbers = stack([self.scheduled(each).numbers for each in unstack(state)])
        else:
            before, now = (self._numbers_at(int(n)) for n in (state.scheduled_at, state.env_steps))
            moved = {k: state.numbers[k].new_tensor(v) for k, v in now.items() if v != before[k]}
            _require_unedited(k for k in moved if state.numbers[k] != np.float32(before[k]))
            numbers = state.numbers | moved
        return state._replace(numbers=numbers, scheduled_at=state.env_steps)

    @isolated()
    def save(self, state: TrainState, run_dir: str | os.PathLike[str]) -> Path:
        """Write a run folder, for `load`, `eval`, `export` and `resume`.

        The same run may be saved to it again as it goes on.
        """
        require_one_member(state)
        require_unspent(state)
        folder, (seed, steps) = RunFolder(run_dir), (int(state.seed), int(state.env_steps))
        plan = Plan(self._experiment_at(state), self.plan.task, self.plan, self.plan.provenance)
        learner = Learner(self._team, Members(1, self.device), self, self._numbers_at(steps))
        member = Member(plan, 0, {self._team: learner})
        own = member.states[self._team]
        state = state._replace(numbers=own.numbers)  # A run folder has them in its settings.
        _require_same_form(own, state)
        assign(own, tree_map(torch.Tensor.detach, state))
        member.env_steps = member.team_steps[self._team] = steps
        if state.world:
            member.episodes[self._team].open[:2] = torch.stack(
                [state.world.running_return, state.world.age]
            ).numpy(force=True)
        with folder.claimed():
            last_seed, last_steps = self._saved.get(folder.path, (None, 0))
            if (last_seed, last_steps) != (seed, folder.read_summary().get("env_steps")) or (
                last_steps > steps
            ):
                require_unused(folder)
            plan.provenance.write(folder)
            journal = Journal(plan.experiment, folder, Display(0, quiet=True))
            journal.begin({"env_steps": steps, "versions": versions()}, None)
            Supervisor(member, journal, {"versions": versions()}).finish(evaluate=False)
        self._saved[folder.path] = seed, steps
        return folder.path

    def _numbers(self, state: TrainState) -> Numbers:
        for key in sorted(state.numbers.keys() - self._adjustable):
            fix = "Give it to Trainer." if key in self._fixed else suggestion(key, self._adjustable)
            raise PurerlError(f"state.numbers cannot set {key}. {fix}")
        for key in sorted(self._first.keys() - state.numbers.keys()):
            raise PurerlError(f"state.numbers lacks {key}. Is that another trainer's state?")
        return state.numbers | self._fixed

    def _numbers_at(self, steps: int, experiment: Experiment | None = None) -> dict[str, float]:
        experiment = experiment or self.plan.experiment
        return experiment.numbers_at(min(1.0, steps / experiment.total_steps), steps)

    def _experiment_at(self, state: TrainState) -> Experiment:
        """With the seed and the numbers that this state has, which a report goes by."""
        usual, last = self._numbers_at(int(state.scheduled_at)), self.plan.experiment.total_steps
        edits = {
            key: float(str(np.float32(value.item())))
            for key, value in self._numbers(state).items()
            if key not in usual or value != np.float32(usual[key])
        }
        experiment = self.plan.experiment.with_numbers(edits)
        later = [self._numbers_at(steps, experiment) for steps in (0, last // 2, last)]
        _require_unedited(key for key in edits if any(at[key] != edits[key] for at in later))
        return experiment.model_copy(update={"seed": int(state.seed)})


def _require_unedited(scheduled: Iterable[str]) -> None:
    for key in scheduled:
        raise PurerlError(
            f"{key} was edited in state.numbers, but it follows a schedule. Make the Trainer with "
            "that value, or without the schedule."
        )


def _require_same_form(own: TrainState, given: TrainState) -> None:
    mine, theirs = ({(k, v.shape) for k, v in named_leaves(x).items()} for x in (own, given))
    for name, _ in sorted(mine ^ theirs):
        raise PurerlError(f"That is another trainer's state: its {name} does not fit this one.")
