"""The command line as Hydra needs it."""

import re
from pathlib import Path

from purerl.cli.defaults import CONF, store_defaults, store_option
from purerl.cli.user_files import cleaned, overlay

GROUPS = ("experiment", "algo", "rewards", "self_play")


def prepare(arguments: list[str]) -> tuple[Path, list[str]]:
    """Register the defaults, and return the folder and the arguments to give to Hydra."""
    arguments = [_quoted(each) for each in arguments]
    if "hydra/sweeper=optuna" in arguments:  # By its own default, one failed trial ends the study.
        arguments.insert(0, "hydra.sweeper.max_failure_rate=1.0")
    store_defaults()
    for argument in arguments:
        group, _, options = argument.lstrip("+").partition("=")
        for option in re.findall(r"[\w.]+:[\w.]+", options) if group in ("algo", "rewards") else ():
            store_option(group, option)

    folder, name = _flag(arguments, "--config-dir", "-cd"), _flag(arguments, "--config-name", "-cn")
    primary = Path(folder or ".", name).with_suffix(".yaml") if name else None
    if name is None and (file := next(filter(_is_config_file, arguments), None)):
        arguments.remove(file)
        primary = Path(file)
    own = {"own.yaml": cleaned(primary, is_primary=True)} if primary else {}
    if folder:
        for path in (path for group in GROUPS for path in Path(folder, group).rglob("*.yaml")):
            own[str(path.relative_to(folder))] = cleaned(path, is_primary=False)
    flags = [each for each in arguments if not _is_override(each)]
    flags += ["--config-name=own"] if primary else []
    return overlay(own) if own else CONF, [*flags, *filter(_is_override, arguments)]


def _is_config_file(text: str) -> bool:
    return text.lower().endswith((".yaml", ".yml")) and (Path(text).is_file() or "=" not in text)


def _is_override(argument: str) -> bool:
    return bool(re.match(r"[+~]*[\w.@/]+=|~", argument))


def _quoted(argument: str) -> str:
    """Hydra's grammar refuses accents and brackets in a bare value, and folders have both."""
    key, _, value = argument.partition("=")
    is_path = key.lstrip("+") in ("run_dir", "init_from") and value != "null"
    is_sweep = key == "init_from" and "," in value and not Path(value).exists()
    if not is_path or is_sweep or value[:1] in "'\"" or "${" in value:
        return argument
    return f"{key}='" + value.replace("'", "\\'") + "'"


def _flag(arguments: list[str], *names: str) -> str | None:
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if flag in names:
            return value if equals else next(iter(arguments[index + 1 :]), None)
    return None
