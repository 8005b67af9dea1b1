"""Eager training without the cost of `grad`, `vmap`, modules and pytrees on every call."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from purerl.compiler.matmuls import MATMULS, fastest

aten = torch.ops.aten
MAY_CHANGE_NOTHING = (
    aten.view.default,
    aten.expand.default,
    aten.alias.default,
    aten.detach.default,
)


class Tape(TorchDispatchMode):
    """Notes each operation as it really runs. `make_fx` would take a second for the same graph."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = Graph()
        self._computed = WeakIdKeyDictionary()
        self._fixed: dict[int, tuple[Node, Tensor]] = {}
        """Tensors that outlive a call: the kernel's own, constants, and views of either."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = fastest(op, *args[-2:]) if op in MATMULS else op
        result = function(*args, **(kwargs or {}))
        if op is aten.scalar_tensor.default or (op.is_view and args[0] not in self._computed):
            return result
        if op in MAY_CHANGE_NOTHING and result.shape == args[0].shape and args[0] in self._computed:
            self._computed[result] = self._computed[args[0]]
            return result
        arguments: Any = map_aggregate((args, kwargs or {}), self._node)
        node = self._graph.call_function(function, *arguments)
        if isinstance(result, list | tuple):
            for index, part in enumerate(result):
                if isinstance(part, Tensor):
                    self._computed[part] = self._graph.call_function(
                        operator.getitem, (node, index)
                    )
        elif isinstance(result, Tensor) and id(result) not in self._fixed:
            self._computed[result] = node
        return result

    def playback(self) -> Callable[[], Any]:
        self._graph.output(None)
        self._graph.eliminate_dead_code()
        tensors = [tensor for _, tensor in reversed(self._fixed.values())]
        forward = torch.inference_mode()(GraphModule({}, self._graph).forward)
        return functools.partial(forward, *tensors)

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in self._computed:
            return self._computed[value]
        if id(value) not in self._fixed:
            with self._graph.inserting_before():
                self._fixed[id(value)] = self._graph.placeholder(f"fixed{len(self._fixed)}"), value
        return self._fixed[id(value)][0]
