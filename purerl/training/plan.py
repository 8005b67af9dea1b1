"""An experiment checked against its environment: all that can be refused before training starts."""

import dataclasses
from typing import Any

import torch

from purerl.algos.agent import Agent
from purerl.algos.base import OffPolicy, OnPolicy
from purerl.algos.demos import as_transitions
from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.fingerprints import fingerprint
from purerl.core.names import is_built_in, name_of
from purerl.core.schedules import SCHEDULES
from purerl.core.state import Batch, State
from purerl.envs.classic import TWINS
from purerl.envs.task import Task
from purerl.runs.datasets import read_episodes
from purerl.runs.provenance import Provenance
from purerl.training.inheriting import inherit
from purerl.training.sizes import Sizes

WORK_PER_THREAD, WORK_PER_TORCH_THREAD = 1_000_000, 10_000_000
"""Multiply-adds in an update's forward pass that are worth one more thread."""


def task_of(experiment: Experiment, *, needs_a_second: bool = True) -> Task:
    play = experiment.self_play
    teams = play.teams if play else None
    return Task(experiment.env, self_play=play is not None, teams=teams, evaluates=needs_a_second)


class Plan:
    def __init__(
        self,
        experiment: Experiment,
        task: Task | None = None,
        like: "Plan | None" = None,
        provenance: Provenance | None = None,
    ) -> None:
        """A sweep's trials can share a `task`, and the agents of a plan `like` this one."""
        self.experiment, self.compile = experiment, experiment.compile
        _require_usable_settings(experiment)
        self.task = task or task_of(experiment, needs_a_second=experiment.eval.episodes > 0)
        self.slots = {name: self.task.copies * team.seats for name, team in self.task.teams.items()}
        self.sizes = Sizes(experiment, self.task)
        self.sizes.require_room()
        least = 4 * max(self.slots.values())
        if isinstance(experiment.algo, OffPolicy) and experiment.algo.replay_size < least:
            raise PurerlError(
                f"algo.replay_size must be at least {least} for this many environments."
            )
        self.agents: dict[str, Agent] = (
            like.agents
            if like
            else {name: experiment.agent(team.spec) for name, team in self.task.teams.items()}
        )
        self.demos: dict[str, dict[str, Batch]] = (
            like.demos if like else {name: _demos(a) for name, a in self.agents.items()}
        )
        # Written out, the folder does not depend on a later version's defaults.
        nets = next(iter(self.agents.values())).nets
        chosen = {"hidden": nets.heads.hidden, "activation": nets.heads.activation}
        net = experiment.net.model_copy(
            update={k: v for k, v in chosen.items() if getattr(experiment.net, k) is None}
        )
        self.experiment = experiment.model_copy(update={"net": net})
        # A dataset can be recorded again under the same id.
        self.datasets: dict[str, str] = (
            like.datasets
            if like
            else {
                f"the dataset {demos}": str(fingerprint(self.demos[team][key]).value)[:12]
                for team, agent in self.agents.items()
                for key, demos in agent.demonstrations().items()
                if isinstance(demos, str)
            }
        )
        provenance = provenance or Provenance({}, {}, [])
        self.provenance = dataclasses.replace(provenance, code=provenance.code | self.datasets)

    def trainer_arguments(self, team: str) -> tuple[Any, ...]:
        """For an `Iteration`, which is made where it trains, as it moves data to the device."""
        settings = self.experiment.precision, self.experiment.device
        return (
            self.agents[team],
            self.slots[team],
            self.task.tensor_env,
            self.demos[team],
            *settings,
        )

    def description(self) -> Any:
        """Plain data that determines the programs, or `None` if a user's code is in them."""
        experiment = self.experiment
        loop = [getattr(experiment.algo, "updates_per_step", None)]
        return (
            None if self.has_user_code else [experiment.program_shapes(), self.task.shapes(), loop]
        )

    def first_state(self, team: str, seed: int | None = None) -> State:
        """Fresh from the seed, with the weights and normalisers of `init_from` if that is set."""
        experiment, agent = self.experiment, self.agents[team]
        # Numbers such as the first temperature are this trial's own, though the agent is shared.
        state = agent.init(
            experiment.seed if seed is None else seed, self.slots[team], team, experiment.algo
        )
        if experiment.init_from:
            inherit(experiment, agent, state, team if len(self.agents) > 1 else None)
        return state

    def require_fit_to_start(self) -> None:
        """What only a new run is refused for."""
        self.task.require_reproducible_observations()
        for agent in self.agents.values():
            agent.require_pure()
        if self.experiment.init_from:
            states = [self.first_state(team) for team in self.agents]
            # The run in that folder may have been trained further since.
            self.provenance.code["init_from"] = str(fingerprint(states).value)[:12]

    @property
    def has_user_code(self) -> bool:
        experiment, world = self.experiment, self.task.tensor_env
        kinds = [
            type(each)
            for each in (experiment.algo, *experiment.rewards.values(), world)
            if each is not None
        ]
        # A factory or an instance can give a built-in environment other constants.
        made = world is not None and (
            experiment.env.id not in (*TWINS, type(world), name_of(type(world)))
            or any(key.startswith("env.") for key in self.provenance.values)
        )
        return made or not all(map(is_built_in, [*kinds, *experiment.net.user_modules()]))

    @property
    def image_layouts(self) -> dict[str, str]:
        return {
            k: v for each in self.agents.values() for k, v in each.nets.inputs.layouts().items()
        }

    def notes(self) -> list[str]:
        """What was chosen for the user."""
        notes = [
            f"Reading {name} as an image in {layout} layout (net.image_layout changes that)."
            for name, layout in self.image_layouts.items()
        ]
        if self.task.tensor_env and self.experiment.env.backend == "auto":
            notes.append(
                f"Training on {name_of(self.experiment.env.id)} as a tensor environment "
                "(env.backend=gymnasium turns that off)."
            )
        return notes

    def threads(self, cores: int) -> int:
        """Small networks lose by more threads, so those go only to large updates."""
        wanted = self.sizes.update_work // WORK_PER_THREAD
        return self.experiment.threads or max(1, min(cores, wanted))

    def torch_threads(self, members: int, threads: int) -> int:
        """Torch's own operations need more work than the native runner does."""
        wanted = members * self.sizes.update_work // WORK_PER_TORCH_THREAD
        return self.experiment.threads or max(1, min(threads, wanted))


def _demos(agent: Agent) -> dict[str, Batch]:
    return {
        key: as_transitions(agent.spec, read_episodes(demos, agent.spec))
        for key, demos in agent.demonstrations().items()
    }


def _require_usable_settings(experiment: Experiment) -> None:
    if not isinstance(experiment.algo, OnPolicy | OffPolicy):
        raise PurerlError(
            f"{experiment.algo.name()} must subclass purerl.OnPolicy or purerl.OffPolicy."
        )
    for group in (experiment.algo, *experiment.rewards.values()):
        for key, schedule in group.schedules().items():
            if isinstance(schedule, str) and schedule not in SCHEDULES:
                raise PurerlError(
                    f"{key} is the function {schedule}, which has to be given from Python."
                )
    if (
        experiment.device != "cpu"
        and (torch.device(experiment.device).index or 0) >= torch.cuda.device_count()
    ):
        raise PurerlError(
            f"device={experiment.device}, but torch sees {torch.cuda.device_count()} GPUs. Use "
            "device=cpu."
        )
