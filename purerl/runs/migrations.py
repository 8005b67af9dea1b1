"""Reading what released versions wrote. A setting that a folder lacks means what they did."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purerl.core.errors import PurerlError
from purerl.core.images import SMALLEST_GREY_IMAGE, has_pixel_range
from purerl.runs.files import read_file


def upgraded_config(config: dict[str, Any], checkpoints: Path) -> dict[str, Any]:
    config.setdefault("precision", "float32")
    if isinstance(net := config.get("net"), dict) and "images_by_shape" not in net:
        # Only where it made a difference, so that other runs still equal those of today.
        net["images_by_shape"] = net.get("image_layout") != "flat" and _had_odd_image(checkpoints)
    return config


def _had_odd_image(checkpoints: Path) -> bool:
    for path in sorted(checkpoints.glob("*.safetensors")):
        with contextlib.suppress(PurerlError, KeyError):
            specs = [team["spec"] for team in read_file(path)["teams"].values()]
            return any(
                (low.ndim in (3, 4) or (low.ndim == 2 and min(low.shape) >= SMALLEST_GREY_IMAGE))
                and not has_pixel_range(low, high)
                for spec in specs
                for low, high in _boxes(spec["observation_space"])
            )
    return False


def _boxes(space: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    if space["kind"] == "Box":
        yield space["low"], space["high"]
    for part in space.get("parts", ()):
        yield from _boxes(part[1] if space["kind"] == "Dict" else part)
