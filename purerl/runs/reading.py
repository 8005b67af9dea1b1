"""An experiment from a run folder's `config.yaml`, which is data and may be a stranger's."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.paths import working_folder
from purerl.core.settings import Named, Settings
from purerl.envs.making import require_plain_names
from purerl.runs.folder import RunFolder


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        deep = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if deep else value
    return result


def read_experiment(
    folder: RunFolder, changes: Mapping[str, Any], *, with_env: bool = False
) -> Experiment:
    """`changes` are the caller's, and so trusted. Only `with_env` may its environment be made."""
    saved, changes = folder.read_config() | {"accept_edits": False}, _as_given(changes)
    _refuse_modules_inside(folder.path, saved, changes)
    experiment = Experiment.parse(merged(saved, changes) | {"run_dir": str(folder.path)})
    if with_env:
        require_plain_names(experiment.env, set(changes.get("env", ())))
    return experiment


def _as_given(changes: Any) -> Any:
    """Settings objects as just the fields that were set, so that the rest stay as saved."""
    if isinstance(changes, Settings):
        name = {"name": type(changes)} if isinstance(changes, Named) else {}
        return name | {key: getattr(changes, key) for key in changes.model_fields_set}
    return (
        {k: _as_given(v) for k, v in changes.items()} if isinstance(changes, Mapping) else changes
    )


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping | list):
        for item in [*data, *data.values()] if isinstance(data, Mapping) else data:
            yield from _texts(item)


def _refuse_modules_inside(folder: Path, saved: Any, changes: Any) -> None:
    """Importing runs a module, so code that came with the folder is not imported on its own say."""
    for text in set(_texts(saved)) - set(_texts(changes)):
        module, colon, _ = text.partition(":")
        if not colon or module in sys.modules or not module.replace(".", "").isidentifier():
            continue
        for root in (working_folder(), *map(Path, sys.path)):
            path = root.joinpath(*module.split(".")).resolve()
            if path.is_relative_to(folder.resolve()) and any(path.parent.glob(f"{path.name}*")):
                raise PurerlError(
                    f"{text} is code inside the run folder, so it is not imported. "
                    "If you trust it, give that setting again."
                )
