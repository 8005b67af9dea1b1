"""A trained policy, which needs neither its environment nor a compiler."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purerl.algos.agent import Agent
from purerl.core.actions import environment_action
from purerl.core.errors import PurerlError
from purerl.core.noise import Noise, action_noise, sample_noise
from purerl.core.spaces import Array, Leaf
from purerl.core.spec import MASK_KEY, stored_dtype
from purerl.core.state import Memory, Observation, State
from purerl.core.trees import Params, tree_map


class Policy:
    """Memory is one vector: pass `None` at an episode's start, then what `act` returned."""

    def __init__(self, agent: Agent, state: State, numbers: Mapping[str, float]) -> None:
        self.agent, self.spec = agent, agent.spec
        self.state = tree_map(lambda leaf: leaf.to("cpu", copy=True), policy_part(state))
        self._actor = copy.copy(agent)
        self._actor.nets = agent.nets.ready_to_act(self.state)
        self.numbers = {
            name: torch.tensor(value, dtype=torch.float32)
            for name, value in numbers.items()
            if name != "warming_up"
        }
        self._first_choices = np.cumsum((0, *self.spec.branches[:-1]))
        self.generator = np.random.default_rng()
        """Where sampled actions come from. Replace it to make them repeatable."""

    @property
    def params(self) -> Params:
        """The pytree of tensors by network, frozen ones included."""
        frozen = self.state.frozen
        return {
            name: own | frozen[name] if name in frozen else own
            for name, own in self.state.params.items()
        }

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, Array | None]:
        """An action that the environment accepts, for one raw observation; and the next memory."""
        noise = None if deterministic else sample_noise(action_noise(self.spec, 1), self.generator)
        with torch.inference_mode():
            given = self._batch_of_one(observation, memory, mask, needs_mask=True)
            parts, after = self.act_on_batch(*given, noise)
        flat = (
            np.concatenate([after[name][0].numpy() for name in self.agent.nets.memory_widths])
            if after
            else None
        )
        return self.spec.split_actions([part.numpy() for part in parts])[0], flat

    def value(self, observation: Any, memory: Array | None = None, mask: Any = None) -> float:
        """The task's value in its own units. `memory` is the one that `act` would be given.

        It needs the mask only where it is a mean of action values, as under SAC.
        """
        critic = self.agent.nets.networks.get("critic")
        over_actions = critic is None or bool(critic.copies)
        with torch.inference_mode():
            given = self._batch_of_one(observation, memory, mask, needs_mask=over_actions)
            return float(self.agent.value(self.state, *given))

    def act_on_batch(
        self, observation: Observation, mask: Tensor | None, memory: Memory, noise: Noise | None
    ) -> tuple[tuple[Tensor, ...], Memory]:
        action, memory = self._actor.act(self.state, observation, mask, memory, noise, self.numbers)
        return environment_action(self.spec, action), memory

    def _batch_of_one(
        self, observation: Any, memory: Array | None, mask: Any, needs_mask: bool
    ) -> tuple[Observation, Tensor | None, Memory]:
        fields = tuple(_field_of(observation, field) for field in self.spec.fields)
        if mask is None and self.spec.mask_source == "observation":
            mask = observation[MASK_KEY]
        if mask is None and self.spec.masked and needs_mask:
            where = "action_masks()" if self.spec.mask_source == "method" else f"info[{MASK_KEY!r}]"
            raise PurerlError(
                "This policy was trained with action masks, so it has not learned what is illegal. "
                f"Give the environment's {where} as mask."
            )
        return fields, self._mask(mask, needs_mask), self._memory(memory)

    def _mask(self, mask: Any, needed: bool) -> Tensor | None:
        if mask is None:
            return None
        parts = map(np.asarray, mask if isinstance(mask, tuple | list) else [mask])
        if any(part.dtype.kind == "f" and np.isnan(part).any() for part in parts):
            raise PurerlError("The mask holds NaN. Give true for each choice that is allowed.")
        allowed = self.spec.flatten_mask(mask).astype(bool)
        if (
            needed
            and allowed.size
            and not np.logical_or.reduceat(allowed, self._first_choices).all()
        ):
            raise PurerlError(
                "The mask allows no action: it forbids every choice of a branch. Allow at least "
                "one, and do not act once the episode has ended."
            )
        return torch.from_numpy(allowed[None])

    def _memory(self, memory: Array | None) -> Memory:
        widths = self.agent.nets.memory_widths
        if memory is None or not widths:
            return self.agent.nets.new_memory(1)
        flat = np.array(memory, np.float32).reshape(1, -1)
        if flat.size != sum(widths.values()) or not _is_finite(flat):
            raise PurerlError(
                f"memory must be {sum(widths.values())} numbers, none NaN or infinite. Give None "
                "at an episode's start, and then what act returned."
            )
        return dict(zip(widths, torch.from_numpy(flat).split([*widths.values()], -1), strict=True))


def _field_of(observation: Any, field: Leaf) -> Tensor:
    """A copy, as a batch of one."""
    try:
        given = np.asarray(field.pick(observation))
        # Casting to an integer would hide NaN.
        hidden = field.dtype.kind != "f" and not _is_finite(given)
        value = given if hidden else given.astype(stored_dtype(field), order="C")
    except (KeyError, IndexError, TypeError, ValueError):
        value = None
    if value is None or value.shape != field.shape:
        raise PurerlError(
            f"{field.name('observation')} must have shape {field.shape}. Give one "
            "observation, as the environment returns it."
        )
    if not _is_finite(value):
        raise PurerlError(f"{field.name('observation')} holds NaN or infinity. Give numbers.")
    return torch.from_numpy(value[None])


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def policy_part(state: State) -> State:
    """What acting and valuing need of a state. Its tensors are the state's own."""
    params, frozen = (
        {key: value for key, value in tree.items() if not key.startswith("rewards.")}
        for tree in (state.params, state.frozen)
    )
    tracked = state.tracked._replace(running_return=None, memory={}, signals={})
    return State(params, frozen, {}, {}, tracked, state.updates)
