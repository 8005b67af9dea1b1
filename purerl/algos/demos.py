"""Demonstrations: whole episodes, laid end to end and sampled inside an update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import InstanceOf, PlainSerializer
from torch import Tensor

from purerl.core.errors import PurerlError
from purerl.core.names import name_of
from purerl.core.settings import LOOP
from purerl.core.spaces import Array, Leaf
from purerl.core.spec import MASK_KEY, Spec, stored_dtype
from purerl.core.state import Batch
from purerl.core.trees import tree_map


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode in the environment's own units, each array nested as its space is."""

    observations: Any
    """One more than there are actions."""
    actions: Any
    terminated: bool = False
    masks: Array | None = None
    """`[steps, choices]`, where the environment has action masks."""


def _recorded(demos: Any) -> str:
    return demos if isinstance(demos, str) else name_of(Episode)


Demos = Annotated[str | Sequence[InstanceOf[Episode]], PlainSerializer(_recorded), LOOP]
"""The id of a Minari dataset, or episodes."""


def as_transitions(spec: Spec, episodes: Sequence[Episode]) -> Batch:
    """All steps as one batch whose only leading axis is time."""
    if not episodes:
        raise PurerlError("The demonstrations hold no episode.")
    columns = [_columns(spec, episode) for episode in episodes]
    return Batch(**tree_map(lambda *parts: torch.from_numpy(np.concatenate(parts)), *columns))


def sample_windows(demos: Batch, noise: Tensor, length: int, burn_in: int) -> Batch:
    """One window of `burn_in + length` steps for each uniform number in `noise`."""
    total = len(demos.valid)
    last = (noise * (total + length - 1)).long()
    rows = last + torch.arange(1 - length - burn_in, 1, device=noise.device)[:, None]
    batch = tree_map(lambda leaf: leaf[rows.clamp(0, total - 1)], demos)
    real, learning = (rows >= 0) & (rows < total), rows > last - length
    return batch._replace(valid=real & learning, burn_in=real & ~learning)


def _columns(spec: Spec, episode: Episode) -> dict[str, Any]:
    parts = [_checked(part, episode.actions, "action") for part in spec.parts]
    steps = len(parts[0])
    seen = episode.observations
    fields = [_checked(f, seen, "observation").astype(stored_dtype(f)) for f in spec.fields]
    if not steps or any(len(field) != steps + 1 for field in fields):
        raise PurerlError(
            f"A demonstration has {steps} actions and {len(fields[0])} observations. An episode "
            "needs at least one action, and one more observation than actions."
        )
    mask = None
    if spec.masked:
        given = seen[MASK_KEY] if isinstance(seen, Mapping) and MASK_KEY in seen else episode.masks
        mask = np.ones((steps + 1, spec.choices), bool)
        if given is not None:
            mask[: len(given)] = [spec.flatten_mask(row) for row in given]
    index = np.arange(steps)
    last = index == steps - 1
    return {
        "observation": tuple(field[:-1] for field in fields),
        "mask": None if mask is None else mask[:-1],
        "start": index == 0,
        "action": spec.encode_actions(parts),
        "reward": np.zeros(steps, np.float32),
        "terminated": last & episode.terminated,
        "truncated": last & (not episode.terminated),
        "next_observation": tuple(field[1:] for field in fields),
        "next_mask": None if mask is None else mask[1:],
        "valid": np.ones(steps, bool),
    }


def _checked(leaf: Leaf, nested: Any, root: str) -> Any:
    try:
        array = np.asarray(leaf.pick(nested))
    except (KeyError, IndexError, TypeError):
        raise PurerlError(f"The demonstrations have no {leaf.name(root)}.") from None
    counts = np.reshape(leaf.choices, leaf.shape) if leaf.choices else 0
    if array.shape[1:] != leaf.shape:
        problem = f"has shape {array.shape[1:]}, not {leaf.shape}"
    elif not np.isfinite(array).all():
        problem = "holds NaN or infinity"
    elif leaf.choices and ((array < leaf.start) | (array - leaf.start >= counts)).any():
        problem = f"has values outside {leaf.space}"
    else:
        return array
    raise PurerlError(f"In the demonstrations, {leaf.name(root)} {problem}.")
