"""The files in `checkpoints/`.

`step-<n>.safetensors` holds all that a run needs to go on, `best.safetensors` the policy with the
best evaluation, and `replay/` the chunks of replay that checkpoints share.
"""

from pathlib import Path
from typing import Any, Literal

import torch

from purerl.core.errors import PurerlError
from purerl.core.spaces import Array
from purerl.core.state import State
from purerl.core.trees import named_leaves
from purerl.runs.files import read_file, write_file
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


def policy_part(state: State) -> State:
    """What acting and valuing need of a state. Its tensors are the state's own."""
    params, frozen = (
        {key: value for key, value in tree.items() if not key.startswith("rewards.")}
        for tree in (state.params, state.frozen)
    )
    tracked = state.tracked._replace(running_return=None, memory={}, signals={})
    return State(params, frozen, {}, {}, tracked, state.updates)


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.best = folder.checkpoints / "best.safetensors"
        self.policy = folder.path / "wandb" / "policy.safetensors"
        self.replay = folder.checkpoints / "replay"

    def all(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.checkpoints.glob("step-*.safetensors"))

    def choose(self, which: Which) -> Path:
        if which not in ("last", "best"):
            raise PurerlError(f"The policy is 'last' or 'best', not {which!r}.")
        if which == "best" and not self.best.is_file():
            raise PurerlError(
                f"{self.folder.path} has no best policy, as it was never evaluated. Use the last."
            )
        if which == "last" and not self.all():
            raise PurerlError(
                f"{self.folder.path} has no checkpoint yet. Continue it with purerl resume."
            )
        return self.best if which == "best" else self.all()[-1]

    def save(self, env_steps: int, data: dict[str, Any], keep: int) -> None:
        write_file(self.folder.checkpoints / f"step-{env_steps:012d}.safetensors", data)
        for old in self.all()[:-keep]:
            old.unlink()
        if self.replay.is_dir():
            needed = {name for path in self.all() for name in _chunks_of(path)}
            for chunk in self.replay.iterdir():
                if chunk.name not in needed:
                    chunk.unlink()

    def read_chunk(self, name: str) -> dict[str, Any]:
        return read_file(self.replay / Path(name).name)


def _chunks_of(path: Path) -> list[str]:
    try:
        return [name for name, _ in read_file(path)["chunks"]]
    except PurerlError:
        return []  # A damaged checkpoint needs nothing, and must not stop a good one being saved.
