"""Generative adversarial imitation (Ho and Ermon 2016), and VAIL (Peng et al. 2019).

The reward `-log(1 - D)` is always positive, which alone would teach a policy never to finish. So
termination leads to an absorbing state, which the discriminator judges and pays for like any other
(Kostrikov et al. 2019).
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from purerl.algos.demos import Demos
from purerl.algos.signals.base import Model, RewardSignal
from purerl.core.actions import action_features
from purerl.core.noise import Draw, Noise
from purerl.core.settings import NonNegative, Size
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers, Observation
from purerl.core.statistics import masked_mean
from purerl.core.trees import tree_leaves, tree_map, tree_replace
from purerl.nets.config import Net
from purerl.nets.encoders import Encoder, mlp
from purerl.nets.inputs import Inputs
from purerl.nets.modules import Weights

Sample = tuple[Observation, Tensor | None]
"""What the discriminator sees: an observation and, if actions are used, the action's features."""
BOTTLENECK = 32
ABSORBING_PACE = 30.0  # Adam moves a lone weight far more slowly than a whole network's output.
LONGEST_ABSORPTION = 1_000  # Keeps the absorbing state's value finite when gamma is 1.


class Discriminator(nn.Module):
    def __init__(self, spec: Spec, inputs: Inputs, net: Net, settings: "GAIL") -> None:
        super().__init__()
        self.spec, self.use_actions = spec, settings.use_actions
        self.encoder = Encoder(inputs, net)
        action_size = (spec.continuous + spec.choices) * self.use_actions
        widths = (self.encoder.features + action_size, *settings.hidden)
        self.mlp = mlp(widths, "swish")
        self.bottleneck = nn.Linear(widths[-1], 2 * BOTTLENECK) if settings.vail else None
        self.head = nn.Linear(BOTTLENECK if settings.vail else widths[-1], 1)
        self.absorbing = nn.Parameter(torch.zeros(()))
        self.register_buffer("multiplier", torch.ones(()))

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def sample_of(self, batch: Batch) -> Sample:
        action = action_features(self.spec, batch.action) if self.use_actions else None
        return batch.observation, action

    def judge(self, sample: Sample, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logit of "expert", and the bottleneck's KL from a standard normal."""
        observation, action = sample
        features = self.encoder(observation)
        features = self.mlp(features if action is None else torch.cat([features, action], -1))
        kl = torch.zeros_like(features[..., 0])
        if self.bottleneck is not None:
            mean, log_std = self.bottleneck(features).chunk(2, -1)
            kl = (0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std).sum(-1)
            features = mean if noise is None else mean + log_std.exp() * noise
        return self.head(features)[..., 0], kl

    def absorbing_logit(self) -> Tensor:
        return ABSORBING_PACE * self.absorbing

    def kl_multiplier(self) -> Tensor:
        return self.get_buffer("multiplier")


class GAIL(RewardSignal):
    short_name: ClassVar[str] = "gail"

    demos: Demos
    hidden: tuple[Size, ...] = (64, 64)
    use_actions: bool = True
    gradient_penalty: NonNegative = 10.0
    vail: bool = False
    kl_target: NonNegative = 0.5
    multiplier_step: NonNegative = 5e-4

    def demonstrations(self) -> Any:
        return self.demos

    def network(self, spec: Spec, inputs: Inputs, net: Net) -> nn.Module:
        return Discriminator(spec, inputs, net, self)

    def noise(self, time: int, sequences: int) -> dict[str, Draw]:
        bottleneck = {"bottleneck": Draw("normal", (2, time, sequences, BOTTLENECK))}
        return {"mix": Draw("uniform", (time, sequences))} | (bottleneck if self.vail else {})

    def reward(self, model: Model, statistics: Any, batch: Batch, numbers: Numbers) -> Tensor:
        """`-log(1 - D)`, and at termination all that the absorbing state will ever pay."""
        logit, _ = model("judge", model("sample_of", batch))
        gamma = numbers["gamma"]
        horizon = gamma / (1 - gamma).clamp(min=1 / LONGEST_ABSORPTION)
        return softplus(logit) + batch.terminated * horizon * softplus(model("absorbing_logit"))

    def loss(
        self,
        model: Model,
        statistics: Any,
        batch: Batch,
        demos: Batch | None,
        noise: Noise,
        numbers: Numbers,
    ) -> tuple[Tensor, Metrics]:
        assert demos is not None
        expert, policy = model("sample_of", demos), model("sample_of", batch)
        expert_noise, policy_noise = noise.get("bottleneck", (None, None))
        expert_logit, expert_kl = model("judge", expert, expert_noise)
        policy_logit, policy_kl = model("judge", policy, policy_noise)
        absorbing = model("absorbing_logit")
        of_expert = softplus(-expert_logit) + demos.terminated * softplus(-absorbing)
        of_policy = softplus(policy_logit) + batch.terminated * softplus(absorbing)
        loss = masked_mean(of_expert, demos.valid) + masked_mean(of_policy, batch.valid)

        slope_error = self._slope_error(model, expert, policy, noise["mix"])
        penalty = masked_mean(slope_error, batch.valid & demos.valid)
        kl = (masked_mean(expert_kl, demos.valid) + masked_mean(policy_kl, batch.valid)) / 2
        total = loss + numbers["gradient_penalty"] * penalty + model("kl_multiplier") * kl
        return total, {
            "loss": loss,
            "gradient_penalty": penalty,
            "expert_estimate": masked_mean(expert_logit.sigmoid(), demos.valid),
            "policy_estimate": masked_mean(policy_logit.sigmoid(), batch.valid),
        } | ({"kl": kl} if self.vail else {})

    def adjust(self, buffers: Weights, metrics: Metrics, numbers: Numbers) -> Weights:
        """Dual ascent holds the bottleneck's KL near its target."""
        if not self.vail:
            return buffers
        step = numbers["multiplier_step"] * (metrics["kl"] - numbers["kl_target"])
        return buffers | {"multiplier": (buffers["multiplier"] + step).clamp(min=0)}

    def _slope_error(self, model: Model, expert: Sample, policy: Sample, mix: Tensor) -> Tensor:
        """`(|d logit / d inputs| - 1)^2` between the two samples (Gulrajani et al. 2017)."""

        def between(first: Tensor, second: Tensor) -> Tensor:
            return torch.lerp(first, second, mix.reshape(mix.shape + (1,) * (first.dim() - 2)))

        mixed = tree_map(between, expert, policy)
        slopes = torch.func.grad(
            lambda leaves: model("judge", tree_replace(mixed, leaves))[0].sum()
        )(tree_leaves(mixed))
        square = torch.cat([slope.flatten(2) for slope in slopes], -1).square().sum(-1)
        return ((square + 1e-8).sqrt() - 1).square()
