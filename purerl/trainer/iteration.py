"""One iteration, as a pure function: collect a rollout, prepare it, and make every update."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import optree
import torch
from torch import Tensor

from purerl.algos.agent import Agent, Prepared
from purerl.algos.base import OffPolicy, OnPolicy
from purerl.compiler.loops import scan
from purerl.core.errors import PurerlError
from purerl.core.noise import Draw, action_noise, repeated, sample_noise, seeded_rng
from purerl.core.state import Batch, Metrics, Numbers, State, Tracked
from purerl.core.statistics import masked_mean
from purerl.core.trees import Params, tree_map
from purerl.envs.tensor import TensorEnv
from purerl.trainer import replay
from purerl.trainer.minibatches import Minibatches
from purerl.trainer.policy import Policy
from purerl.trainer.rollout import (
    Acting,
    Decision,
    World,
    decide,
    fields_of,
    mask_of,
    observe,
    simulate,
)


class TrainState(NamedTuple):
    """Every leaf is a tensor, and a part that a run does not have is `()`.

    The first six fields are the algorithm's `State`.
    """

    params: Params
    frozen: Params
    target: Params
    optimizer: dict[str, Any]
    tracked: Tracked
    updates: Tensor
    numbers: Numbers
    """Rates, discounts and coefficients. One that follows another, like `critic_lr`, is absent."""
    seed: Tensor
    env_steps: Tensor
    paid_steps: Tensor
    """The steps up to which an off-policy algorithm has had its updates."""
    scheduled_at: Tensor
    """The step whose values the schedules last wrote into `numbers`."""
    acting: Acting
    world: Any
    replay: Any


class Iteration:
    def __init__(
        self,
        agent: Agent,
        slots: int,
        env: TensorEnv | None = None,
        demos: dict[str, Batch] | None = None,
        precision: str = "float32",
        device: str = "cpu",
    ) -> None:
        self.agent, self.spec, self.slots, self.env = agent, agent.spec, slots, env
        self.rollout_steps, self.device = agent.algo.rollout_steps, torch.device(device)
        self.demos = tree_map(lambda leaf: leaf.to(device), demos or {})
        self._precision: Callable[[], Any] = contextlib.nullcontext
        if precision == "bf16":
            from purerl.compiler.precision import BFloat16Matmuls

            self._precision = BFloat16Matmuls
        self.form = agent.init(0, slots)
        """A state of the algorithm's, to take the structure from."""

        algo, length = agent.algo, agent.sequence_length
        self.act_requests = action_noise(self.spec, slots)
        if env is not None:
            self.act_requests["world"] = Draw("uniform", (slots, env.reset_noise + env.step_noise))
        self._rollout_requests = repeated(self.act_requests, self.rollout_steps)
        batches: Any
        if isinstance(algo, OnPolicy):
            batches = Minibatches(self.rollout_steps, slots, length, *algo.passes())
            self.minibatches: Minibatches = batches
            self.most_updates: int = batches.shape[0]
            shape = batches.length, batches.sequences
        else:
            assert isinstance(algo, OffPolicy)
            steps = self.rollout_steps * slots
            self.most_updates = max(1, math.ceil(steps * algo.updates_per_step - 1e-9))
            shape = agent.burn_in + length, max(1, algo.batch_size // length)
            batches = repeated(replay.noise(shape[1]), self.most_updates)
        updates = repeated(agent.noise(*shape), self.most_updates)
        self.learn_requests = {"batch": batches, "update": updates}

    def start(self, own: State, numbers: Mapping[str, float], seed: int) -> TrainState:
        """The state of a run that begins with these weights, on the CPU."""
        algo, world, stored = self.agent.algo, cast(Any, ()), cast(Any, ())
        if self.env is not None:
            noise = seeded_rng(seed, "resets").random(
                (self.slots, self.env.reset_noise), np.float32
            )
            world = World.init(self.env, torch.from_numpy(noise))
        if isinstance(algo, OffPolicy):
            stored = replay.init(self.spec, algo.replay_size, self.slots)
        return TrainState(
            *_without_none(own),
            numbers={
                key: torch.tensor(value, dtype=torch.float32) for key, value in numbers.items()
            },
            seed=torch.tensor(seed % 2**63),
            env_steps=torch.tensor(0),
            paid_steps=torch.tensor(getattr(algo, "warmup_steps", 0)),
            scheduled_at=torch.tensor(0),
            acting=Acting.init(self.agent, self.slots),
            world=world,
            replay=stored,
        )

    def noise(self, rng: np.random.Generator) -> dict[str, Any]:
        """For one `step`."""
        act = sample_noise(self._rollout_requests, rng, self.device)
        return {"act": act, "learn": self.learn_noise(rng)}

    def act_noise(self, rng: np.random.Generator) -> Any:
        return sample_noise(self.act_requests, rng, self.device)

    def learn_noise(self, rng: np.random.Generator) -> Any:
        return sample_noise(self.learn_requests, rng, self.device)

    def step(self, state: TrainState, noise: dict[str, Any], with_rollout: bool = False) -> Any:
        """One iteration on a tensor environment: the new state, and the metrics."""
        state, rollout = self.collect(state, noise["act"])
        state, metrics = self.learn(state, rollout, noise["learn"])
        mean = masked_mean(state.world.last_return, state.world.has_ended)
        metrics["episode/return"] = torch.where(state.world.has_ended.any(), mean, math.nan)
        return (state, metrics, rollout) if with_rollout else (state, metrics)

    def collect(self, state: TrainState, noise: Any) -> tuple[TrainState, Batch]:
        """A rollout of a tensor environment: `[time, slot, ...]`."""

        def tick(carry: tuple[Acting, World], noise: Any) -> tuple[tuple[Acting, World], Batch]:
            new, transition = self.tick(state._replace(acting=carry[0], world=carry[1]), noise)
            return (new.acting, new.world), transition

        (acting, world), rollout = scan(tick, (state.acting, state.world), noise)
        return state._replace(acting=acting, world=world), rollout

    def tick(self, state: TrainState, noise: Any) -> tuple[TrainState, Batch]:
        """One step of each copy of a tensor environment."""
        if self.env is None:
            raise PurerlError(
                "step needs a tensor environment. Step any other yourself, between act and learn."
            )
        seen = *observe(self.env, self.spec, state.world.state), state.world.age == 0
        state, action, decision = self._decide(state, seen, noise, None)
        world, transition = simulate(
            self.env, self.spec, state.world, action, decision, noise["world"]
        )
        return state._replace(world=world), transition

    def act(
        self,
        state: TrainState,
        observation: Any,
        start: Any,
        noise: Any,
        mask: Any = None,
        to_move: Tensor | None = None,
    ) -> tuple[TrainState, Any, Decision]:
        """Actions for a batch of observations, both nested as their spaces are.

        start: `[slots]`, true at an episode's first step. The decision goes to `transition`.
        """
        mask = mask_of(self.spec, observation, mask)
        if mask is None and self.spec.masked:
            raise PurerlError("This environment has action masks. Give them as mask.")
        seen = fields_of(self.spec, observation), mask, torch.as_tensor(start).bool()
        # The environment may write its next observation into the same array.
        seen = tree_map(lambda leaf: leaf.to(state.updates.device, copy=True), seen)
        return self._decide(state, seen, noise, to_move)

    def transition(
        self,
        decision: Decision,
        next_observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        next_mask: Any = None,
        valid: Any = None,
    ) -> Batch:
        """One tick's row of a rollout. `valid` is false for a slot that made no real step."""
        ends = torch.as_tensor(terminated).bool(), torch.as_tensor(truncated).bool()
        after = fields_of(self.spec, next_observation)
        mask = mask_of(self.spec, next_observation, next_mask)
        if mask is None and self.spec.masked:
            raise PurerlError("This environment has action masks. Give them as next_mask.")
        real = torch.ones_like(decision.start) if valid is None else torch.as_tensor(valid).bool()
        row = Batch(*decision, torch.as_tensor(reward).float(), *ends, after, mask, real)
        return tree_map(lambda leaf: leaf.to(self.device, copy=True), row)

    def learn(self, state: TrainState, rollout: Batch, noise: Any) -> tuple[TrainState, Metrics]:
        """Every update that a rollout earns, and then the normalisers.

        The metrics are means over those updates, which `updates` counts.
        """
        if rollout.valid.shape != (self.rollout_steps, self.slots):
            raise PurerlError(
                f"A rollout has algo.rollout_steps={self.rollout_steps} ticks of "
                f"env.num_envs={self.slots} slots, not {list(rollout.valid.shape)}."
            )
        prepared = self.prepare(state, rollout)
        state, count = self.remember(state, rollout)
        names: list[str] = []

        def one(own: State, noise: Any) -> tuple[State, Tensor]:
            now = self.with_agent_state(state, own)
            new, metrics = self.update(
                now, self.batch(now, rollout, prepared, noise["batch"]), noise["update"]
            )
            names[:] = metrics
            return self.agent_state(new), _as_vector(metrics, new.updates)

        own, rows = scan(one, self.agent_state(state), noise, count=count)
        state = self.with_agent_state(state, own._replace(tracked=prepared.tracked))
        means = rows.mean(0) if count is None else rows.sum(0) / count.clamp(min=1)
        count = rows.new_full((), len(rows), dtype=torch.int64) if count is None else count
        return state, dict(zip(names, means.unbind(), strict=True)) | {"updates": count}

    def prepare(self, state: TrainState, rollout: Batch) -> Prepared:
        """Targets and memories for an on-policy algorithm, and the next normalisers."""
        with self._precision():
            return self.agent.prepare(self.agent_state(state), rollout, self._numbers(state))

    def remember(self, state: TrainState, rollout: Batch) -> tuple[TrainState, Tensor | None]:
        """Count a rollout's steps. Off-policy, also store it, and count the updates it earns."""
        algo = self.agent.algo
        state = state._replace(env_steps=state.env_steps + rollout.valid.sum())
        if not isinstance(algo, OffPolicy):
            return state, None
        paid = torch.maximum(state.paid_steps, state.env_steps)
        before, after = (
            (steps.double() * algo.updates_per_step + 1e-6).long()
            for steps in (state.paid_steps, paid)
        )
        state = state._replace(replay=replay.add(state.replay, rollout), paid_steps=paid)
        return state, (after - before).clamp(max=self.most_updates)

    def batch(self, state: TrainState, rollout: Batch, prepared: Prepared, noise: Tensor) -> Batch:
        """What one update learns from: a minibatch of the rollout, or a sample of replay."""
        if isinstance(self.agent.algo, OnPolicy):
            return self.minibatches.take(rollout, prepared, noise)
        return replay.sample(state.replay, noise, self.agent.sequence_length, self.agent.burn_in)

    def update(self, state: TrainState, batch: Batch, noise: Any) -> tuple[TrainState, Metrics]:
        """One gradient step of the algorithm, of each reward signal and of cloning."""
        with self._precision():
            own, metrics = self.agent.update(
                self.agent_state(state), batch, self.demos, noise, self._numbers(state)
            )
        return self.with_agent_state(state, own), metrics

    def policy(self, state: TrainState) -> Policy:
        require_one_member(state)
        numbers = {name: float(value) for name, value in self._numbers(state).items()}
        return Policy(self.agent, self.agent_state(state), numbers)

    def agent_state(self, state: TrainState) -> State:
        """As the algorithm sees it. Its tensors are the state's own."""
        own = State._make(state[: len(State._fields)])
        parts: Any = [(each.optimizer, each.tracked) for each in (self.form, own)]
        parts = optree.tree_map(
            lambda model, leaf: None if model is None else leaf, *parts, none_is_leaf=True
        )
        return own._replace(optimizer=parts[0], tracked=parts[1])

    def with_agent_state(self, state: TrainState, own: State) -> TrainState:
        return state._replace(**_without_none(own)._asdict())

    def _numbers(self, state: TrainState) -> Numbers:
        return state.numbers

    def _decide(
        self, state: TrainState, seen: Any, noise: Any, to_move: Tensor | None
    ) -> tuple[TrainState, Any, Decision]:
        numbers = self._numbers(state)
        if "warmup_steps" in numbers:
            numbers = numbers | {"warming_up": state.env_steps < numbers["warmup_steps"]}
        with self._precision():
            acting, action, decision = decide(
                self.agent, self.agent_state(state), numbers, state.acting, seen, noise, to_move
            )
        return state._replace(acting=acting), action, decision


def require_one_member(state: TrainState) -> None:
    if state.updates.dim():
        raise PurerlError("That is a population's state. Take a member's with purerl.unstack.")


def _without_none(own: State) -> State:
    """`torch.vmap` refuses `None`."""
    parts: Any = {"optimizer": own.optimizer, "tracked": own.tracked}
    parts = optree.tree_map(lambda x: () if x is None else x, parts, none_is_leaf=True)
    return own._replace(**parts)


def _as_vector(metrics: Metrics, like: Tensor) -> Tensor:
    if not all(isinstance(value, Tensor) and not value.dim() for value in metrics.values()):
        raise PurerlError("Each metric of an update must be a scalar tensor.")
    return (
        torch.stack([v.float() for v in metrics.values()]) if metrics else like.new_zeros(0).float()
    )
