"""Whether observations fit their space. An array would broadcast or truncate those that do not."""

from typing import Any

import numpy as np
from gymnasium import Space

from purerl.core.errors import PurerlError
from purerl.core.spaces import Array, Leaf, leaves

FIRST_STEPS = 1_000
THEN_EVERY = 61  # A prime, so as not to keep meeting the same step of an episode.


class FitCheck:
    """A float outside a Box's bounds passes: it reaches the network as it is."""

    def __init__(self, space: Space[Any], *leading: int) -> None:
        self._fields, self._leading, self._steps = leaves(space), leading, 0

    def sample(self, observation: Any, ended: bool = False) -> None:
        """Check the first steps, each episode's last, and now and then another."""
        self._steps += 1
        if ended or self._steps <= FIRST_STEPS or not self._steps % THEN_EVERY:
            self.require(observation)

    def require(self, observation: Any) -> None:
        for field in self._fields:
            try:
                values = np.asarray(field.pick(observation))
            except (KeyError, IndexError, TypeError):
                raise _misfit(field, "it is missing") from None
            except ValueError:
                raise _misfit(field, "its rows differ in length") from None
            if values.shape != self._leading + field.shape:
                raise _misfit(field, f"its shape is {values.shape}", self._leading)
            if values.dtype != field.dtype:
                _require_exact_cast(field, values)
            if field.choices:
                require_categories(field, values)


def require_categories(field: Leaf, values: Array) -> None:
    """values: `[..., *field.shape]`, of a field that has choices."""
    indices = values - field.start
    if (outside := (indices < 0) | (indices >= np.reshape(field.choices, field.shape))).any():
        raise _misfit(field, f"it holds {values[outside][0]}")


def _require_exact_cast(field: Leaf, values: Array) -> None:
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(field.dtype)
    except (TypeError, ValueError):
        raise _misfit(field, f"it holds {values.flat[0]!r}") from None
    if field.dtype.kind != "f" and (changed := cast != values).any():
        raise _misfit(field, f"it holds {values[changed][0]}")


def _misfit(field: Leaf, found: str, leading: tuple[int, ...] = ()) -> PurerlError:
    return PurerlError(
        f"The observation space declares {field.name('observation')} as {field.space}, with the "
        f"shape {leading + field.shape}, but {found}. Make the two agree."
    )
