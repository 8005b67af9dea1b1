"""A population's tensors, which have a first axis of members, and the kernels that step them.

A procedure is written for one member. It gets pytrees of that member's tensors, calls pure
functions, and ends by writing their results back.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from purerl.compiler import BFloat16Matmuls, Kernel
from purerl.core.noise import Draw
from purerl.core.trees import Tree, tree_index, tree_leaves, tree_map, tree_replace


class Mirror(Generic[Tree]):
    """One tree as arrays on the host and as tensors on the device. On a CPU they share memory."""

    def __init__(self, template: Tree, members: int, device: torch.device) -> None:
        self.host: Tree = tree_map(
            lambda leaf: np.repeat(np.asarray(leaf)[None], members, 0), template
        )
        on_host = tree_map(torch.from_numpy, self.host)
        self.device: Tree = tree_map(lambda leaf: self.place(leaf, device), on_host)
        self.members: list[Tree] = [
            tree_map(lambda a, m=m: a[m, ...], self.host) for m in range(members)
        ]
        pairs = zip(tree_leaves(on_host), tree_leaves(self.device), strict=True)
        self._apart = [(host, device) for host, device in pairs if host is not device]
        self.is_apart = bool(self._apart)

    @staticmethod
    def place(tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def upload(self) -> None:
        for host, device in self._apart:
            device.copy_(host)

    def download(self) -> None:
        for host, device in self._apart:
            host.copy_(device)


class NoiseBuffer(Mirror[Any]):
    """Room for `rows` calls' worth of the declared noise."""

    def __init__(self, draws: Any, rows: int, members: int, device: torch.device) -> None:
        super().__init__(
            tree_map(lambda d: np.zeros((rows, *d.shape), np.float32), draws), members, device
        )
        requests: list[Draw] = tree_leaves(draws)
        self._requests = [
            list(zip(requests, tree_leaves(own), strict=True)) for own in self.members
        ]

    def draw(self, seat: int, generator: np.random.Generator) -> None:
        for request, array in self._requests[seat]:
            request.fill(array, generator)


class Lockstep:
    def __init__(
        self, members: int, device: torch.device, vmap: bool = True, bf16: bool = False
    ) -> None:
        self.members, self.device, self.vmap = members, device, vmap
        self.precision = BFloat16Matmuls if bf16 else contextlib.nullcontext

    def repeat(self, tree: Tree) -> Tree:
        """A copy of the tree for each member, on the device."""
        return tree_map(
            lambda leaf: (
                torch.as_tensor(leaf)
                .to(self.device)
                .expand(self.members, *leaf.shape)
                .clone(memory_format=torch.contiguous_format)
            ),
            tree,
        )

    def mirror(self, template: Tree) -> Mirror[Tree]:
        return Mirror(template, self.members, self.device)

    def noise(self, draws: Any, rows: int) -> NoiseBuffer:
        return NoiseBuffer(draws, rows, self.members, self.device)

    def kernel(
        self,
        name: str,
        procedure: Callable[..., Any],
        own: Sequence[Any],
        shared: Sequence[Any] = (),
    ) -> Kernel:
        """Run `procedure(*own, *shared)` for each member: under `vmap`, in a loop, or just once."""
        if self.members == 1:
            own = tree_index(own, 0)
        count = len(tree_leaves(own))

        def for_all(*tensors: Tensor) -> dict[str, Any]:
            notes: dict[str, Any] = {}

            def for_one(*leaves: Tensor) -> Tensor:
                notes.update(
                    procedure(*tree_replace(own, leaves), *tree_replace(shared, tensors[count:]))
                    or {}
                )
                return leaves[0]  # vmap insists on a result.

            with self.precision():
                if self.members == 1:
                    for_one(*tensors[:count])
                elif self.vmap:
                    torch.vmap(for_one)(*tensors[:count])
                else:
                    for seat in range(self.members):
                        for_one(*(tensor[seat] for tensor in tensors[:count]))
            return notes

        return Kernel(name, for_all, tree_leaves((own, shared)))


def assign(tree: Any, new: Any) -> None:
    """Overwrite a tree's tensors with new values, which may be other tensors of that tree."""
    pairs: list[tuple[Tensor, Tensor]] = []
    tree_map(lambda old, value: pairs.append((old, value)) if old is not value else None, tree, new)
    overwritten = {id(old) for old, _ in pairs}
    for old, value in [(old, v.clone() if id(v) in overwritten else v) for old, v in pairs]:
        old.copy_(value)


def read_row(tree: Tree, row: Tensor) -> Tree:
    """row: `[1]`."""
    return tree_map(lambda leaf: leaf[row][0], tree)


def write_row(tree: Any, row: Tensor, values: Any) -> None:
    tree_map(lambda leaf, value: leaf.index_put_((row,), value.to(leaf.dtype)[None]), tree, values)


def select(condition: Tensor, yes: Tree, no: Tree) -> Tree:
    """For each slot, its entries of one tree or of the other. condition: `[slots]`."""
    return tree_map(
        lambda a, b: torch.where(condition.reshape(-1, *[1] * (a.dim() - 1)), a, b), yes, no
    )
