"""The modules of an actor or critic: encoder, MLP, LSTM and head, in that order."""

import math

import torch
from torch import Tensor, nn

from purerl.core.spec import Spec
from purerl.core.state import Observation
from purerl.nets.config import Heads, Net
from purerl.nets.encoders import Encoder, mlp
from purerl.nets.inputs import Inputs
from purerl.nets.lstm import LSTM, History
from purerl.nets.user import UserModule


class Tower(nn.Module):
    """Any of the four stages may be absent: a shared trunk has no head, and those on it only that.

    A Q critic's action joins before the MLP, or after the LSTM where there is one, so that memory
    does not depend on the action that is being judged.
    """

    def __init__(
        self,
        spec: Spec,
        inputs: Inputs | int,
        net: Net,
        heads: Heads,
        outputs: int = 0,
        *,
        action_size: int = 0,
        layer_norm: bool = False,
        head_gain: float = 1.0,
    ) -> None:
        super().__init__()
        hidden = heads.hidden if net.hidden is None else net.hidden
        activation = net.activation or heads.activation
        self.inputs = inputs
        self.encoder: Encoder | UserModule | None = None
        self.lstm: LSTM | None = None
        self.action_first = isinstance(inputs, Inputs) and not net.memory and bool(hidden)

        if isinstance(inputs, Inputs):
            self.encoder = (
                UserModule(net.encoder, spec, inputs) if net.encoder else Encoder(inputs, net)
            )
            widths = [self.encoder.features + action_size * self.action_first, *hidden]
        else:
            widths = [inputs]
        self.mlp = mlp(widths, activation, layer_norm)
        self.features = widths[-1]
        if self.encoder is not None and net.memory:
            self.lstm, self.features = LSTM(self.features, net.memory), net.memory

        # A linear head could not tell which action suits which state.
        mixing = [self.features + action_size, max(hidden, default=self.features)]
        mixing = mixing if action_size and not self.action_first else [self.features]
        self.mixer = mlp(mixing, activation, layer_norm)
        self.head = nn.Linear(mixing[-1], outputs) if outputs else nn.Identity()
        if heads.orthogonal_init:
            built_in = [self.encoder] if isinstance(self.encoder, Encoder) else []
            _orthogonal_init(nn.ModuleList([*built_in, self.mlp, self.mixer]), math.sqrt(2))
            _orthogonal_init(self.head, head_gain)

    def forward(
        self,
        given: Observation | Tensor,
        memory: Tensor | None,
        history: History | None,
        action: Tensor | None = None,
        only_memory: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the memory after each step."""
        if isinstance(given, Tensor):
            features = given
        else:
            assert isinstance(self.inputs, Inputs) and self.encoder is not None
            own = isinstance(self.encoder, UserModule)
            features = self.encoder(given if own else self.inputs.floats(given))
        if action is not None and self.action_first:
            features, action = torch.cat([features, action], -1), None
        features = self.mlp(features)
        if self.lstm is not None:
            memory = self.lstm(features, memory, history)
            features = memory[..., : self.lstm.width]
        if only_memory:
            return features, memory
        if action is not None:
            features = self.mixer(torch.cat([features, action], -1))
        return self.head(features), memory


class UserTower(UserModule):
    """The user's whole actor or critic."""

    lstm = None

    def forward(  # type: ignore[override]
        self,
        given: Observation,
        memory: None,
        history: History | None,
        action: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        return super().forward(given, action), None


def _orthogonal_init(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
