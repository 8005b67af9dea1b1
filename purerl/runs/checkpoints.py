"""The files in `checkpoints/`.

`step-<n>.safetensors` holds all that a run needs to go on, `best.safetensors` the policy with the
best evaluation, and `replay/` the chunks of replay that checkpoints share.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from purerl.core.errors import PurerlError
from purerl.core.spaces import Array
from purerl.core.trees import named_leaves
from purerl.runs.files import DamagedFileError, read_file, require_whole, write_file
from purerl.runs.folder import RunFolder

Which = Literal["last", "best"]


def to_arrays(tree: Any) -> dict[str, Array]:
    return {name: leaf.numpy(force=True) for name, leaf in named_leaves(tree).items()}


def fill_from(tree: Any, arrays: dict[str, Array], origin: object) -> None:
    """Overwrite every tensor of a tree with the saved one of its name."""
    for name, leaf in named_leaves(tree).items():
        if name not in arrays:
            raise PurerlError(
                f"{origin} lacks the tensor {name}. Was it written with other settings?"
            )
        if tuple(leaf.shape) != arrays[name].shape:
            raise PurerlError(
                f"In {origin}, {name} has shape {list(arrays[name].shape)}, but these settings "
                f"need {list(leaf.shape)}."
            )
        leaf.copy_(torch.from_numpy(arrays[name]))


def _print(message: str) -> None:
    print(message, file=sys.stderr)


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.best = folder.checkpoints / "best.safetensors"
        self.policy = folder.path / "wandb" / "policy.safetensors"
        self.replay = folder.checkpoints / "replay"

    def all(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.checkpoints.glob("step-*.safetensors"))

    def read(
        self, which: Which, note: Callable[[str], None] = _print, *, whole: bool = False
    ) -> tuple[Path, dict[str, Any]]:
        """The best policy, or the newest checkpoint that can be read: `whole`, with its replay."""
        if which not in ("last", "best"):
            raise PurerlError(f"The policy is 'last' or 'best', not {which!r}.")
        if which == "best":
            if not self.best.is_file():
                raise PurerlError(
                    f"{self.folder.path} has no best policy, as it was never evaluated. Use the "
                    "last."
                )
            return self.best, read_file(self.best)
        damage: DamagedFileError | None = None
        for path in reversed(self.all()):
            try:
                saved = read_file(path)
                for name, _ in saved["chunks"] if whole else ():
                    require_whole(self.replay / Path(name).name)
            except DamagedFileError as error:
                damage = damage or error
                continue
            if damage:
                note(f"{damage} Using the older {path.name} instead.")
            return path, saved
        raise damage or PurerlError(
            f"{self.folder.path} has no checkpoint yet. Continue it with purerl resume."
        )

    def set_aside_after(self, path: Path) -> None:
        """Damaged checkpoints would count as the newest, and push the good ones out."""
        for newer in self.all():
            if newer > path:
                newer.replace(newer.with_suffix(".damaged"))

    def save(self, env_steps: int, data: dict[str, Any], keep: int) -> None:
        write_file(self.folder.checkpoints / f"step-{env_steps:012d}.safetensors", data)
        for old in self.all()[:-keep]:
            old.unlink()
        if self.replay.is_dir():
            needed = {name for path in self.all() for name in _chunks_of(path)}
            for chunk in self.replay.iterdir():
                if chunk.name not in needed:
                    chunk.unlink()


def _chunks_of(path: Path) -> list[str]:
    try:
        return [name for name, _ in read_file(path)["chunks"]]
    except PurerlError:
        return []  # A damaged checkpoint needs nothing, and must not stop a good one being saved.
