"""What the sources have in common whose environments run in this process."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from purerl.core.generators import GlobalGenerators
from purerl.core.spaces import Array
from purerl.core.spec import Spec
from purerl.envs.source import Arrays, Source

NUMBERS = float, numbers.Real, np.bool_  # The first only spares most values the slow second.


class LocalSource(Source):
    borrowed = False
    """Whether the environments are the user's, and so are left open."""

    def __init__(
        self, envs: Sequence[Any], adapters: Sequence[Any], arrays: Arrays, seed: int, stock: bool
    ) -> None:
        """Only a user's code draws from the global generators, so `stock` code pays for none."""
        super().__init__(*arrays)
        self.envs, self._adapters = list(envs), adapters
        self.write_observation = writer(self.spec, self.timestep.observation)
        self.write_next_observation = writer(self.spec, self.outcomes.next_observation)
        if any(adapter.tap for adapter in adapters):
            self.task_reward = np.zeros_like(self.outcomes.reward)
        self._generators = None if stock else GlobalGenerators()
        self._activate(seed)

    def render(self) -> Any:
        self._activate()
        return self.envs[0].render()

    def close(self) -> None:
        self._activate()
        for adapter in self._adapters:
            adapter.release()
        for env in () if self.borrowed else self.envs:
            env.close()

    def save_generators(self) -> Any:
        return self._generators and self._generators.state_dict()

    def load_generators(self, state: Any) -> None:
        if self._generators and isinstance(state, dict):
            self._generators.load_state_dict(state)

    def note_ending(self, info: Mapping[str, Any]) -> None:
        if found := {str(key): float(v) for key, v in info.items() if isinstance(v, NUMBERS)}:
            self.final_infos.append(found)

    def _activate(self, seed: int | None = None) -> None:
        """Call this before the environments run."""
        if self._generators and seed is None:
            self._generators.activate()
        elif self._generators and seed is not None:
            self._generators.seed(seed)


def writer(spec: Spec, arrays: tuple[Array, ...]) -> Callable[[Any, Any], None]:
    """A function that copies an observation into `arrays` at an index."""
    if not spec.fields[0].path:
        return functools.partial(operator.setitem, arrays[0])

    def write(index: Any, observation: Any) -> None:
        for field, array in zip(spec.fields, arrays, strict=True):
            array[index] = field.pick(observation)

    return write
