"""What an agent sees and does.

Inside purerl an observation is a tuple with one array per leaf of its space. An action is one
float32 vector: the continuous components, in units where the bounds are -1 and 1, and then the
index chosen in each discrete branch.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Space

from purerl.core import spaces
from purerl.core.errors import PurerlError
from purerl.core.spaces import Array, Leaf

MaskSource = Literal["method", "info", "observation"]
MASK_KEY = "action_mask"
UNBOUNDED = 1e18  # Environments write float32's largest value where they mean infinity.


class Spec:
    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        mask_source: MaskSource | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.fields = spaces.leaves(observation_space)
        self.parts = spaces.leaves(action_space)
        self.branches = tuple(size for part in self.parts for size in part.choices)
        self.mask_source = mask_source if self.branches else None

        boxes = [part.space for part in self.parts if not part.choices]
        low, high = (
            np.concatenate([[], *(getattr(box, side).ravel() for box in boxes)])
            for side in ("low", "high")
        )
        self.low, self.high = tuple(low.tolist()), tuple(high.tolist())
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        self.bounded: tuple[bool, ...] = tuple(bounded.tolist())
        self.centre: tuple[float, ...] = tuple(((high + low) / 2).tolist())
        self.half_range: tuple[float, ...] = tuple(((high - low) / 2).tolist())

        self.continuous = len(low)
        self.choices = sum(self.branches)
        self.action_size = self.continuous + len(self.branches)
        if not self.action_size or not self.fields:
            raise PurerlError("The observation space and the action space must not be empty.")

    @property
    def masked(self) -> bool:
        return self.mask_source is not None

    def columns(self) -> list[slice]:
        """Where each part of the action space lies in the action vector."""
        next_free = {True: 0, False: self.continuous}
        columns = []
        for part in self.parts:
            is_box = not part.choices
            columns.append(slice(next_free[is_box], next_free[is_box] + part.size))
            next_free[is_box] += part.size
        return columns

    def observation_arrays(self, *leading: int) -> tuple[Array, ...]:
        """Zeroed room for observations."""
        return tuple(np.zeros((*leading, *f.shape), stored_dtype(f)) for f in self.fields)

    def flatten_mask(self, mask: Any) -> Array:
        """One flag per choice, from an array or from Gymnasium's tuple of arrays."""
        nested = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
        flat = np.concatenate([np.ravel(part) for part in mask]) if nested else np.ravel(mask)
        if flat.size != self.choices:
            raise PurerlError(
                f"An action mask has {flat.size} flags, but {self.action_space} has "
                f"{self.choices} choices. Give one flag per choice, true where it is allowed."
            )
        return require_flags(flat)

    def split_actions(self, parts: Sequence[Array]) -> list[Any]:
        """One action per row, as an environment takes it. None shares memory with `parts`."""
        if not self.parts[0].path:
            return _rows(self.parts[0], parts[0])
        columns = map(_rows, self.parts, parts)
        return [spaces.nest(self.action_space, row) for row in zip(*columns, strict=True)]

    def encode_actions(self, parts: Sequence[Array]) -> Array:
        """Action vectors `[B, action_size]` from actions in the environment's units."""
        action = np.zeros((len(parts[0]), self.action_size))
        for part, column, array in zip(self.parts, self.columns(), parts, strict=True):
            action[:, column] = (array - part.start).reshape(len(array), -1)
        action[:, : self.continuous] -= self.centre
        action[:, : self.continuous] /= [half or 1.0 for half in self.half_range]
        return action.astype(np.float32)

    def difference(self, other: "Spec") -> str | None:
        return spaces.first_difference(
            self.observation_space, other.observation_space, "observation"
        ) or spaces.first_difference(self.action_space, other.action_space, "action")

    def fingerprint(self) -> str:
        """Equal for two specs exactly when they are the same."""
        text = json.dumps(self.to_data(), default=lambda array: [array.dtype.name, array.tolist()])
        return hashlib.sha256(text.encode()).hexdigest()

    def to_data(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_data(self.observation_space),
            "action_space": spaces.to_data(self.action_space),
            "mask_source": self.mask_source,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Spec":
        return cls(
            spaces.from_data(data["observation_space"]),
            spaces.from_data(data["action_space"]),
            data["mask_source"],
        )


def require_flags(mask: Array) -> Array:
    """Refuse a mask that is meant to be added to logits: as flags, it would say the opposite."""
    if mask.itemsize > 1 and not mask.min() >= 0:
        raise PurerlError(
            f"An action mask holds {mask.min()}. Give one flag per choice, true where it is "
            "allowed. For a mask that is added to logits, that is `mask == 0`."
        )
    return mask


def stored_dtype(field: Leaf) -> np.dtype[Any]:
    """Networks compute in float32, so keeping more digits would only cost memory."""
    return np.dtype(np.float32) if field.dtype == np.float64 else field.dtype


def _rows(part: Leaf, array: Array) -> list[Any]:
    if part.is_discrete:
        return array.tolist()  # type: ignore[no-any-return]
    copy = array.astype(part.space.dtype)
    # Iterating is slower, and turns a shapeless Box's rows into scalars, which it does not contain.
    return [copy[row, ...] for row in range(len(copy))]
