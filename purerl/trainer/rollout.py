"""Acting, and stepping a tensor environment: the two halves of a tick."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from purerl.algos.agent import Agent
from purerl.core.actions import environment_action
from purerl.core.noise import Noise
from purerl.core.spaces import nest
from purerl.core.spec import MASK_KEY, Spec, stored_dtype
from purerl.core.state import Batch, Memory, Numbers, Observation, State
from purerl.core.trees import select, tree_map
from purerl.envs.tensor import TensorEnv


class Decision(NamedTuple):
    """The half of a transition that is known on acting: `[slot, ...]`."""

    observation: Observation
    mask: Tensor | None
    start: Tensor
    action: Tensor


class Acting(NamedTuple):
    """What acting carries from one tick to the next."""

    memory: Memory
    action: Tensor
    """Held while a slot waits for its transition to complete."""

    @classmethod
    def init(cls, agent: Agent, slots: int) -> "Acting":
        action = torch.zeros(slots, agent.spec.action_size)
        return cls(agent.nets.new_memory(slots, acting=True), action)


class World(NamedTuple):
    """The copies of a tensor environment."""

    state: Any
    age: Tensor
    running_return: Tensor
    last_return: Tensor
    """Of each copy's latest whole episode, where `has_ended` says that there is one."""
    has_ended: Tensor

    @classmethod
    def init(cls, env: TensorEnv, noise: Tensor) -> "World":
        """noise: uniform, `[slots, reset_noise]`."""
        age = torch.zeros(len(noise), dtype=torch.int64)
        return cls(
            tree_map(torch.clone, env.reset(noise)), age, age.float(), age.float(), age.bool()
        )


def fields_of(spec: Spec, observation: Any) -> Observation:
    """An observation that is nested as its space is, as one tensor for each field."""
    return tuple(
        torch.as_tensor(field.pick(observation)).to(getattr(torch, stored_dtype(field).name))
        for field in spec.fields
    )


def mask_of(spec: Spec, observation: Any, mask: Any) -> Tensor | None:
    if spec.mask_source == "observation" and mask is None:
        mask = observation[MASK_KEY]
    return None if mask is None or not spec.masked else torch.as_tensor(mask).bool()


def decide(
    agent: Agent,
    state: State,
    numbers: Numbers,
    acting: Acting,
    seen: tuple[Observation, Tensor | None, Tensor],
    noise: Noise,
    to_move: Tensor | None = None,
) -> tuple[Acting, Any, Decision]:
    """seen: the observation, its mask, and which episodes start with it.

    Also returns the action as the environment takes it. Slots that are not `to_move` keep theirs.
    """
    observation, mask, start = seen
    memory = select(start, tree_map(torch.zeros_like, acting.memory), acting.memory)
    action, memory = agent.act(state, observation, mask, memory, noise, numbers)
    new = Acting(memory, action)
    new = new if to_move is None else select(to_move, new, acting)
    # A run stops at NaN, but not before this action would have reached a simulator.
    parts = environment_action(agent.spec, new.action.nan_to_num())
    return new, nest(agent.spec.action_space, parts), Decision(*seen, new.action)


def observe(env: TensorEnv, spec: Spec, state: Any) -> tuple[Observation, Tensor | None]:
    observation = env.observe(state)
    mask = None if spec.mask_source == "observation" else env.mask(state)
    return fields_of(spec, observation), mask_of(spec, observation, mask)


def simulate(
    env: TensorEnv, spec: Spec, world: World, action: Any, decision: Decision, noise: Tensor
) -> tuple[World, Batch]:
    """One step of each copy, and a reset where it ends. noise: for the reset, then the step."""
    state, reward, terminated = env.step(world.state, action, noise[:, env.reset_noise :])
    reward, terminated, age = reward.flatten().float(), terminated.flatten().bool(), world.age + 1
    limit = env.max_episode_steps
    truncated = age >= limit if limit else torch.zeros_like(terminated)
    next_observation, next_mask = observe(env, spec, state)
    transition = Batch(
        *decision, reward, terminated, truncated, next_observation, next_mask, age > 0
    )
    total, zero = world.running_return + reward, torch.zeros_like(age)
    going = World(state, age, total, world.last_return, world.has_ended)
    restarted = World(env.reset(noise[:, : env.reset_noise]), zero, zero.float(), total, age > 0)
    new = select(terminated | truncated, restarted, going)
    return tree_map(lambda value, old: value.to(old.dtype), new, world), transition
