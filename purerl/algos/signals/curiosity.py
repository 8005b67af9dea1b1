"""Curiosity (Pathak et al. 2017): reward for what a forward model fails to predict."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from purerl.algos.signals.base import Embedding, Model, RewardSignal
from purerl.core.actions import action_features
from purerl.core.distributions import Categorical
from purerl.core.noise import Noise
from purerl.core.settings import Fraction, NonNegative, Size
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers
from purerl.core.statistics import masked_mean
from purerl.nets.config import Net
from purerl.nets.encoders import mlp
from purerl.nets.inputs import Inputs


class Dynamics(nn.Module):
    def __init__(self, spec: Spec, embed: Embedding, features: int, width: int) -> None:
        super().__init__()
        self.spec, self.embed = spec, embed
        action = spec.continuous + spec.choices
        self.ahead = nn.Sequential(
            mlp([features + action, width], "swish"), nn.Linear(width, features)
        )
        self.inverse = nn.Sequential(mlp([2 * features, width], "swish"), nn.Linear(width, action))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each step's forward error and inverse error."""
        now, after = self.embed(batch.observation), self.embed(batch.next_observation)
        action = action_features(self.spec, batch.action)
        predicted = self.ahead(torch.cat([now, action], -1))
        forward_error = 0.5 * (predicted - after).square().sum(-1)

        guess, size = self.inverse(torch.cat([now, after], -1)), self.spec.continuous
        errors = [(guess[..., :size] - action[..., :size]).square().sum(-1)] if size else []
        if self.spec.branches:
            choices = Categorical.of(guess[..., size:], self.spec.branches, None)
            errors.append(-choices.log_prob(batch.action[..., size:]))
        return forward_error, sum(errors[1:], errors[0])


class Curiosity(RewardSignal):
    short_name: ClassVar[str] = "curiosity"
    episodic: ClassVar[bool] = False

    strength: NonNegative = 0.02
    hidden: tuple[Size, ...] = (64,)
    features: Size = 32
    forward_weight: Fraction = 0.2

    def network(self, spec: Spec, inputs: Inputs, net: Net) -> nn.Module:
        embed = Embedding(inputs, net, self.hidden, self.features)
        return Dynamics(spec, embed, self.features, max((*self.hidden, self.features)))

    def reward(self, model: Model, statistics: Any, batch: Batch, numbers: Numbers) -> Tensor:
        """`|predicted f(s') - f(s')|^2 / 2`."""
        return model(batch)[0]  # type: ignore[no-any-return]

    def loss(
        self,
        model: Model,
        statistics: Any,
        batch: Batch,
        demos: Batch | None,
        noise: Noise,
        numbers: Numbers,
    ) -> tuple[Tensor, Metrics]:
        forward, inverse = (masked_mean(error, batch.valid) for error in model(batch))
        loss = numbers["forward_weight"] * forward + (1 - numbers["forward_weight"]) * inverse
        return loss, {"forward_loss": forward, "inverse_loss": inverse}
