"""Random network distillation (Burda et al. 2018): reward for observations that are new."""

from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from purerl.algos.signals.base import Embedding, Model, RewardSignal
from purerl.core.noise import Noise
from purerl.core.settings import NonNegative, Size
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers, Observation
from purerl.core.statistics import CLIP, Moments, masked_mean
from purerl.nets.config import Net
from purerl.nets.inputs import Inputs


class Statistics(NamedTuple):
    observations: tuple[Moments, ...]
    errors: Moments


class Distillation(nn.Module):
    def __init__(self, predictor: Embedding, target: Embedding) -> None:
        super().__init__()
        self.predictor, self.target = predictor, target.requires_grad_(False)
        # With small weights the target would be nearly linear, and so easy to extrapolate.
        for weight in target.parameters():
            if weight.dim() > 1:
                nn.init.orthogonal_(weight, 2.0)

    def forward(self, observation: Observation) -> Tensor:
        return (self.predictor(observation) - self.target(observation)).square().mean(-1)  # type: ignore[no-any-return]


class RND(RewardSignal):
    short_name: ClassVar[str] = "rnd"
    episodic: ClassVar[bool] = False

    strength: NonNegative = 0.02
    hidden: tuple[Size, ...] = (64, 64)
    features: Size = 32

    def network(self, spec: Spec, inputs: Inputs, net: Net) -> nn.Module:
        return Distillation(*(Embedding(inputs, net, self.hidden, self.features) for _ in range(2)))

    def statistics(self, inputs: Inputs) -> Statistics:
        observations = tuple(Moments.empty(each.float_shape) for each in inputs.each)
        return Statistics(observations, Moments.empty())

    def error(self, model: Model, statistics: Statistics, batch: Batch) -> Tensor:
        """The predictor's squared error on the normalised next observation."""
        fields = zip(statistics.observations, batch.next_observation, strict=True)
        return model(tuple(moments.normalize(field).clamp(-5, 5) for moments, field in fields))  # type: ignore[no-any-return]

    def reward(
        self, model: Model, statistics: Statistics, batch: Batch, numbers: Numbers
    ) -> Tensor:
        error = self.error(model, statistics, batch)
        return (error / statistics.errors.magnitude()).clamp(max=CLIP)

    def loss(
        self,
        model: Model,
        statistics: Statistics,
        batch: Batch,
        demos: Batch | None,
        noise: Noise,
        numbers: Numbers,
    ) -> tuple[Tensor, Metrics]:
        loss = masked_mean(self.error(model, statistics, batch), batch.valid)
        return loss, {"loss": loss}

    def track(
        self, model: Model, statistics: Statistics, rollout: Batch, numbers: Numbers
    ) -> Statistics:
        fields = zip(statistics.observations, rollout.next_observation, strict=True)
        return Statistics(
            tuple(moments.including(field, rollout.valid) for moments, field in fields),
            statistics.errors.including(self.error(model, statistics, rollout), rollout.valid),
        )
