"""From raw observations to what networks take."""

from typing import Literal

from gymnasium.spaces import Box, MultiBinary

from purerl.core.actions import constant, one_hot
from purerl.core.images import SMALLEST_GREY_IMAGE, has_pixel_range
from purerl.core.spaces import Leaf
from purerl.core.spec import Spec
from purerl.core.state import Observation
from purerl.core.statistics import Moments


class Input:
    """How one field of the observation is read."""

    def __init__(self, field: Leaf, image_layout: str, by_shape: bool) -> None:
        self.field, is_box = field, isinstance(field.space, Box)
        pixels = is_box and (by_shape or has_pixel_range(field.space.low, field.space.high))
        # A table of prices, say, has two axes too.
        is_table = len(field.shape) == 2 and not pixels and image_layout == "auto"
        self.layout = layout = None if is_table else _layout(field, image_layout)
        """The axes of an image (`n` is a stack of frames), or `None` for any other field."""
        self.categorical = not isinstance(field.space, Box | MultiBinary)
        self.normalizable = is_box and not (layout and pixels)
        self.pixel_scale = 255.0 if layout and pixels and field.space.high.max() == 255 else 1.0
        features = sum(field.choices) if self.categorical else field.size
        self.float_shape: tuple[int, ...] = (features,)
        """`(channels, height, width)` for an image, else `(features,)`."""
        if layout:
            height, width = (field.shape[layout.index(axis)] for axis in "hw")
            self.float_shape = (field.size // (height * width), height, width)


class Inputs:
    def __init__(self, spec: Spec, image_layout: str, by_shape: bool = False) -> None:
        self.each = tuple(Input(field, image_layout, by_shape) for field in spec.fields)

    def layouts(self) -> dict[str, str]:
        return {each.field.name("observation"): each.layout for each in self.each if each.layout}

    def leading_shape(self, observation: Observation) -> tuple[int, ...]:
        return tuple(observation[0].shape[: observation[0].dim() - len(self.each[0].field.shape)])

    def new_moments(self) -> tuple[Moments | None, ...]:
        return tuple(Moments.empty(e.field.shape) if e.normalizable else None for e in self.each)

    def scaled(self, raw: Observation, moments: tuple[Moments | None, ...] = ()) -> Observation:
        """In the declared shapes: categories from 0, pixels in 0..1, the rest normalised."""
        scaled = []
        for each, value, own in zip(self.each, raw, moments or [None] * len(raw), strict=True):
            if each.categorical:
                flat = value.long().reshape(-1, each.field.size)
                value = (flat - constant(each.field.offsets, flat)).reshape(value.shape)
            else:
                value = value.float() if each.pixel_scale == 1 else value.float() / each.pixel_scale
            scaled.append(value if own is None else own.normalize(value))
        return tuple(scaled)

    def floats(self, scaled: Observation) -> Observation:
        """Scaled observations with each field in its `float_shape`."""
        leading, floats = self.leading_shape(scaled), []
        for each, value in zip(self.each, scaled, strict=True):
            if each.categorical:
                value = one_hot(value.reshape((*leading, each.field.size)), each.field.choices)
            elif each.layout in ("hwc", "nhwc"):
                value = value.movedim(-1, -3)
            floats.append(value.reshape((*leading, *each.float_shape)))
        return tuple(floats)


def _layout(field: Leaf, chosen: str) -> Literal["hw", "hwc", "chw", "nhwc", "nchw"] | None:
    shape = field.shape
    if not isinstance(field.space, Box) or chosen == "flat" or len(shape) not in (2, 3, 4):
        return None
    if len(shape) == 2:
        return "hw" if min(shape) >= SMALLEST_GREY_IMAGE else None
    first, middle, last = shape[-3:]
    # Height and width are the two sides that are equal, or else the two that are larger.
    guess_last = first == middle or (middle != last and last < first)
    if chosen == "hwc" or (chosen == "auto" and guess_last):
        return "hwc" if len(shape) == 3 else "nhwc"
    return "chw" if len(shape) == 3 else "nchw"
