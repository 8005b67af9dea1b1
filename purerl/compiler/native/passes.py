"""Passes over a traced graph. A percentage is how much longer that update takes without it."""

from typing import Any

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch.fx import Graph, Node, map_arg

from purerl.compiler.native.rewrites import stored

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
NARROW = 24
BROADCAST = 16
BLOCK = 16
SWAP = [0, 2, 1]


def tidy(graph: Graph) -> None:
    _skip_unused_columns(graph)
    _transpose_inside_matmuls(graph)
    _merge_repeated_work(graph)
    _sum_in_blocks(graph)
    _store_reused_values(graph)


def _before_unshared_reshaping(node: Any) -> Any:
    alone = node.target in RESHAPES and len(node.users) == 1
    return _before_unshared_reshaping(node.args[0]) if alone else node


def _skip_unused_columns(graph: Graph) -> None:
    """An actor needs a critic's gradient at the action, and not at the observation beside it.

    2% of SAC on Ant.
    """
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        whole: Any = node.args[0]
        axis, *bounds = node.args[1:] or [0]
        source = matmul = _before_unshared_reshaping(whole)
        if turned := source.target is aten.permute.default and list(source.args[1]) == SWAP:
            matmul = _before_unshared_reshaping(source.args[0])
        if matmul.target is not aten.bmm.default or {len(source.users), len(matmul.users)} != {1}:
            continue
        result, shape = matmul.meta["val"], whole.meta["val"].shape
        result = result.mT if turned else result
        if (axis + 1) % len(shape) or result.shape != source.meta["val"].shape:
            continue
        if result.shape[-1] == shape[-1]:
            with graph.inserting_before(node):
                left, right = matmul.args if turned else _transposed(graph, matmul)
                rows = _call(graph, aten.slice.Tensor, left, 1, *bounds)
                dense = rows.meta["val"].contiguous().stride()
                rows = _call(graph, force_stride_order, rows, dense)
                columns = _swap(graph, _call(graph, aten.bmm.default, rows, right))
                kept = [*node.meta["val"].shape]
                node.replace_all_uses_with(_call(graph, aten.reshape.default, columns, kept))
    graph.eliminate_dead_code()


def _transpose_inside_matmuls(graph: Graph) -> None:
    """Under `vmap` a weight's gradient comes out transposed. The matmul can turn it for nothing.

    9% of SAC on Ant.
    """
    for node in graph.find_nodes(op="call_function", target=aten.permute.default):
        source, value = _before_unshared_reshaping(node.args[0]), node.meta["val"]
        if (
            source.target is aten.bmm.default
            and len(source.users) == 1
            and source.args[0].meta["val"].stride(-1) != 1
            and list(node.args[1]) == SWAP
            and source.meta["val"].mT.shape == value.shape
            and value.shape[-1] >= min(value.shape[-2], NARROW)
        ):
            with graph.inserting_before(node):
                turned = _call(graph, aten.bmm.default, *_transposed(graph, source))
                node.replace_all_uses_with(turned)
    graph.eliminate_dead_code()


def _transposed(graph: Graph, matmul: Node) -> list[Node]:
    """The operands that give a matmul's transpose."""
    return [_swap(graph, operand) for operand in reversed(matmul.args)]


def _swap(graph: Graph, matrices: Any) -> Node:
    return _call(graph, aten.permute.default, matrices, SWAP)


def _sum_in_blocks(graph: Graph) -> None:
    """Inductor sums down one narrow strip of columns at a time, and so reads memory in leaps.

    4% of SAC on Ant.
    """
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        source, axes = node.args[:2]
        value = source.meta["val"]
        if node.kwargs or len(axes or ()) != 1 or not value.dim():
            continue
        axis = axes[0] % value.dim()
        size = value.shape[axis]
        if size % BLOCK == 0 and size >= 4 * BLOCK and value.stride(axis) >= 128:
            with graph.inserting_before(node):
                shape = [*value.shape[:axis], size // BLOCK, BLOCK, *value.shape[axis + 1 :]]
                blocks = _call(graph, aten.reshape.default, source, shape)
                node.update_arg(0, _call(graph, aten.sum.dim_IntList, blocks, [axis + 1]))


def _call(graph: Graph, operation: Any, *arguments: Any) -> Node:
    node = graph.call_function(operation, arguments)
    node.meta["val"] = operation(*map_arg(arguments, lambda each: each.meta["val"]))
    return node


def _merge_repeated_work(graph: Graph) -> None:
    """Compute once what the source says twice, such as a pass for both action and memory.

    5% of SAC on Ant.
    """
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if (
            not isinstance(node.target, torch._ops.OpOverload)
            or node.is_impure()
            or "empty" in node.name
        ):
            continue
        first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _store_reused_values(graph: Graph) -> None:
    """Inductor folds a formula into each loop that reads it. So it would work out Adam's bias
    correction again for every weight, write out Adam's step again for every layer, and gather a
    minibatch again for every term of the loss. 7% of PPO on Pendulum.
    """
    for node in list(graph.nodes):
        if node.target is aten.index.Tensor or (_is_pointwise(node) and _is_reread(node)):
            with graph.inserting_after(node):
                kept = graph.call_function(stored, (node,))
            kept.meta = node.meta.copy()
            node.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)


def _is_reread(node: Node) -> bool:
    spread = BROADCAST * node.meta["val"].numel()
    return any(
        user.target is aten.split_with_sizes.default
        or (user.target in (*RESHAPES, aten.unsqueeze.default) and _is_reread(user))
        or (_is_pointwise(user) and user.meta["val"].numel() >= spread)
        for user in node.users
    )


def _is_pointwise(node: Node) -> bool:
    converts = node.target is torch.ops.prims.convert_element_type.default
    pointwise = converts or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return pointwise and isinstance(node.meta.get("val"), torch.Tensor)
