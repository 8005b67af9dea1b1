"""Hydra's errors, told with their fixes."""

import re
from typing import Any

from hydra.errors import OverrideParseException
from yaml import YAMLError

from purerl.cli.defaults import CONF, base_defaults
from purerl.config import ALGORITHMS, SIGNALS, SelfPlay, defaults_of
from purerl.core.errors import suggestion


def explain(error: Exception, arguments: list[str]) -> str:
    """Hydra's error, with the fix. Its own advice for an unknown key is to add the key."""
    text = str(error)
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the argument {error.override}. Write each setting as key=value, and "
            "quote any that has spaces or brackets: 'net.hidden=[64, 64]' 'seed=range(3)'."
        )
    if isinstance(error, YAMLError):
        return f"{text}\nWrite each line as `key: value`, with plain spaces, also for indenting."
    if "Could not find 'hydra/launcher/submitit" in text:
        return (
            "The submitit launcher is not installed. In purerl's checkout, run: pip install "
            "'.[slurm]'"
        )
    if missing := re.search(r"Could not find '(\w+)/(.*)'", text):
        group, option = missing.groups()
        recipes = [
            str(path.relative_to(CONF / group).with_suffix(""))
            for path in (CONF / group).rglob("*.yaml")
        ]
        known = {"algo": [*ALGORITHMS], "rewards": [*SIGNALS], "self_play": ["default"]}.get(
            group, recipes
        )
        return f"There is no {group}={option}. {suggestion(option, known)}"
    if unknown := re.search(r"Could not override '([^']*)'", text):
        return _explain_key(unknown[1], arguments)
    return "\n".join(
        line for line in text.splitlines()[:6] if line.strip() and "hydra.cc" not in line
    )


def _explain_key(key: str, arguments: list[str]) -> str:
    group, _, rest = key.partition(".")
    stream = rest.partition(".")[0]
    if key.startswith(("env.kwargs.", "self_play.teams.")) or key in ("rewards", "self_play"):
        return f"{key} is not there by default. Add it with a plus sign: +{key}=..."
    if group == "self_play" and not any(each.startswith("+self_play=") for each in arguments):
        return f"{key} needs +self_play=default."
    if (
        group == "rewards"
        and stream in SIGNALS
        and not any(re.match(rf"\+rewards=.*{stream}", a) for a in arguments)
    ):
        return f"{key} needs +rewards={stream}."
    known: dict[str, Any] = base_defaults() | {
        "self_play": defaults_of(SelfPlay),
        "experiment": None,
    }
    known["rewards"] |= {name: defaults_of(kind) for name, kind in SIGNALS.items()}
    known["algo"] = {k: v for kind in ALGORITHMS.values() for k, v in defaults_of(kind).items()}
    keys = _dotted(known)
    if key in keys and group == "algo":
        owners = [name for name, kind in ALGORITHMS.items() if rest in kind.model_fields]
        return (
            f"{key} is a setting of algo={' and algo='.join(owners)}, not of the chosen algorithm."
        )
    return f"There is no setting {key}. {suggestion(key, keys - {key})}"


def _dotted(data: dict[str, Any]) -> set[str]:
    inner = {
        f"{key}.{rest}"
        for key, value in data.items()
        if isinstance(value, dict)
        for rest in _dotted(value)
    }
    return inner | set(data)
