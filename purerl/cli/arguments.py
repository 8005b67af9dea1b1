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

    files = [
        each
        for each in arguments
        if each.lower().endswith((".yaml", ".yml")) and (Path(each).is_file() or "=" not in each)
    ]
    if files and _flag(arguments, "--config-name", "-cn") is None:
        arguments.remove(files[0])
        primary: Path | None = Path(files[0])
        folder: str | None = _flag(arguments, "--config-dir", "-cd")
    else:
        folder, name = (
            _flag(arguments, "--config-dir", "-cd"),
            _flag(arguments, "--config-name", "-cn"),
        )
        primary = Path(folder or ".", name).with_suffix(".yaml") if name else None
    own = {"own.yaml": cleaned(primary, is_primary=True)} if primary else {}
    for path in (
        (path for group in GROUPS for path in Path(folder, group).rglob("*.yaml")) if folder else ()
    ):
        own[str(path.relative_to(folder or ""))] = cleaned(path, is_primary=False)
    flags = [each for each in arguments if not _is_override(each)]
    overrides = [each for each in arguments if _is_override(each)]
    return overlay(own) if own else CONF, [
        *flags,
        *(["--config-name=own"] if primary else []),
        *overrides,
    ]


def _is_override(argument: str) -> bool:
    return bool(re.match(r"[+~]*[\w.@/]+=|~", argument))


def _quoted(argument: str) -> str:
    """Hydra's grammar refuses accents and brackets in a bare value, and folders have both."""
    key, _, value = argument.partition("=")
    bare = (
        key.lstrip("+") in ("run_dir", "init_from") and value[:1] not in "'\"" and value != "null"
    )
    if (
        not bare
        or "${" in value
        or ("," in value and key == "init_from" and not Path(value).exists())
    ):
        return argument
    return f"{key}='" + value.replace("'", "\\'") + "'"


def _flag(arguments: list[str], *names: str) -> str | None:
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if flag in names:
            return value if equals else next(iter(arguments[index + 1 :]), None)
    return None
