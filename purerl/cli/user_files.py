"""The user's own YAML, laid over the packaged files."""

import re
from pathlib import Path
from typing import Any

import filelock
from omegaconf import DictConfig, OmegaConf

from purerl.cli.defaults import CONF, store_option
from purerl.compiler.cache import cache_folder
from purerl.core.errors import PurerlError
from purerl.core.fingerprints import digest
from purerl.core.paths import replacing


def cleaned(path: Path, *, is_primary: bool) -> str:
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
        store_option("algo", name := algo.pop("name"))
        defaults.append({"override /algo": name})
    if "_self_" not in defaults:
        defaults.insert(sum(not str(each).startswith("{'override") for each in defaults), "_self_")
    package = header[0] if header else "# @package _global_"
    return f"{package}\n{OmegaConf.to_yaml({'defaults': defaults} | data)}"


def overlay(own: dict[str, str]) -> Path:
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
