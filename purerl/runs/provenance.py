"""What a run was made of, beyond what its `config.yaml` can say: `provenance.json`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from purerl.core.errors import PurerlError
from purerl.core.paths import replacing
from purerl.runs.folder import RunFolder

FILE = "provenance.json"
BOOKKEEPING = ("run_dir", "max_seconds", "accept_edits", "checkpoint", "log", "wandb", "env.tuples")
"""Settings that change nothing about what a run learns or scores."""
EPISODE_LIMIT = "eval.max_steps"
MIXED = "the code before a resume"
NAMES_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Provenance:
    values: dict[str, str]
    """For each setting that is not plain data, its fingerprint."""
    code: dict[str, str]
    """A digest for each of the user's definitions, and each dataset, that the settings reach."""
    defaults: list[str]
    """The settings that had their default value."""
    recorded: bool = True
    """False for a folder from before 0.4.0, whose values and code are not known."""

    @classmethod
    def read(cls, folder: RunFolder, config: Mapping[str, Any]) -> "Provenance":
        try:
            return cls(**json.loads((folder.path / FILE).read_bytes()))
        except FileNotFoundError:
            old, settings = (
                {EPISODE_LIMIT: 10_000, "net.images_by_shape": True},
                flat_settings(config),
            )
            return cls({}, {}, [k for k in old if settings.get(k) == old[k]], recorded=False)
        except (ValueError, TypeError) as error:
            raise PurerlError(f"{folder.path / FILE} is damaged: {error}") from None

    def write(self, folder: RunFolder) -> None:
        with replacing(folder.path / FILE) as partial:
            partial.write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", "utf-8")


def flat_settings(config: Mapping[Any, Any]) -> dict[str, Any]:
    """By dotted key, without the bookkeeping."""

    def pairs(group: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in group.items():
            if (key := f"{prefix}{name}") not in BOOKKEEPING:
                # An empty mapping inside `env.kwargs` is an argument like any other.
                is_group = isinstance(value, Mapping) and (value or key.count(".") < 2)
                yield from pairs(value, f"{key}.") if is_group else [(key, value)]

    flat = dict(pairs(config, ""))
    if flat.get("env.workers", 0) is None:  # The default gives the same bits.
        flat["env.workers"] = 0
    return flat


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The keys whose values differ. 1, 1.0 and true do, as an environment can tell them apart."""

    def text(data: Mapping[str, Any], key: str) -> str | None:
        return json.dumps(data[key], sort_keys=True, default=str) if key in data else None

    return [key for key in {**first, **second} if text(first, key) != text(second, key)]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
