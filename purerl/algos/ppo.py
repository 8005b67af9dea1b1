"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from purerl.algos.actor_critic import ActorCritic
from purerl.core.settings import Fraction, NonNegative, OptionalNumber, Schedule, Size
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.nets.networks import Networks, View


class PPO(ActorCritic):
    short_name: ClassVar[str] = "ppo"

    lr: NonNegative = 1e-3
    rollout_steps: Size = 128
    epochs: Size = 4
    minibatch_size: Size = 256
    gae_lambda: Fraction = 0.98
    clip: NonNegative = 0.2
    clip_schedule: Schedule = "constant"
    value_clip: OptionalNumber = None
    standardize_advantages: bool = True
    optimizer: Literal["adam", "rmsprop", "sgd"] = "adam"

    def passes(self) -> tuple[int, int]:
        return self.epochs, self.minibatch_size

    def policy_targets(
        self, nets: Networks, state: State, view: View, rollout: Batch
    ) -> dict[str, Tensor]:
        """The weights that acted are still there, so one pass gives the old probabilities."""
        return {"log_prob": nets.policy(state.params, view).log_prob(rollout.action)}

    def policy_loss(
        self, log_prob: Tensor, advantage: Tensor, batch: Batch, numbers: Numbers
    ) -> tuple[Tensor, Metrics]:
        """`-min(r * A, clip(r, 1 - eps, 1 + eps) * A)`; `r` is new over old probability."""
        log_ratio = torch.where(batch.valid, log_prob - batch.target("log_prob"), 0.0)
        ratio, clip = log_ratio.exp(), numbers["clip"]
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        clipped = ((ratio - 1).abs() > clip).float()
        return -surrogate, {"approx_kl": ratio - 1 - log_ratio, "clip_fraction": clipped}

    def value_loss(self, value: Tensor, batch: Batch, numbers: Numbers) -> Tensor:
        """With `value_clip`, the worse of the errors of the value and of its clipped step."""
        loss = super().value_loss(value, batch, numbers)
        if "value_clip" not in numbers:
            return loss
        old, limit = batch.target("value"), numbers["value_clip"]
        clipped = old + (value - old).clamp(-limit, limit)
        return torch.maximum(loss, super().value_loss(clipped, batch, numbers))
