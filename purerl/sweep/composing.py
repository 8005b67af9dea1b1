"""Hydra's side of a sweep: how many trials its overrides make, and the config of each."""

import math
from collections.abc import Callable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep


def grid_size(config: Any, loader: Any) -> int:
    """The trials of Hydra's own sweeper, counted before it sets out to list them all."""
    in_file = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    parser = OverridesParser.create(loader)
    overrides = parser.parse_overrides([*in_file, *config.hydra.overrides.task])
    return math.prod({each.key_or_group: _choices(each.value()) for each in overrides}.values())


def _choices(value: Any) -> int:
    if isinstance(value, RangeSweep):
        return max(0, math.ceil((value.stop - value.start) / (value.step or math.inf)))  # type: ignore[operator]
    return len(value.list) if isinstance(value, ChoiceSweep) else 1


def compose_once(loader: Any) -> Callable[[Any, list[str]], Any]:
    """Sweepers compose each trial to check it, and launchers again. Make the second free."""
    compose, known = loader.load_sweep_config, {}

    def remembering(master_config: Any, sweep_overrides: list[str]) -> Any:
        if (key := tuple(sweep_overrides)) not in known:
            known[key] = compose(master_config, sweep_overrides)
        return known[key]

    loader.load_sweep_config = remembering
    return remembering
