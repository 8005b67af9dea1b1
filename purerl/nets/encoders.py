"""Encoders: each field of the observation on its own, side by side."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from purerl.core.errors import PurerlError
from purerl.core.state import Observation
from purerl.nets.config import Net
from purerl.nets.inputs import Input, Inputs

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "swish": nn.SiLU}
SMALLEST_SIDE = {"nature": 36, "simple": 20, "resnet": 15, "grid": 1}
# Channels, kernel and stride of each layer.
PLAIN_CNNS = {"simple": [(16, 8, 4), (32, 4, 2)], "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}


def mlp(widths: Sequence[int], activation: str, layer_norm: bool = False) -> nn.Sequential:
    """Linear layers from `widths[0]` onwards, each followed by the activation."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        norm = [nn.LayerNorm(outputs)] if layer_norm else []
        layers += [nn.Linear(inputs, outputs), *norm, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers)


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, image: Tensor) -> Tensor:
        return image + super().forward(image)  # type: ignore[no-any-return, no-untyped-call]


def cnn_kind(image: Input, chosen: str) -> str:
    side = min(image.float_shape[1:])
    if chosen == "auto":
        return next(kind for kind in ("nature", "simple", "grid") if side >= SMALLEST_SIDE[kind])
    if side < SMALLEST_SIDE[chosen]:
        raise PurerlError(
            f"net.cnn={chosen} needs sides of {SMALLEST_SIDE[chosen]} or more, but "
            f"{image.field.name('observation')} has shape {image.field.shape} ({image.layout}). "
            "Use net.cnn=grid, or set net.image_layout."
        )
    return chosen


def cnn(kind: str, shape: tuple[int, ...], features: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = shape[0]
    if kind == "resnet":  # IMPALA's (Espeholt et al. 2018).
        for inputs, width in itertools.pairwise((channels, 16, 32, 32)):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2)]
            layers += [Residual(width), Residual(width)]
        layers.append(nn.ReLU())
    elif kind == "grid":
        for inputs, width in itertools.pairwise((channels, 16, 32)):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
    else:
        for width, kernel, stride in PLAIN_CNNS[kind]:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels = width
    size = nn.Sequential(*layers)(torch.zeros(1, *shape)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(size, features), nn.ReLU())


def cnn_sizes(image: Input, net: Net) -> tuple[int, list[int]]:
    """The weights of `cnn`'s last and largest layer, and the size of each feature map."""
    kind, (_, height, width), maps = cnn_kind(image, net.cnn), image.float_shape, []
    padded = {"grid": [(16, 1, 1), (32, 1, 1)], "resnet": [(16, 3, 2), (32, 3, 2), (32, 3, 2)]}
    for channels, kernel, stride in (PLAIN_CNNS | padded)[kind]:
        if kind == "resnet":  # Before pooling, and as much again in the residual blocks.
            maps += [channels * height * width] * 2
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
        maps.append(channels * height * width)
    return maps[-1] * net.cnn_features, [*maps, net.cnn_features]


class Encoder(nn.Module):
    """Maps `Inputs.floats` with any leading axes to `[..., features]`."""

    def __init__(self, inputs: Inputs, net: Net) -> None:
        super().__init__()
        self.inputs = inputs
        self.images = nn.ModuleDict()
        for index, each in enumerate(inputs.each):
            if each.layout:
                kind = cnn_kind(each, net.cnn)
                self.images[str(index)] = cnn(kind, each.float_shape, net.cnn_features)
        self.features = sum(net.cnn_features if e.layout else e.float_shape[0] for e in inputs.each)

    def forward(self, floats: Observation) -> Tensor:
        pieces = list(floats)
        for index, network in self.images.items():
            image = pieces[int(index)]
            features = network(image.reshape(-1, *image.shape[-3:]))
            pieces[int(index)] = features.reshape(*image.shape[:-3], features.shape[-1])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
