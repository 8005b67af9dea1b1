"""Demonstrations as Minari datasets."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from purerl.algos.demos import Episode
from purerl.core.errors import PurerlError, first_line, import_extra, suggestion
from purerl.core.names import name_of
from purerl.core.paths import working_folder
from purerl.core.spec import MASK_KEY, Spec


@contextlib.contextmanager
def _at_home() -> Iterator[None]:
    """`MINARI_DATASETS_PATH` may be relative, and an environment may have changed folder."""
    with contextlib.chdir(working_folder()):
        yield


@_at_home()
def read_episodes(demos: str | Sequence[Episode], spec: Spec) -> Sequence[Episode]:
    if not isinstance(demos, str):
        return demos
    if demos == name_of(Episode):
        raise PurerlError("This run's demonstrations were arrays. Give them again from Python.")
    minari = import_extra("minari", "demos")
    try:
        dataset = minari.load_dataset(demos)
        episodes = [
            Episode(
                each.observations,
                each.actions,
                bool(each.terminations[-1]),
                (each.infos or {}).get(MASK_KEY),
            )
            for each in dataset.iterate_episodes()
        ]
    except Exception as error:
        raise PurerlError(_why_unreadable(minari, demos, error)) from None
    if difference := spec.difference(Spec(dataset.observation_space, dataset.action_space)):
        raise PurerlError(f"The dataset {demos} does not fit the environment: its {difference}.")
    return episodes


def _why_unreadable(minari: Any, dataset_id: str, error: Exception) -> str:
    """By the folders, as Minari's own list fails on, or leaves out, a damaged dataset."""
    root = minari.storage.get_dataset_path("")
    known = [data.parent.relative_to(root).as_posix() for data in root.glob("**/*-v*/data")]
    if (root / dataset_id / "data").exists():
        return (
            f"Minari cannot read the dataset {dataset_id} in {root} ({first_line(error)}). "
            "If it is damaged, record or download it again."
        )
    hint = "Make one with purerl record, or use minari download."
    return (
        f"There is no local Minari dataset {dataset_id}. "
        f"{suggestion(dataset_id, known) if known else hint}"
    )


@_at_home()
def require_free_name(dataset_id: str) -> None:
    minari = import_extra("minari", "demos")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise PurerlError(
            f"{dataset_id!r} is not a dataset id. Use one like me/expert-v0."
        ) from None
    if minari.storage.get_dataset_path(dataset_id).exists():
        raise PurerlError(
            f"The dataset {dataset_id} exists. Choose another id, or run: minari delete "
            f"{dataset_id}"
        )


@_at_home()
def write_dataset(
    dataset_id: str, spec: Spec, episodes: Sequence[tuple[Episode, Any]], description: str
) -> None:
    """episodes: each with its rewards."""
    minari = import_extra("minari", "demos")
    buffers = []
    for episode, rewards in episodes:
        last = np.arange(len(rewards)) == len(rewards) - 1
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=episode.observations,
                actions=episode.actions,
                rewards=rewards,
                terminations=last & episode.terminated,
                truncations=last & (not episode.terminated),
                infos={} if episode.masks is None else {MASK_KEY: episode.masks},
            )
        )
    # Minari warns of each optional field that is left out, such as the author.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        minari.create_dataset_from_buffers(
            dataset_id,
            buffers,
            observation_space=spec.observation_space,
            action_space=spec.action_space,
            description=description,
            jpeg_encoding=False,
        )
