"""Hydra's composition of a trial's config, which would otherwise take longer than a small trial."""

from collections.abc import Callable
from typing import Any


def compose_once(loader: Any) -> Callable[[Any, list[str]], Any]:
    """Sweepers compose each trial to check it, and launchers again. Make the second free."""
    compose, known = loader.load_sweep_config, {}

    def remembering(master_config: Any, sweep_overrides: list[str]) -> Any:
        if (key := tuple(sweep_overrides)) not in known:
            known[key] = compose(master_config, sweep_overrides)
        return known[key]

    loader.load_sweep_config = remembering
    return remembering
