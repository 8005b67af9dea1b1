"""A setting is what the seeds of one experiment share: their config, flat and as text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Setting = Mapping[str, str]

_NOT_SETTINGS = {"seed", "run_dir", "max_seconds", "threads", "checkpoint", "log", "wandb"}


def setting_of(config: Mapping[str, Any]) -> Setting:
    return dict(_flatten({key: config[key] for key in config if key not in _NOT_SETTINGS}))


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    """The keys that vary within one algorithm. Any other difference follows from `algo.name`."""
    by_algorithm = defaultdict(list)
    for setting in settings:
        by_algorithm[setting.get("algo.name")].append(setting)
    return sorted(
        {
            key
            for group in by_algorithm.values()
            for key in set().union(*group)
            if len({setting.get(key) for setting in group}) > 1
        }
    )


def labels_of(settings: Sequence[Setting]) -> list[str]:
    """A name for each setting, which tells it from the others."""
    keys = differing_keys(settings)
    algorithms_differ = len({setting.get("algo.name") for setting in settings}) > 1
    labels = []
    for setting in settings:
        parts = [f"{key}={setting[key]}" for key in keys if key in setting]
        if algorithms_differ or not parts:
            parts.insert(0, setting.get("algo.name", "default"))
        labels.append(", ".join(parts))
    return labels


def as_text(value: object) -> str:
    """A value on one line, much as YAML writes it, with control characters spelled out."""
    if isinstance(value, dict):
        items = sorted(f"{as_text(key)}: {as_text(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, bool):
        return "true" if value else "false"
    text = "null" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{as_text(key)}.")
        else:
            yield f"{prefix}{as_text(key)}", as_text(value)
