"""Where experience comes from: any kind of environment, behind preallocated arrays.

A *slot* is one stream of experience: a copy of the environment, or one agent in a copy. At each
tick the trainer fills `timestep.action`, and `step(t)` writes row `t` of the outcomes and the
observations to act on next. A slot whose transition did not complete at a tick leaves a hole there.
"""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from purerl.core.errors import PurerlError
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


Arrays = tuple[Spec, TimeStep, Outcomes]
"""What a source writes to, with the spec that gives its shapes."""


class Source(abc.ABC):
    """Environments that write experience into arrays which the trainer owns.

    The trainer calls `reset` once. For each row `t` of a rollout it then fills `timestep.action`
    and calls `step`. The arrays are written in place and never replaced, as compiled code holds
    them. A source restarts its own episodes, and closes whatever it has opened.
    """

    def __init__(self, spec: Spec, timestep: TimeStep, outcomes: Outcomes) -> None:
        self.spec, self.timestep, self.outcomes = spec, timestep, outcomes
        self.final_infos: list[dict[str, float]] = []
        """The numbers in `info` at each episode's end, for the trainer to take."""
        self.task_reward: Array | None = None
        """Like `outcomes.reward`, from beneath the wrappers. `None` if none can change it."""

    @property
    def score(self) -> Any:
        """`[time, slot]`: the rewards that count towards a return."""
        return self.outcomes.reward if self.task_reward is None else self.task_reward

    @abc.abstractmethod
    def reset(self, seed: int) -> None:
        """Begin an episode in every slot."""

    @abc.abstractmethod
    def step(self, t: int) -> None:
        """Take the acting slots' actions, and write row `t` of `outcomes` and the next `timestep`.

        Where an episode ends, the row gets its last observation and the timestep the next's first.
        """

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
        """The state of the global random generators, if its environments have their own."""
        return None

    def load_generators(self, state: Any) -> None:
        return None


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
