"""Collecting a rollout: one kernel call a tick, for every slot of every member."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from purerl.algos.agent import Agent
from purerl.core.actions import environment_action
from purerl.core.noise import Draw, Noise, action_noise
from purerl.core.spaces import nest
from purerl.core.spec import MASK_KEY, Spec
from purerl.core.state import Batch, Memory, Numbers, Observation, State
from purerl.core.trees import tree_index, tree_map
from purerl.envs.source import Outcomes, TimeStep
from purerl.envs.tensor import TensorEnv
from purerl.training.lockstep import Lockstep, assign, read_row, select, write_row


class Decisions(NamedTuple):
    """The half of a rollout that is known on acting: `[time, slot, ...]`."""

    observation: tuple[Any, ...]
    mask: Any
    start: Any
    action: Any

    @classmethod
    def empty(cls, spec: Spec, time: int, slots: int) -> "Decisions":
        return cls(
            observation=spec.observation_arrays(time, slots),
            mask=np.ones((time, slots, spec.choices), bool) if spec.masked else None,
            start=np.zeros((time, slots), bool),
            action=np.zeros((time, slots, spec.action_size), np.float32),
        )


class Carry(NamedTuple):
    """What one tick leaves for the next."""

    row: Tensor
    memory: Memory
    action: Tensor
    """Held while a slot waits for its transition to complete."""
    world: Any
    """A tensor environment's state, and each episode's age."""


def as_batch(decisions: Decisions, outcomes: Outcomes) -> Batch:
    return Batch(**decisions._asdict(), **outcomes._asdict())


class Collector:
    """The kernel also steps a tensor environment. A `Source` steps any other, between ticks."""

    def __init__(
        self,
        lockstep: Lockstep,
        agent: Agent,
        state: State,
        numbers: Numbers,
        time: int,
        slots: int,
        tensor_env: TensorEnv | None = None,
    ) -> None:
        self.agent, self.time, self.slots, self.env = agent, time, slots, tensor_env
        spec = agent.spec
        self.timestep = lockstep.mirror(TimeStep.empty(spec, slots))
        self.outcomes = lockstep.mirror(Outcomes.empty(spec, time, slots))
        self.decisions = lockstep.mirror(Decisions.empty(spec, time, slots))
        self.rollouts = [
            as_batch(*halves)
            for halves in zip(self.decisions.members, self.outcomes.members, strict=True)
        ]
        """Each member's rollout, as NumPy arrays."""

        draws = action_noise(spec, slots)
        world = None
        if tensor_env is not None:
            draws["world"] = Draw(
                "uniform", (slots, tensor_env.reset_noise + tensor_env.step_noise)
            )
            world = (
                tensor_env.reset(torch.zeros(slots, tensor_env.reset_noise)),
                torch.zeros(slots, dtype=torch.int64),
            )
        memory = {name: m for name, m in agent.nets.new_memory(slots).items() if name != "critic"}
        row = torch.zeros(1, dtype=torch.int64)
        self.carry = lockstep.repeat(
            Carry(row, memory, torch.zeros(slots, spec.action_size), world)
        )
        self.noise = lockstep.noise(draws, time)
        buffers = [
            each.device for each in (self.timestep, self.decisions, self.outcomes, self.noise)
        ]
        self.kernel = lockstep.kernel("act", self._tick, (state, numbers, self.carry, *buffers))

    def tick(self) -> None:
        self.timestep.upload()
        self.kernel.run()
        self.timestep.download()

    def ticker(self) -> Callable[[], Any]:
        """`tick`, less its copies where there are none to make."""
        return self.tick if self.timestep.is_apart else self.kernel.run

    def reset_world(self, seat: int, generator: np.random.Generator) -> None:
        """Begin an episode in each of a member's copies of the tensor environment."""
        assert self.env is not None
        noise = torch.from_numpy(generator.random((self.slots, self.env.reset_noise), np.float32))
        state, age = tree_index(self.carry.world, seat)
        assign(state, self.env.reset(noise))
        age.zero_()
        timestep = tree_index(self.timestep.device, seat)
        assign((timestep.observation, timestep.mask), self._observe(state))
        self.timestep.download()

    def _tick(
        self,
        state: State,
        numbers: Numbers,
        carry: Carry,
        timestep: TimeStep,
        decisions: Decisions,
        outcomes: Outcomes,
        noise: Noise,
    ) -> None:
        noise = read_row(noise, carry.row)
        memory = select(timestep.start, tree_map(torch.zeros_like, carry.memory), carry.memory)
        chosen = self.agent.act(state, timestep.observation, timestep.mask, memory, noise, numbers)
        action, memory = select(timestep.acting, chosen, (carry.action, carry.memory))
        write_row(
            decisions,
            carry.row,
            Decisions(timestep.observation, timestep.mask, timestep.start, action),
        )
        # The run stops at NaN, but not before this action would have reached a simulator.
        parts = environment_action(self.agent.spec, action.nan_to_num())
        new_timestep, world = timestep._replace(action=parts), carry.world
        if self.env is not None:
            new_timestep, world, outcome = self._simulate(
                self.env, timestep, world, parts, noise["world"]
            )
            write_row(outcomes, carry.row, outcome)
        row = torch.where(carry.row + 1 < self.time, carry.row + 1, 0)
        assign((timestep, carry), (new_timestep, Carry(row, memory, action, world)))

    def _simulate(
        self,
        env: TensorEnv,
        timestep: TimeStep,
        world: Any,
        parts: tuple[Tensor, ...],
        noise: Tensor,
    ) -> tuple[TimeStep, Any, Outcomes]:
        state, age = world
        reset_noise, step_noise = noise[:, : env.reset_noise], noise[:, env.reset_noise :]
        state, reward, terminated = env.step(state, nest(env.action_space, parts), step_noise)
        reward, terminated, age = reward.flatten(), terminated.flatten(), age + 1
        truncated = (
            age >= env.max_episode_steps if env.max_episode_steps else torch.zeros_like(terminated)
        )
        outcome = Outcomes(
            *self._observe(state), reward, terminated, truncated, torch.ones_like(terminated)
        )
        ended = terminated | truncated
        world = select(ended, (env.reset(reset_noise), torch.zeros_like(age)), (state, age))
        observation, mask = self._observe(world[0])
        return timestep._replace(observation=observation, mask=mask, start=ended), world, outcome

    def _observe(self, state: Any) -> tuple[Observation, Tensor | None]:
        assert self.env is not None
        spec, observation = self.agent.spec, self.env.observe(state)
        mask = observation[MASK_KEY] if spec.mask_source == "observation" else self.env.mask(state)
        return tuple(
            field.pick(observation) for field in spec.fields
        ), mask.bool() if spec.masked else None  # type: ignore[union-attr]
