"""Where experience comes from: any kind of environment, behind preallocated arrays.

A *slot* is one stream of experience: a copy of the environment, or one agent in a copy. At each
tick the trainer fills `timestep.action`, and `step(t)` writes row `t` of the outcomes and the
observations to act on next. A slot whose transition did not complete at a tick leaves a hole there.
"""

import abc
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from purerl.core.errors import PurerlError
from purerl.core.generators import GlobalGenerators
from purerl.core.spaces import Array
from purerl.core.spec import MASK_KEY, Spec


class TimeStep(NamedTuple):
    """The present: `[slot, ...]`."""

    observation: tuple[Any, ...]
    mask: Any
    start: Any
    acting: Any
    """False for a slot that is waiting for its turn."""
    action: tuple[Any, ...]

    @classmethod
    def empty(cls, spec: Spec, slots: int) -> "TimeStep":
        return cls(
            observation=spec.observation_arrays(slots),
            mask=np.ones((slots, spec.choices), bool) if spec.masked else None,
            start=np.ones(slots, bool),
            acting=np.ones(slots, bool),
            action=tuple(np.zeros((slots, *part.shape), part.dtype) for part in spec.parts),
        )


class Outcomes(NamedTuple):
    """What actions led to: `[time, slot, ...]`. The trainer calls `clear` before each rollout."""

    next_observation: tuple[Any, ...]
    next_mask: Any
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any

    @classmethod
    def empty(cls, spec: Spec, time: int, slots: int) -> "Outcomes":
        return cls(
            next_observation=spec.observation_arrays(time, slots),
            next_mask=np.ones((time, slots, spec.choices), bool) if spec.masked else None,
            reward=np.zeros((time, slots), np.float32),
            terminated=np.zeros((time, slots), bool),
            truncated=np.zeros((time, slots), bool),
            valid=np.ones((time, slots), bool),
        )

    def clear(self) -> None:
        """Set the usual case, so that a source need only write the exceptions."""
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.valid.fill(True)


class Source(abc.ABC):
    def __init__(self, spec: Spec, timestep: TimeStep, outcomes: Outcomes) -> None:
        self.spec, self.timestep, self.outcomes = spec, timestep, outcomes
        self.write_observation = writer(spec, timestep.observation)
        self.write_next_observation = writer(spec, outcomes.next_observation)
        self.final_infos: list[dict[str, float]] = []
        """The numbers in `info` at each episode's end, for the trainer to take."""
        self.task_reward: Array | None = None
        """Like `outcomes.reward`, from beneath the wrappers. `None` if none can change it."""
        self._generators: GlobalGenerators | None = None

    @property
    def score(self) -> Any:
        """`[time, slot]`: the rewards that count towards a return."""
        return self.outcomes.reward if self.task_reward is None else self.task_reward

    @abc.abstractmethod
    def reset(self, seed: int) -> None:
        """Begin an episode in every slot."""

    @abc.abstractmethod
    def step(self, t: int) -> None: ...

    @abc.abstractmethod
    def state_dict(self) -> Any:
        """Plain data and arrays from which `restore` can bring the open episodes back."""

    @abc.abstractmethod
    def restore(self, state: Any) -> bool:
        """Bring back the episodes that the timestep shows, and say whether that was possible."""

    @abc.abstractmethod
    def render(self) -> Any:
        """A frame of the first copy."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def save_generators(self) -> Any:
        return self._generators and self._generators.state_dict()

    def load_generators(self, state: Any) -> None:
        if self._generators and isinstance(state, dict):
            self._generators.load_state_dict(state)

    def _prepare(self, seed: int, *, stock: bool, tapped: bool) -> None:
        """Only a user's code draws from the global generators, so only that pays for its own."""
        self.task_reward = np.zeros_like(self.outcomes.reward) if tapped else None
        self._generators = None if stock else GlobalGenerators()
        self._activate(seed)

    def _activate(self, seed: int | None = None) -> None:
        """Call this before the environments run."""
        if self._generators and seed is None:
            self._generators.activate()
        elif self._generators and seed is not None:
            self._generators.seed(seed)

    def note_ending(self, info: Mapping[str, Any]) -> None:
        if found := {
            str(k): float(v) for k, v in info.items() if isinstance(v, numbers.Real | np.bool_)
        }:
            self.final_infos.append(found)

    def shows(self, slot: int, observation: Any) -> bool:
        """Whether the timestep holds exactly this observation."""
        pairs = zip(self.spec.fields, self.timestep.observation, strict=True)
        return all(
            np.array_equal(np.asarray(f.pick(observation), a.dtype), a[slot]) for f, a in pairs
        )


def read_mask(spec: Spec, env: Any, observation: Any, info: Mapping[str, Any]) -> Array:
    """One copy's mask. A final observation need not have one."""
    match spec.mask_source:
        case "observation":
            mask = observation[MASK_KEY]
        case "method":
            mask = env.get_wrapper_attr("action_masks")
            mask = mask() if callable(mask) else mask
        case _:
            mask = info.get(MASK_KEY)
    return np.ones(spec.choices, bool) if mask is None else spec.flatten_mask(mask)


def copy_seeds(seed: int, count: int) -> list[int]:
    """Seeds that copies of different runs do not share, small enough for any library."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()  # type: ignore[no-any-return]


def require_legal_actions(spec: Spec, mask: Array, acting: Array, env_steps: int) -> None:
    """mask: `[slots, choices]`; acting: `[slots]`."""
    first_choices = np.cumsum((0, *spec.branches[:-1]))
    stuck = ~np.logical_or.reduceat(mask, first_choices, axis=1).all(1) & acting
    if stuck.any():
        raise PurerlError(
            f"Environment {stuck.argmax()} allows no action at step {env_steps}: its action mask "
            "forbids every choice of a branch. Allow at least one, with 1 or true, until the "
            "episode ends."
        )


def writer(spec: Spec, arrays: tuple[Array, ...]) -> Callable[[Any, Any], None]:
    """A function that copies an observation into `arrays` at an index."""
    if not spec.fields[0].path:
        return arrays[0].__setitem__

    def write(index: Any, observation: Any) -> None:
        for field, array in zip(spec.fields, arrays, strict=True):
            array[index] = field.pick(observation)

    return write
