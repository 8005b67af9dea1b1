"""Finding, in a traced graph, the products that `switching.py` makes smaller."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purerl.training.compiler import switching
from purerl.training.compiler.products import suits_onednn

aten = torch.ops.aten
FEWEST_MULTIPLICATIONS = 2**22
"""In one matrix's product. Below that, sorting out the units costs more than it saves."""


def compress_gradients(graph: Graph, members: int) -> None:
    for gradient in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        incoming, hidden, threshold = gradient.args
        outer, forward = _made_by(incoming, aten.mul.Tensor), _layer_below(hidden)
        if threshold != 0 or outer is None or forward is None:
            continue
        count, samples, units = shape = _value(forward).shape
        factors = [getattr(each, "meta", {}).get("val") for each in outer.args]
        if (
            [getattr(each, "shape", ()) for each in factors]
            != [(count, samples, 1), (count, 1, units)]
            or samples * units * _value(forward.args[0]).shape[-1] < FEWEST_MULTIPLICATIONS
            or count % members
            or suits_onednn(*map(_value, forward.args))  # Its products are cheap enough whole.
        ):
            continue
        with graph.inserting_after(gradient):
            compressed = graph.call_function(switching.compress, (*outer.args, hidden, members))
        for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
            left, right = product.args
            if _made_by(left, gradient.target) is gradient and _value(left).shape == shape:
                _replace(product, switching.times, compressed, right)
            elif _made_by(right, gradient.target) is gradient and _value(right).shape == shape:
                _replace(product, switching.times_from_left, compressed, left)
        _replace(forward, _with_units_as_rows, *forward.args)
        for view in [node for node in graph.nodes if node.target in _VIEWS]:
            _replace(view, aten.reshape.default, *view.args)  # Its input may be turned now.


_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _with_units_as_rows(inputs: Tensor, weights: Tensor) -> Tensor:
    return (weights.mT @ inputs.mT).mT


def _layer_below(hidden: Any) -> Node | None:
    """The product in `relu(bias + product)`."""
    relu = _made_by(hidden, aten.relu.default)
    total = relu and _made_by(relu.args[0], aten.add.Tensor)
    products = (_made_by(term, aten.bmm.default) for term in total.args) if total else ()
    return next((p for p in products if p and _value(p).numel() == _value(hidden).numel()), None)


def _made_by(node: Any, operation: Any) -> Node | None:
    """The node whose elements these are, in the same order, if it is of that operation."""
    if not isinstance(node, Node) or not _value(node).is_contiguous():
        return None
    source: Any = node
    while getattr(source.target, "is_view", False) or source.target in _VIEWS:
        source = source.args[0]
    if source.target is not operation or _value(source).numel() != _value(node).numel():
        return None
    return source if _value(source).is_contiguous() else None


def _replace(node: Node, function: Any, *arguments: Any) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(
            node.graph.call_function(function, arguments), propagate_meta=True
        )
    node.graph.erase_node(node)


def _value(node: Any) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]
