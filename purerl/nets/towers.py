"""The module behind each network: encoder, MLP, LSTM and head, in that order."""

import copy
import functools
import math

import torch
from torch import Tensor, nn

from purerl.core.state import Observation
from purerl.nets.config import Heads, Net, Network
from purerl.nets.encoders import Encoder, mlp
from purerl.nets.lstm import LSTM, History
from purerl.nets.user import UserModule


class Tower(nn.Module):
    """Any stage may be absent: a shared trunk has no head, and those on it no encoder or LSTM.

    An action joins before the MLP, or after the LSTM where there is one, so that memory does not
    depend on the action that is being judged.
    """

    def __init__(
        self, below: Encoder | UserModule | int, network: Network, net: Net, heads: Heads
    ) -> None:
        """`below` is an encoder, or the width of the shared trunk."""
        super().__init__()
        hidden = heads.widths(net) if network.hidden is None else network.hidden
        activation = net.activation or heads.activation
        body = network.body or functools.partial(mlp, layer_norm=network.layer_norm)
        self.encoder = None if isinstance(below, int) else below
        memory = net.memory if self.encoder is not None else 0
        self.action_first = bool(hidden) and not memory

        features = below if isinstance(below, int) else below.features
        widths = [features + network.action_size * self.action_first, *hidden]
        self.mlp = body(widths, activation)
        self.lstm = LSTM(widths[-1], memory) if memory else None
        self.features, self.mixer = memory or widths[-1], None
        if network.action_size and not self.action_first:
            # A linear head could not tell which action suits which state.
            width = max(hidden or heads.widths(net), default=self.features)
            self.mixer = body([self.features + network.action_size, width], activation)
            self.features = width
        head = (network.head or nn.Linear) if network.outputs else nn.Identity
        self.head = head(self.features, network.outputs)
        if heads.orthogonal_init:
            built_in = below if isinstance(below, Encoder) else None
            for stage in (built_in, self.mlp, self.mixer):
                _orthogonal_init(stage, math.sqrt(2))
            _orthogonal_init(self.head, network.head_gain)

    def split_off_training_mode(self) -> "Tower":
        """A copy for training mode, which leaves this one in eval mode. Encoders keep theirs."""
        twin = copy.deepcopy(self, {id(self.encoder): self.encoder})
        for stage in set(self.children()) - {self.encoder}:
            stage.eval()
        return twin

    def forward(
        self,
        given: Observation | Tensor,
        action: Tensor | None,
        memory: Tensor | None,
        history: History | None,
        only_memory: bool,
    ) -> Tensor:
        """The output, or else the memory after each step."""
        if isinstance(self.encoder, Encoder):
            given = self.encoder.inputs.floats(tuple(given))
        features = given if self.encoder is None else self.encoder(given)
        assert isinstance(features, Tensor)
        if action is not None and self.action_first:
            features = torch.cat([features, action], -1)
        features = self.mlp(features)
        if self.lstm is not None:
            after: Tensor = self.lstm(features, memory, history)
            if only_memory:
                return after
            features = after[..., : self.lstm.width]
        if action is not None and self.mixer is not None:
            features = self.mixer(torch.cat([features, action], -1))
        return self.head(features)  # type: ignore[no-any-return]


def _orthogonal_init(module: nn.Module | None, gain: float) -> None:
    for layer in () if module is None else module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
