"""What Hydra composes from: purerl's typed defaults, and its recipes."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from purerl.algos.agent import Normalize
from purerl.algos.base import Algorithm
from purerl.algos.cloning import Cloning
from purerl.algos.signals.base import RewardSignal
from purerl.config import ALGORITHMS, SIGNALS, Experiment, SelfPlay, defaults_of, named_class

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def base_defaults() -> dict[str, Any]:
    unresolved = {"algo": {}, "cloning": defaults_of(Cloning), "normalize": defaults_of(Normalize)}
    return Experiment().to_data() | unresolved | {"accept_edits": False}


def store_defaults() -> None:
    store = ConfigStore.instance()
    store.store("purerl_defaults", base_defaults())
    store.store("default", defaults_of(SelfPlay), group="self_play")
    for group, names in (("algo", ALGORITHMS), ("rewards", SIGNALS)):
        for name in names:
            store_option(group, name)


def store_option(group: str, name: str) -> None:
    if group == "algo":
        node = defaults_of(named_class(name, ALGORITHMS, Algorithm))  # type: ignore[type-abstract]
    else:
        signal = named_class(name, SIGNALS, RewardSignal)  # type: ignore[type-abstract]
        node = {name.rpartition(":")[2].lower(): defaults_of(signal)}
    ConfigStore.instance().store(name, node, group=group)
