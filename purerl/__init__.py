"""Reinforcement learning for PyTorch in the style of JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from purerl.algos.a2c import A2C
    from purerl.algos.base import OffPolicy, OnPolicy
    from purerl.algos.cloning import Cloning
    from purerl.algos.demos import Episode
    from purerl.algos.ppo import PPO
    from purerl.algos.sac import SAC
    from purerl.algos.signals.base import RewardSignal
    from purerl.algos.signals.curiosity import Curiosity
    from purerl.algos.signals.gail import GAIL
    from purerl.algos.signals.rnd import RND
    from purerl.api import bench, evaluate, export, load, play, record, resume, train, train_many
    from purerl.api.trainer import Trainer
    from purerl.compiler.loops import scan
    from purerl.compiler.transforms import jit, stack, vmap
    from purerl.core.errors import PurerlError
    from purerl.core.trees import unstack
    from purerl.envs.config import Env
    from purerl.envs.tensor import TensorEnv
    from purerl.nets.config import Net
    from purerl.trainer.policy import Policy
    from purerl.training.run import Run

# Names are imported on first use, so that `--help`, `report` and environment workers need no torch.
_HOMES = {
    "algos.a2c": ["A2C"],
    "algos.base": ["OffPolicy", "OnPolicy"],
    "algos.cloning": ["Cloning"],
    "algos.demos": ["Episode"],
    "algos.ppo": ["PPO"],
    "algos.sac": ["SAC"],
    "algos.signals.base": ["RewardSignal"],
    "algos.signals.curiosity": ["Curiosity"],
    "algos.signals.gail": ["GAIL"],
    "algos.signals.rnd": ["RND"],
    "api": [
        "bench",
        "evaluate",
        "export",
        "load",
        "play",
        "record",
        "resume",
        "train",
        "train_many",
    ],
    "core.errors": ["PurerlError"],
    "envs.config": ["Env"],
    "envs.tensor": ["TensorEnv"],
    "nets.config": ["Net"],
    "trainer.policy": ["Policy"],
    "api.trainer": ["Trainer"],
    "compiler.loops": ["scan"],
    "compiler.transforms": ["jit", "stack", "vmap"],
    "core.trees": ["unstack"],
    "training.run": ["Run"],
}
__all__ = [
    "A2C",
    "GAIL",
    "PPO",
    "RND",
    "SAC",
    "Cloning",
    "Curiosity",
    "Env",
    "Episode",
    "Net",
    "OffPolicy",
    "OnPolicy",
    "Policy",
    "PurerlError",
    "RewardSignal",
    "Run",
    "TensorEnv",
    "Trainer",
    "bench",
    "evaluate",
    "export",
    "jit",
    "load",
    "play",
    "record",
    "resume",
    "scan",
    "stack",
    "train",
    "train_many",
    "unstack",
    "vmap",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"purerl.{home}"), name)
    raise AttributeError(f"module 'purerl' has no attribute {name!r}")
