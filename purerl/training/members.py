"""A population's tensors, which have a first axis of members, and the programs that step them."""

from collections.abc import Callable
from typing import Any, Generic

import numpy as np
import optree
import torch
from torch import Tensor

from purerl.compiler.loops import Store, assign
from purerl.compiler.plain import repeated
from purerl.compiler.program import Program
from purerl.compiler.transforms import vmap
from purerl.core.trees import Tree, tree_index, tree_leaves, tree_map, tree_replace


class HostCopy(Generic[Tree]):
    """One tree as arrays on the host and as tensors on the device. On a CPU they share memory."""

    def __init__(self, template: Tree, members: "Members") -> None:
        count = members.count
        self.host: Tree = tree_map(lambda x: np.repeat(np.asarray(x)[None], count, 0), template)
        on_host = tree_map(torch.from_numpy, self.host)
        self.device: Tree = tree_map(lambda leaf: self.place(leaf, members.device), on_host)
        self.members: list[Tree] = [tree_index(self.host, (m, ...)) for m in range(count)]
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


class NoiseBuffer(HostCopy[Any]):
    def __init__(self, requests: Any, members: "Members") -> None:
        super().__init__(tree_map(lambda d: np.zeros(d.shape, d.dtype), requests), members)
        flat = tree_leaves(requests)
        self._pairs = [list(zip(flat, tree_leaves(own), strict=True)) for own in self.members]

    def draw(self, index: int, rng: np.random.Generator) -> None:
        for request, array in self._pairs[index]:
            request.fill(array, rng)


class Members:
    """`description` is that of each `Program`. Without `vmap`, members are stepped in turn."""

    def __init__(
        self, count: int, device: torch.device, description: Any = None, vmap: bool = True
    ) -> None:
        self.count, self.device, self.description, self.vmap = count, device, description, vmap

    def repeat(self, tree: Tree) -> Tree:
        """A copy of the tree for each member, on the device. A `Store` begins empty."""

        def copies(node: Any) -> Any:
            if isinstance(node, Store):
                return tree_map(zeros, node)
            return node.new_empty(self.count, *node.shape, device=self.device).copy_(node)

        def zeros(like: Tensor) -> Tensor:
            """NumPy's take no memory until they are written."""
            array = np.zeros((self.count, *like.shape), like.cpu().numpy().dtype)
            return torch.from_numpy(array).to(self.device)

        return optree.tree_map(copies, tree, is_leaf=lambda node: isinstance(node, Store))  # type: ignore[arg-type, return-value]

    def program(
        self,
        name: str,
        function: Callable[..., Any],
        carry: Any,
        *inputs: Any,
        shared: Any = (),
        notes: dict[str, Any] | None = None,
    ) -> Program:
        """`carry = function(carry, *inputs)` for each member, in place.

        It is `jit(vmap(function))` bound to these very tensors, so a call copies nothing. `shared`
        names the tensors that the function closes over.
        """
        description = self.description and [self.description, name]
        notes = {} if notes is None else notes

        def bound(function: Callable[..., Any], own: Any, members: Any = ()) -> Program:
            def procedure(*tensors: Tensor) -> None:
                arguments = tree_replace(own, tensors[: len(tree_leaves(own))])
                assign(arguments[0], function(*arguments))

            return Program(procedure, tree_leaves((own, shared)), description, notes, members)

        each = [bound(function, tree_index((carry, *inputs), k)) for k in range(self.count)]
        if self.count == 1:
            return each[0]
        if self.vmap:
            return bound(vmap(function), (carry, *inputs), each)
        return Program(repeated([one.call_python for one in each]), [])
