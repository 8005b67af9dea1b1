"""Randomness is an argument: a pure function declares the noise it needs, and is given it."""

import zlib
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from purerl.core.spaces import Array
from purerl.core.spec import Spec
from purerl.core.trees import tree_map

Noise = dict[str, Tensor]


@dataclass(frozen=True)
class Draw:
    """A request for standard normal noise, or for uniform noise in [0, 1)."""

    kind: Literal["normal", "uniform"]
    shape: tuple[int, ...]
    dtype: ClassVar[Any] = np.float32

    def fill(self, array: Array, generator: np.random.Generator) -> None:
        draw = generator.standard_normal if self.kind == "normal" else generator.random
        draw(out=array, dtype=np.float32)


def action_noise(spec: Spec, *leading: int) -> dict[str, Draw]:
    """What sampling one action per leading index takes."""
    draws = {
        "continuous": Draw("normal", (*leading, spec.continuous)),
        "discrete": Draw("uniform", (*leading, spec.choices)),
    }
    return {name: draw for name, draw in draws.items() if draw.shape[-1]}


def repeated(requests: Any, times: int) -> Any:
    """The same requests with a new first axis."""
    return tree_map(lambda draw: Draw(draw.kind, (times, *draw.shape)), requests)


def sample_noise(requests: Any, rng: np.random.Generator, device: Any = "cpu") -> Any:
    """A tensor for each request of a pytree."""

    def sample(request: Draw) -> Tensor:
        request.fill(array := np.empty(request.shape, request.dtype), rng)
        return torch.from_numpy(array).to(device)

    return tree_map(sample, requests)


def seeded_rng(seed: int, purpose: str) -> np.random.Generator:
    """A stream that no other seed and no other purpose shares."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),))
    return np.random.Generator(np.random.PCG64(sequence))
