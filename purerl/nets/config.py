"""The architecture as the user chooses it, and as an algorithm needs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import nn

from purerl.core.settings import Code, Count, Settings, Size
from purerl.core.spec import Spec


class Net(Settings):
    hidden: tuple[Size, ...] | None = None
    """Widths of the MLP. `None` takes the algorithm's default."""
    activation: Literal["tanh", "relu", "swish"] | None = None
    cnn: Literal["auto", "simple", "nature", "resnet", "grid"] = "auto"
    cnn_features: Size = 256
    image_layout: Literal["auto", "hwc", "chw", "flat"] = "auto"
    images_by_shape: bool = False
    """Take any Box of an image's shape for pixels, whatever its bounds, and never normalise it."""
    memory: Count = 0
    """Width of the LSTM; 0 for none."""
    sequence_length: Size = 16
    burn_in: Count = 8
    shared: bool | None = None
    """One trunk under actor and critic. `None` shares it where there are images."""
    encoder: Code | None = None
    actor: Code | None = None
    critic: Code | None = None

    def user_modules(self) -> list[Code]:
        return [module for module in (self.encoder, self.actor, self.critic) if module is not None]


class Network(NamedTuple):
    """One of an algorithm's networks: the run's encoder, a body, the run's LSTM, and a head."""

    outputs: int
    body: Callable[[Sequence[int], str], nn.Module] | None = None
    """Builds a module from its widths, the input's first, and an activation. `None` is `mlp`."""
    head: Callable[[int, int], nn.Module] | None = None
    """Builds a module from its input's width and `outputs`. `None` is `nn.Linear`."""
    hidden: tuple[int, ...] | None = None
    """`None` takes `net.hidden`."""
    action_size: int = 0
    copies: int = 0
    """The size of an ensemble, whose weights and outputs gain a first axis; 0 for none."""
    acts: bool = True
    """False if `act` never calls it, so that acting need not carry its memory."""
    layer_norm: bool = False
    head_gain: float = 1.0


@dataclass(frozen=True)
class Heads:
    """An algorithm's defaults for `net`, and the form of the usual actor and critic."""

    hidden: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu", "swish"] = "relu"
    squashed: bool = False
    state_dependent_std: bool = False
    q_critics: int = 0
    """How many action-value critics; 0 for one state-value critic."""
    critic_layer_norm: bool = False
    orthogonal_init: bool = False

    def widths(self, net: Net) -> tuple[int, ...]:
        return self.hidden if net.hidden is None else net.hidden

    def actor_and_critic(self, spec: Spec, streams: int) -> dict[str, Network]:
        outputs = spec.continuous * (1 + self.state_dependent_std) + spec.choices
        critic = Network(streams, acts=False, layer_norm=self.critic_layer_norm)
        if self.q_critics:
            values, size = streams * max(1, spec.choices), spec.continuous
            critic = critic._replace(outputs=values, action_size=size, copies=self.q_critics)
        return {"actor": Network(outputs, head_gain=0.01), "critic": critic}
