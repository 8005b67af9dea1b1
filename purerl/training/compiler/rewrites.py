"""Operations that the CPU does faster when they are spelled another way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

CPU_REWRITES: dict[Any, Callable[..., Any]] = {}
