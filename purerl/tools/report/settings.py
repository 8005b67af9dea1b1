"""A setting is what the seeds of one experiment share: their config, flat and as text."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from purerl.runs.provenance import MIXED, Provenance, flat_settings

Setting = Mapping[str, str]
CODE = "code"
T = TypeVar("T")


def setting_of(config: Mapping[str, Any], provenance: Provenance) -> dict[str, str]:
    flat = flat_settings({key: config[key] for key in config if key not in ("seed", "threads")})
    setting = {as_text(key): as_text(value) for key, value in flat.items()}
    for key, value in provenance.values.items():
        if not setting.get(key, "").startswith("<python "):
            key = f"{key} (value)"
        setting[as_text(key)] = as_text(value)
    return setting


def versions_of(codes: Sequence[Mapping[str, str]]) -> list[str | None]:
    """For each run, a name for the version of its code. `None` if it has no rival here."""
    versions = Counter(name for name, _ in {pair for code in codes for pair in code.items()})
    edited = {MIXED, *(name for name, count in versions.items() if count > 1)}
    parts = [sorted((name, code[name]) for name in edited & code.keys()) for code in codes]
    return [f"{zlib.crc32(repr(own).encode()):08x}" if own else None for own in parts]


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    """The keys that vary within one algorithm. Any other difference follows from `algo.name`."""
    keys: set[str] = set()
    for group in grouped(settings, lambda setting: setting.get("algo.name")).values():
        keys |= {key for setting in group for key, _ in setting.items() ^ group[0].items()}
    return sorted(keys)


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


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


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
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
