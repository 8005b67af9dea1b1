"""Advantage actor-critic (Mnih et al. 2016): one gradient step on each rollout."""

from typing import ClassVar, Literal

from torch import Tensor

from purerl.algos.actor_critic import ActorCritic
from purerl.core.settings import Fraction, NonNegative, Size
from purerl.core.state import Batch, Metrics, Numbers


class A2C(ActorCritic):
    short_name: ClassVar[str] = "a2c"

    lr: NonNegative = 7e-4
    rollout_steps: Size = 5
    gae_lambda: Fraction = 1.0
    """At 1, the targets are n-step returns."""
    standardize_advantages: bool = False
    optimizer: Literal["adam", "rmsprop", "sgd"] = "rmsprop"

    def policy_loss(
        self, log_prob: Tensor, advantage: Tensor, batch: Batch, numbers: Numbers
    ) -> tuple[Tensor, Metrics]:
        """The policy gradient: `-log pi(a | s) * A`."""
        return -log_prob * advantage, {}
