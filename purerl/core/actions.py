"""The action vector, taken apart for networks and for environments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from purerl.core.distributions import Categorical
from purerl.core.errors import PurerlError
from purerl.core.noise import Noise
from purerl.core.spec import Spec


def constant(values: Sequence[float], like: Tensor) -> Any:
    """Fixed values in `like`'s type. Equal ones become a number, which compiles to less."""
    if all(value == values[0] for value in values):
        return values[0]
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def one_hot(indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """`[..., len(sizes)]` indices as `[..., sum(sizes)]` floats."""
    if len(set(sizes)) == 1:
        chosen = indices[..., None] == torch.arange(sizes[0], device=indices.device)
        return chosen.flatten(-2).float()
    return torch.cat([one_hot(indices[..., k : k + 1], (n,)) for k, n in enumerate(sizes)], -1)


def action_features(spec: Spec, action: Tensor) -> Tensor:
    """The action that the environment got, as `[..., continuous + choices]` network inputs."""
    pieces = []
    if spec.continuous:
        continuous = action[..., : spec.continuous]
        limit = constant([1.0 if bounded else math.inf for bounded in spec.bounded], action)
        pieces.append(continuous.clamp(-limit, limit))
    if spec.branches:
        pieces.append(one_hot(action[..., spec.continuous :], spec.branches))
    return torch.cat(pieces, -1)


def uniform_action(spec: Spec, noise: Noise, mask: Tensor | None) -> Tensor:
    """Uniform within the bounds and among the allowed choices, from `action_noise`."""
    pieces = []
    if spec.continuous:
        pieces.append((noise["continuous"] * math.sqrt(0.5)).erf())
    if spec.branches:
        pieces.append(Categorical.of(noise["discrete"], spec.branches, mask).mode().float())
    return torch.cat(pieces, -1)


def require_bounds(spec: Spec, algorithm: str) -> None:
    """Refuse a continuous component that cannot be squashed into its range."""
    for part, column in zip(spec.parts, spec.columns(), strict=True):
        if not part.choices and not all(spec.bounded[column]):
            index = spec.bounded[column].index(False)
            raise PurerlError(
                f"{algorithm} needs finite action bounds, but {part.name('action')}[{index}] runs "
                f"from {part.space.low.flat[index]:g} to {part.space.high.flat[index]:g}. Give the "
                "Box real bounds, or use algo=ppo."
            )


def environment_action(spec: Spec, action: Tensor) -> tuple[Tensor, ...]:
    """One tensor per part of the action space, in its shape, type, offset and bounds."""
    parts = []
    for part, column in zip(spec.parts, spec.columns(), strict=True):
        dtype, value = getattr(torch, part.dtype_name), action[..., column]
        if part.choices:
            value = value.long()
            if len(spec.branches) > 1:  # If a mask forbids all, the choice may be padding.
                value = value.clamp(max=constant([size - 1 for size in part.choices], value))
            if any(part.offsets):
                value = value + constant(part.offsets, value)
        else:
            # Bounds are compared in a type that holds them exactly.
            value = value if dtype in (torch.float16, torch.float32) else value.double()
            value = value * constant(spec.half_range[column], value)
            value = value + constant(spec.centre[column], value)
            value = value if dtype.is_floating_point else value.round()
            value = value.clamp(min=constant(spec.low[column], value))
            value = value.clamp(max=constant(spec.high[column], value))
        parts.append(value.to(dtype).reshape((*action.shape[:-1], *part.shape)))
    return tuple(parts)
