"""The protocol of a reward signal.

Its functions are pure, like an algorithm's. In the batches they get, observations are normalised
floats (`Inputs.floats`), and the reward is still the task's own.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from purerl.core.noise import Draw, Noise
from purerl.core.settings import Fraction, Named, NonNegative, OptionalNumber, Schedule, Settings
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers
from purerl.nets.config import Net
from purerl.nets.encoders import Encoder, mlp
from purerl.nets.inputs import Inputs
from purerl.nets.modules import Weights

Model = Callable[..., Any]
"""The signal's network with its current weights."""


class Extrinsic(Settings):
    """The task's own reward, which is always the first stream."""

    strength: NonNegative = 1.0
    gamma: OptionalNumber = None
    """`None` takes `algo.gamma`."""


class RewardSignal(Named, abc.ABC):
    episodic: ClassVar[bool] = True
    """False for a stream that bootstraps through termination."""

    strength: NonNegative = 1.0
    strength_schedule: Schedule = "constant"
    gamma: Fraction = 0.99
    lr: NonNegative = 3e-4

    def network(self, spec: Spec, inputs: Inputs, net: Net) -> nn.Module:
        """What `model` calls. Its parameters are trained on `loss`, with Adam."""
        return nn.Identity()

    @abc.abstractmethod
    def reward(self, model: Model, statistics: Any, batch: Batch, numbers: Numbers) -> Tensor:
        """`[time, sequence]`."""

    def loss(
        self,
        model: Model,
        statistics: Any,
        batch: Batch,
        demos: Batch | None,
        noise: Noise,
        numbers: Numbers,
    ) -> tuple[Tensor, Metrics]:
        """Needed if the network has parameters. `demos` is a sample of the batch's shape."""
        raise NotImplementedError

    def noise(self, time: int, sequences: int) -> dict[str, Draw]:
        return {}

    def statistics(self, inputs: Inputs) -> Any:
        """A pytree of running statistics to start from."""
        return None

    def track(self, model: Model, statistics: Any, rollout: Batch, numbers: Numbers) -> Any:
        """The statistics after one more rollout."""
        return statistics

    def adjust(self, buffers: Weights, metrics: Metrics, numbers: Numbers) -> Weights:
        """The network's buffers after a gradient step."""
        return buffers

    def demonstrations(self) -> Any:
        """The dataset that `loss` gets samples of, if any."""
        return None


class Embedding(nn.Sequential):
    """A signal's own encoder: observations to `[..., features]`."""

    def __init__(self, inputs: Inputs, net: Net, hidden: tuple[int, ...], features: int) -> None:
        encoder = Encoder(inputs, net)
        widths = (encoder.features, *hidden)
        super().__init__(encoder, mlp(widths, "swish"), nn.Linear(widths[-1], features))
