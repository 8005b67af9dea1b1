"""The architecture as the user chooses it, and as an algorithm needs it."""

from dataclasses import dataclass
from typing import Literal

from purerl.core.settings import Code, Count, Settings, Size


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


@dataclass(frozen=True)
class Heads:
    """What an algorithm asks of its networks."""

    hidden: tuple[int, ...]
    activation: Literal["tanh", "relu", "swish"]
    squashed: bool = False
    state_dependent_std: bool = False
    q_critics: int = 0
    """How many action-value critics; 0 for one state-value critic."""
    critic_layer_norm: bool = False
    orthogonal_init: bool = False
