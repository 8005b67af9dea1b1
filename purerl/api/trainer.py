"""`Trainer`: the pure iteration, made from `train`'s arguments."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from purerl.algos.base import Algorithm
from purerl.api import experiment_of
from purerl.compiler.loops import assign
from purerl.core.errors import PurerlError
from purerl.core.trees import tree_map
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

    @isolated()
    def init(self, seed: int | None = None) -> TrainState:
        """The state that `purerl.train` starts from with this seed."""
        seed = self.plan.experiment.seed if seed is None else int(seed)
        numbers = self.plan.experiment.numbers_at(0.0, 0)
        state = self.start(self.plan.first_state(self._team, seed), numbers, seed)
        return tree_map(lambda leaf: leaf.to(self.device), state)

    def scheduled(self, state: TrainState) -> TrainState:
        """The state with each schedule's value at its step. Call it between steps."""
        require_one_member(state)
        now, first = self._numbers_at(int(state.env_steps)), self._numbers_at(0)
        new = {k: state.numbers[k].new_tensor(v) for k, v in now.items() if v != first[k]}
        return state._replace(numbers=state.numbers | new)

    @isolated()
    def save(self, state: TrainState, run_dir: str | os.PathLike[str]) -> Path:
        """Write a run folder, for `load`, `eval`, `export` and `resume`.

        The same run may be saved to it again as it goes on.
        """
        require_one_member(state)
        folder, (seed, steps) = RunFolder(run_dir), (int(state.seed), int(state.env_steps))
        plan = Plan(self._experiment_at(state), self.plan.task, self.plan, self.plan.provenance)
        learner = Learner(self._team, Members(1, self.device), self, self._numbers_at(steps))
        member = Member(plan, 0, {self._team: learner})
        assign(member.states[self._team], tree_map(torch.Tensor.detach, state))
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

    def _numbers_at(self, steps: int) -> dict[str, float]:
        experiment = self.plan.experiment
        return experiment.numbers_at(min(1.0, steps / experiment.total_steps), steps)

    def _experiment_at(self, state: TrainState) -> Any:
        """With the seed and the numbers that this state has, which a report goes by."""
        experiment, steps = self.plan.experiment, int(state.env_steps)
        usual = self._numbers_at(0), self._numbers_at(steps)
        own = {
            key: float(str(np.float32(value.item())))
            for key, value in state.numbers.items()
            if key not in usual[0] or all(value != np.float32(each[key]) for each in usual)
        }

        def changed(group: Any, prefix: str) -> Any:
            keys = [key for key in type(group).model_fields if prefix + key in own]
            return group.model_copy(update={key: own[prefix + key] for key in keys})

        rewards = {k: changed(each, f"rewards.{k}.") for k, each in experiment.rewards.items()}
        update = {"algo": changed(experiment.algo, ""), "rewards": rewards, "seed": int(state.seed)}
        return experiment.model_copy(update=update)
