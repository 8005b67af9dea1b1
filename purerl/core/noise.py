"""Randomness is an argument: a pure function declares the noise it needs, and is given it."""

import zlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from purerl.core.spaces import Array
from purerl.core.spec import Spec

Noise = dict[str, Tensor]


@dataclass(frozen=True)
class Draw:
    """A request for standard normal noise, or for uniform noise in [0, 1)."""

    kind: Literal["normal", "uniform"]
    shape: tuple[int, ...]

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


def seeded_rng(seed: int, purpose: str) -> np.random.Generator:
    """A stream that no other seed and no other purpose shares."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),))
    return np.random.Generator(np.random.PCG64(sequence))
