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
        files = (CONF / group).rglob("*.yaml")
        recipes = [str(path.relative_to(CONF / group).with_suffix("")) for path in files]
        stored = {"algo": [*ALGORITHMS], "rewards": [*SIGNALS], "self_play": ["default"]}
        return f"There is no {group}={option}. {suggestion(option, stored.get(group, recipes))}"
    if unknown := re.search(r"Could not override '([^']*)'", text):
        return _explain_key(unknown[1], arguments)
    lines = text.splitlines()[:6]
    return "\n".join(line for line in lines if line.strip() and "hydra.cc" not in line)


def _explain_key(key: str, arguments: list[str]) -> str:
    group, _, rest = key.partition(".")
    signal = rest.partition(".")[0]
    if key.startswith(("env.kwargs.", "self_play.teams.")) or key in ("rewards", "self_play"):
        return f"{key} is not there by default. Add it with a plus sign: +{key}=..."
    if group == "self_play" and not any(each.startswith("+self_play=") for each in arguments):
        return f"{key} needs +self_play=default."
    is_signal = group == "rewards" and signal in SIGNALS
    if is_signal and not any(re.match(rf"\+rewards=.*{signal}", each) for each in arguments):
        return f"{key} needs +rewards={signal}."
    known = base_defaults()
    known |= {"self_play": defaults_of(SelfPlay), "experiment": None}
    known["rewards"] |= {name: defaults_of(kind) for name, kind in SIGNALS.items()}
    known["algo"] = {k: v for kind in ALGORITHMS.values() for k, v in defaults_of(kind).items()}
    keys = _dotted(known)
    if key in keys and group == "algo":
        owners = [f"algo={name}" for name, kind in ALGORITHMS.items() if rest in kind.model_fields]
        return f"{key} is a setting of {' and '.join(owners)}, not of the chosen algorithm."
    return f"There is no setting {key}. {suggestion(key, keys - {key})}"


def _dotted(data: dict[str, Any]) -> set[str]:
    groups = {key: value for key, value in data.items() if isinstance(value, dict)}
    return {*data, *(f"{key}.{rest}" for key in groups for rest in _dotted(groups[key]))}
