"""One run inside a population: its environments, generators and counters."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from purerl.algos.base import OnPolicy
from purerl.compiler.loops import map_outside_stores
from purerl.core.errors import PurerlError
from purerl.core.noise import seeded_rng
from purerl.core.spec import Spec
from purerl.core.state import State
from purerl.core.trees import tree_index, tree_leaves
from purerl.envs.making import is_instance
from purerl.envs.matches import Matches
from purerl.envs.source import Source, require_legal_actions
from purerl.runs.checkpoints import Checkpoints, fill_from, to_arrays
from purerl.runs.replay_files import ReplayFiles
from purerl.trainer.policy import Policy, policy_part
from purerl.training.episodes import Episodes, require_finite, require_known_categories
from purerl.training.evaluation import Evaluation, play_episodes
from purerl.training.learner import Learner
from purerl.training.plan import Plan
from purerl.training.selfplay import Side

PURPOSES = ("resets", "actions", "updates", "opponents")


class Member:
    def __init__(
        self, plan: Plan, index: int, learners: dict[str, Learner], cores: int = 1
    ) -> None:
        """`cores` is how many its environments may use."""
        self.plan, self.index, self.learners, self.cores = plan, index, learners, cores
        self.experiment = experiment = plan.experiment
        self.rngs = {purpose: seeded_rng(experiment.seed, purpose) for purpose in PURPOSES}
        self.env_steps = 0
        self.team_steps = dict.fromkeys(learners, 0)
        self.team = next(iter(learners))
        """The team that is learning."""
        self.episodes = {
            team: Episodes(learner.trainer.slots) for team, learner in learners.items()
        }
        self.source: Source | None = None
        self._set_aside: dict[str, Any] | None = None
        """The open episodes, while an evaluation has had the only environment there can be."""
        play = experiment.self_play
        self.sides = {
            team: Side(play, team, each, index, self.rngs["opponents"])
            for team, each in learners.items()
            if play
        }
        self.states = {team: tree_index(each.state, index) for team, each in learners.items()}
        """This member's part of the population's tensors."""
        self._replay_files = {
            team: ReplayFiles(state.replay, str(number))
            for number, (team, state) in enumerate(self.states.items())
            if getattr(experiment.algo, "save_replay", False)
        }
        self._constant_numbers = not experiment.numbers_vary() and experiment.numbers_at(0.0, 0)

    @property
    def is_done(self) -> bool:
        return self.env_steps >= self.experiment.total_steps

    @property
    def recent_return(self) -> float | None:
        return self.episodes[self.team].recent_return

    def state(self, team: str) -> State:
        return self.learners[team].trainer.agent_state(self.states[team])

    def numbers(self, team: str) -> dict[str, float]:
        if self._constant_numbers:
            return self._constant_numbers
        progress = min(1.0, self.env_steps / self.experiment.total_steps)
        return self.experiment.numbers_at(progress, self.team_steps[team])

    def policy(self, team: str) -> Policy:
        return Policy(self.plan.agents[team], self.state(team), self.numbers(team))

    @property
    def evaluates_in_mid_run(self) -> bool:
        """Not if the only environment there can be is in the middle of training's episodes."""
        return not self.plan.task.exclusive

    def evaluate(self, team: str, policy: Policy) -> Evaluation:
        if self.plan.task.exclusive and self.source:
            self._set_aside = copy.deepcopy(self._open_episodes())
            self.close()
        settings = self.experiment.eval
        return play_episodes(
            self.plan.task,
            team,
            policy,
            settings.episodes,
            seed=self.experiment.seed,
            run_seed=self.experiment.seed,
            cores=self.cores,
            max_steps=settings.max_steps,
            deterministic=settings.deterministic,
        )

    def begin(self) -> None:
        for team, learner in self.learners.items():
            weights = self.plan.first_state(team)
            first = learner.trainer.start(weights, self.numbers(team), self.experiment.seed)
            map_outside_stores(Tensor.copy_, self.states[team], first)
            learner.set_numbers(self.index, self.numbers(team))
        self._open()
        self._restart_episodes()

    def before_rollout(self) -> None:
        if self._set_aside:
            self._reopen(self._set_aside)
        if play := self.experiment.self_play:
            teams = list(self.learners)
            due = teams[self.env_steps // play.team_change % len(teams)]
            self.sides[due].keep_snapshot(self.team_steps[due])
            self._opponent(due).become_opponent(self.env_steps)
            if due != self.team:
                self.team = due
                self._open()
                self._restart_episodes()
        learner = self.learners[self.team]
        if not self._constant_numbers:
            learner.set_numbers(self.index, self.numbers(self.team))
        learner.actor.noise.draw(self.index, self.rngs["actions"])
        learner.noise.draw(self.index, self.rngs["updates"])
        if self.source:
            self.source.outcomes.clear()

    def after_rollout(self) -> None:
        learner, source = self.learners[self.team], self.source
        spec = learner.trainer.spec
        rollout: Any = learner.rollouts[self.index]
        require_finite(spec, rollout, self.env_steps)
        require_known_categories(spec, rollout)
        if source is None and rollout.mask is not None:
            for t, mask in enumerate(rollout.mask):
                require_legal_actions(
                    spec, mask, rollout.valid[t], self.env_steps + t * learner.trainer.slots
                )
        self.episodes[self.team].add(
            rollout, source.final_infos if source else [], source and source.task_reward
        )
        steps = int(np.count_nonzero(rollout.valid))
        self.env_steps += steps
        self.team_steps[self.team] += steps
        if metric := learner.diverged_metric(self.index):
            raise self.divergence(metric)
        if isinstance(source, Matches):
            results = source.take_results()
            if self.sides:
                self.sides[self.team].rate(self._opponent(self.team), results)

    def take_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for team, learner in self.learners.items():
            own = self.episodes[team].take_metrics() | learner.take_metrics(self.index)
            own["train/lr"] = self.numbers(team)["lr"]
            if self.sides:
                own["self_play/elo"] = self.sides[team].elo
            metrics |= {f"{team}/{k}": v for k, v in own.items()} if len(self.learners) > 1 else own
        return metrics

    def require_finite_weights(self) -> None:
        if not all(
            leaf.isfinite().all()
            for team in self.learners
            for leaf in tree_leaves(self.state(team).params)
        ):
            raise self.divergence("the weights")

    def divergence(self, what: str) -> PurerlError:
        return PurerlError(
            f"Training diverged at step {self.env_steps}: NaN or infinity in {what}. Try a lower "
            "algo.lr, or normalize.observations=true and normalize.rewards=true."
        )

    def policies_as_data(self) -> dict[str, Any]:
        """What `load` needs."""
        teams = {
            team: {"spec": agent.spec.to_data(), "state": to_arrays(policy_part(self.state(team)))}
            for team, agent in self.plan.agents.items()
        }
        return {"env_steps": self.env_steps, "teams": teams, "numbers": self.numbers(self.team)}

    def save(self, checkpoints: Checkpoints) -> dict[str, Any]:
        """All that the run needs to go on exactly. Replay goes to chunks, which this names."""
        data = self.policies_as_data()
        for team, state in self.states.items():
            files = self._replay_files.get(team)
            replay = files.save(checkpoints.replay) if files else {"chunks": []}
            data["teams"][team] |= {
                "state": to_arrays(self.state(team)),
                "buffers": to_arrays(self._buffers(team)),
                "steps": self.team_steps[team],
                "episodes": self.episodes[team].state_dict(),
                "learner": replay | {"counted": int(state.paid_steps)},
                "self_play": self.sides[team].state_dict() if self.sides else None,
            }
        return data | {
            "chunks": [
                chunk for own in data["teams"].values() for chunk in own["learner"]["chunks"]
            ],
            "team": self.team,
            "streams": {purpose: each.bit_generator.state for purpose, each in self.rngs.items()},
            **(self._set_aside or self._open_episodes()),
        }

    def restore(self, saved: dict[str, Any], path: Path, checkpoints: Checkpoints) -> bool:
        """The inverse of `save`. Returns whether the open episodes came back too."""
        self.env_steps, self.team = saved["env_steps"], saved["team"]
        for purpose, generator in self.rngs.items():
            generator.bit_generator.state = saved["streams"][purpose]
        for team, learner in self.learners.items():
            own = saved["teams"][team]
            if difference := Spec.from_data(own["spec"]).difference(learner.trainer.spec):
                raise PurerlError(
                    f"The environment has changed since {path} was saved: its {difference}."
                )
            fill_from(self.state(team), own["state"], path)
            fill_from(self._buffers(team), own["buffers"], path)
            learner.totals.download()
            self.team_steps[team] = own["steps"]
            self.episodes[team].load_state_dict(own["episodes"])
            self._restore_counters(team, own, checkpoints)
            learner.set_numbers(self.index, self.numbers(team))
            if self.sides:
                self.sides[team].load_state_dict(own["self_play"])
        self.learners[self.team].actor.timestep.download()
        return self._reopen(saved)

    def close(self) -> None:
        source, self.source = self.source, None
        if source:
            source.close()

    def _open_episodes(self) -> dict[str, Any]:
        if self.source is None or is_instance(self.experiment.env.id):
            return {"source": None}
        return {"source": self.source.state_dict(), "generators": self.source.save_generators()}

    def _reopen(self, saved: dict[str, Any]) -> bool:
        """Returns whether the open episodes came back."""
        self._set_aside = None
        self._open()
        if self.source is None:
            return True
        if saved["source"] is not None and self.source.restore(saved["source"]):
            self.source.load_generators(saved.get("generators"))
            return True
        self._restart_episodes()
        return False

    def _restore_counters(self, team: str, saved: dict[str, Any], checkpoints: Checkpoints) -> None:
        state, replay = self.states[team], saved["learner"]
        paid, warmup = replay.get("counted", 0), getattr(self.experiment.algo, "warmup_steps", 0)
        if replay["chunks"]:
            self._replay_files[team].restore(replay, checkpoints.replay)
        elif paid > warmup:
            paid += warmup  # Time to refill.
        state.env_steps.fill_(saved["steps"])
        state.paid_steps.fill_(paid)

    def _buffers(self, team: str) -> Any:
        learner, state = self.learners[team], self.states[team]
        world = state.world and (state.world.state, state.world.age)
        shared = {"board": learner.actor.timestep.device, "totals": learner.totals.device}
        return tree_index(shared, self.index) | {"carry": state.acting._asdict() | {"world": world}}

    def _opponent(self, team: str) -> Side:
        return self.sides[self.plan.task.teams[team].rival or team]

    def _open(self) -> None:
        self.close()
        task, learner = self.plan.task, self.learners[self.team]
        if task.tensor_env is None:
            rival = self._opponent(self.team).rival if self.sides else None
            self.source = task.open(
                self.team,
                learner.actor.timestep.members[self.index],
                learner.outcomes.members[self.index],
                rival,
                run_seed=self.experiment.seed,
                # A fork would keep its own copy of the replay that is overwritten after it.
                cores=self.cores if isinstance(self.experiment.algo, OnPolicy) else 1,
            )

    def _restart_episodes(self) -> None:
        self.episodes[self.team].open[:] = 0
        if self.sides:
            self._opponent(self.team).become_opponent(self.env_steps)
        if self.source:
            self.source.reset(int(self.rngs["resets"].integers(2**63)))
            self.learners[self.team].actor.timestep.upload()
