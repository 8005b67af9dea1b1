"""The action vector, taken apart for networks and for environments."""

import math

import numpy as np
import torch
from torch import Tensor

from purerl.core.distributions import Categorical
from purerl.core.errors import PurerlError
from purerl.core.noise import Noise
from purerl.core.spaces import Array
from purerl.core.spec import Spec


def constant(values: Array, like: Tensor) -> Tensor | float:
    """A fixed array in `like`'s type. Equal elements become a number, which compiles to less."""
    if values.size and (values == values.flat[0]).all():
        return values.flat[0].item()  # type: ignore[no-any-return]
    return torch.tensor(values.tolist(), dtype=like.dtype, device=like.device)


def one_hot(indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """`[..., len(sizes)]` indices as `[..., sum(sizes)]` floats."""
    if len(set(sizes)) == 1:
        return (
            (indices[..., None] == torch.arange(sizes[0], device=indices.device))
            .flatten(-2)
            .float()
        )
    return torch.cat([one_hot(indices[..., k : k + 1], (n,)) for k, n in enumerate(sizes)], -1)


def action_features(spec: Spec, action: Tensor) -> Tensor:
    """The action that the environment got, as `[..., continuous + choices]` network inputs."""
    pieces = []
    if spec.continuous:
        continuous = action[..., : spec.continuous]
        limit = constant(np.where(spec.bounded, 1.0, np.inf), action)
        pieces.append(continuous.clamp(-limit, limit))  # type: ignore[arg-type]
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
        if not part.choices and not spec.bounded[column].all():
            index = int(spec.bounded[column].argmin())
            raise PurerlError(
                f"{algorithm} needs finite action bounds, but {part.name('action')}[{index}] runs from "
                f"{part.space.low.flat[index]:g} to {part.space.high.flat[index]:g}. "
                "Give the Box real bounds, or use algo=ppo."
            )


def environment_action(spec: Spec, action: Tensor) -> tuple[Tensor, ...]:
    """One tensor per part of the action space, in its shape, type, offset and bounds."""
    parts = []
    for part, column in zip(spec.parts, spec.columns(), strict=True):
        dtype = getattr(torch, part.dtype.name)
        value = action[..., column]
        if part.choices:
            value = value.long()
            value = value.clamp(max=constant(np.array(part.choices) - 1, value))
            value = value + constant(part.start.ravel(), value)
        else:
            # Bounds are compared in a type that holds them exactly.
            value = value if dtype in (torch.float16, torch.float32) else value.double()
            value = value * constant(spec.half_range[column], value)
            value = value + constant(spec.centre[column], value)
            value = value if dtype.is_floating_point else value.round()
            low, high = (side.ravel().astype(float) for side in (part.space.low, part.space.high))
            value = value.clamp(min=constant(low, value)).clamp(max=constant(high, value))
        parts.append(value.to(dtype).reshape((*action.shape[:-1], *part.shape)))
    return tuple(parts)
