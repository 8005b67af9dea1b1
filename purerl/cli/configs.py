"""What Hydra composes from: purerl's defaults, its recipes, and the user's own YAML."""

import re
from pathlib import Path
from typing import Any

import filelock
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from purerl.algos.agent import Normalize
from purerl.algos.base import Algorithm
from purerl.algos.cloning import Cloning
from purerl.algos.signals.base import RewardSignal
from purerl.config import ALGORITHMS, SIGNALS, Experiment, SelfPlay, defaults_of, named_class
from purerl.core.errors import PurerlError, suggestion
from purerl.runs.folder import replacing
from purerl.training.compiler.cache import cache_folder, digest

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
GROUPS = ("experiment", "algo", "rewards", "self_play")


def prepare(arguments: list[str]) -> tuple[Path, list[str]]:
    """Register the defaults, and return the folder and the arguments to give to Hydra."""
    arguments = [_quoted(each) for each in arguments]
    if "hydra/sweeper=optuna" in arguments:  # By its own default, one failed trial ends the study.
        arguments.insert(0, "hydra.sweeper.max_failure_rate=1.0")
    _store_defaults()
    for argument in arguments:
        group, _, options = argument.lstrip("+").partition("=")
        for option in re.findall(r"[\w.]+:[\w.]+", options) if group in ("algo", "rewards") else ():
            _store_option(group, option)

    files = [each for each in arguments if each.endswith((".yaml", ".yml")) and "=" not in each]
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
    own = {"own.yaml": _cleaned(primary, is_primary=True)} if primary else {}
    for path in (
        (path for group in GROUPS for path in Path(folder, group).rglob("*.yaml")) if folder else ()
    ):
        own[str(path.relative_to(folder or ""))] = _cleaned(path, is_primary=False)
    flags = [each for each in arguments if not _is_override(each)]
    overrides = [each for each in arguments if _is_override(each)]
    return _overlay(own) if own else CONF, [
        *flags,
        *(["--config-name=own"] if primary else []),
        *overrides,
    ]


def explain(error: Exception, arguments: list[str]) -> str:
    """Hydra's error, with the fix. Its own advice for an unknown key is to add the key."""
    text = str(error)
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
    known: dict[str, Any] = _base_defaults() | {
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


def _base_defaults() -> dict[str, Any]:
    unresolved = {"algo": {}, "cloning": defaults_of(Cloning), "normalize": defaults_of(Normalize)}
    return Experiment().to_data() | unresolved


def _store_defaults() -> None:
    store = ConfigStore.instance()
    store.store("purerl_defaults", _base_defaults())
    store.store("default", defaults_of(SelfPlay), group="self_play")
    for group, names in (("algo", ALGORITHMS), ("rewards", SIGNALS)):
        for name in names:
            _store_option(group, name)


def _store_option(group: str, name: str) -> None:
    if group == "algo":
        node = defaults_of(named_class(name, ALGORITHMS, Algorithm))  # type: ignore[type-abstract]
    else:
        signal = named_class(name, SIGNALS, RewardSignal)  # type: ignore[type-abstract]
        node = {name.rpartition(":")[2].lower(): defaults_of(signal)}
    ConfigStore.instance().store(name, node, group=group)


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


def _cleaned(path: Path, *, is_primary: bool) -> str:
    """A user's file as Hydra needs it: with no byte-order mark, and on top of the defaults."""
    if not path.is_file():
        raise PurerlError(f"There is no config file {path}.")
    text = path.read_text("utf-8-sig")
    with path.open(encoding="utf-8-sig") as file:
        config = OmegaConf.load(file)
    if not isinstance(config, DictConfig):
        raise PurerlError(f"{path} does not hold a mapping of settings.")
    header = re.search(r"^#\s*@package.*", text, re.MULTILINE)
    if not is_primary and "experiment" not in path.parts:
        return text
    data: Any = OmegaConf.to_container(config)
    defaults = data.pop("defaults", [])
    if is_primary and "train" not in defaults:
        defaults.insert(0, "train")
    if isinstance(algo := data.get("algo"), str):
        algo = data["algo"] = {"name": algo}
    if isinstance(algo, dict) and "name" in algo:  # The chosen algorithm's defaults go underneath.
        _store_option("algo", name := algo.pop("name"))
        defaults.append({"override /algo": name})
    if "_self_" not in defaults:
        defaults.insert(sum(not str(each).startswith("{'override") for each in defaults), "_self_")
    package = header[0] if header else "# @package _global_"
    return f"{package}\n{OmegaConf.to_yaml({'defaults': defaults} | data)}"


def _overlay(own: dict[str, str]) -> Path:
    """The packaged files with the user's over them, which Hydra would have the other way round.

    It lives in the cache folder, where a cluster's jobs can find it too.
    """
    files = {
        str(path.relative_to(CONF)): path.read_text("utf-8") for path in CONF.rglob("*.yaml")
    } | own
    folder = cache_folder() / "configs" / digest(files)
    for name, text in files.items():
        if not (folder / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / "lock"), replacing(folder / name) as partial:
                partial.write_text(text, "utf-8")
    return folder
