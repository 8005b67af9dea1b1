"""What tells pixels from other values of the same shape."""

from typing import Any

SMALLEST_GREY_IMAGE = 20


def has_pixel_range(low: Any, high: Any) -> bool:
    return bool(low.size and low.min() >= -1 and high.max() <= 255)
