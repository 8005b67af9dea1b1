"""The provenance of experiments, from the Python objects that their settings hold or name."""

import contextlib
import platform
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.fingerprints import Fingerprint, digest, fingerprint, generators_of
from purerl.core.names import find
from purerl.core.noise import seeded_rng
from purerl.core.settings import Named, Settings
from purerl.envs.making import find_wrapper, is_instance, is_registered
from purerl.runs.provenance import Provenance

ARRAY = "array"
"""How the fingerprint of an array or a tensor begins."""
_as_found: dict[tuple[Any, str], Fingerprint] = {}
"""Code that counts its calls, or fills a cache, changes its own globals. That is no edit."""


@contextlib.contextmanager
def provenances(experiments: Sequence[Experiment], *, strict: bool = False) -> Iterator[Any]:
    """One for each experiment, taken before any of its code runs, which happens inside.

    `strict` refuses a value that could not be told from another of its kind.
    """
    taken: dict[Any, tuple[Any, Fingerprint]] = {}

    def provenance_of(experiment: Experiment) -> Provenance:
        values: dict[str, str] = {}
        code: dict[str, str] = {}
        for key, value in _objects(experiment):
            if (place := value if isinstance(value, str) else id(value)) not in taken:
                now = fingerprint(value)
                taken[place] = value, _as_found.get((place, digest(now)), now)
            own = taken[place][1]
            if strict and own.unreadable:
                raise PurerlError(
                    f"{key} holds a {own.unreadable[0]}, whose state cannot be read, so its trials "
                    "could not be told from others. Give plain data, and make the object from it."
                )
            if own.value:
                values[key] = f"{_glimpse(value)}#{own.value[:12]}"
            code |= {k: v if code.get(k, v) == v else code[k] + v for k, v in own.code.items()}
        if any(":" in name for name in code):  # Bytecode differs between versions.
            code["Python's version"] = platform.python_version().rpartition(".")[0]
        return Provenance(values, code, list(_defaults(experiment, "")))

    try:
        yield [provenance_of(experiment) for experiment in experiments]
    finally:
        for place, (value, before) in taken.items():
            if (now := fingerprint(value)) != before:
                _as_found[place, digest(now)] = before


def reseed_own_generators(experiment: Experiment) -> None:
    """Every fork has a copy of a module's generator, and would draw the same numbers from it."""
    found = {id(g): g for _, value in _objects(experiment) for g in generators_of(value)}
    seeds = seeded_rng(experiment.seed, "modules").integers(2**32, size=len(found)).tolist()
    for generator, seed in zip(found.values(), seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            getattr(generator, "manual_seed", generator.seed)(seed)


def _objects(experiment: Experiment) -> Iterator[tuple[str, Any]]:
    env, net = experiment.env, experiment.net
    named = {"env.id": env.id if is_registered(env.id) else find(env.id)}
    if is_instance(env.id):  # Training changes it.
        named["env.id"] = type(env.id.unwrapped)
    for index, wrapper in enumerate(env.wrappers):
        named[f"env.wrappers.{index}.name"] = find_wrapper(wrapper.name)
    for key in ("encoder", "actor", "critic"):
        if getattr(net, key) is not None:
            named[f"net.{key}"] = find(getattr(net, key))
    yield from (dict(_not_plain(experiment, "")) | named).items()


def _not_plain(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Named):
        yield f"{key}.name", type(value)
    if isinstance(value, Settings | Mapping) or key == "env.wrappers":
        items = enumerate(value) if isinstance(value, tuple) else dict(value).items()
        for name, item in items:
            yield from _not_plain(item, f"{key}.{name}".lstrip("."))
    elif not _is_plain(value):
        yield key, value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str) or _is_number(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biuf"


def _glimpse(value: Any) -> str:
    """Enough of a value to know it by in a report."""
    if isinstance(value, np.ndarray | Tensor):
        small = np.prod(value.shape) <= 100
        return f"{ARRAY} {reprlib.repr(value.tolist()) if small else list(value.shape)} "
    return f"{value} " if isinstance(value, PurePath) else ""


def _defaults(group: Settings, prefix: str) -> Iterator[str]:
    for name, value in group:
        if name == "rewards" and isinstance(value, dict):
            for stream, own in value.items():
                yield from _defaults(own, f"rewards.{stream}.")
        elif isinstance(value, Settings):
            yield from _defaults(value, f"{prefix}{name}.")
        elif _is_plain(value) and value == type(group).model_fields[name].default:
            yield f"{prefix}{name}"
