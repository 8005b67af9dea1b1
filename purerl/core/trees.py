"""Pytrees: tensors nested in tuples, named tuples and dicts. `None` is an empty subtree."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import optree
import torch
from torch import Tensor

Tree = TypeVar("Tree")
Params = dict[str, Any]


def tree_map(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Apply a function to corresponding leaves."""
    return cast(Tree, optree.tree_map(function, cast(Any, tree), *others))


def tree_leaves(tree: Any) -> list[Any]:
    return optree.tree_leaves(tree)


def tree_replace(tree: Tree, leaves: Sequence[Any]) -> Tree:
    """A tree of the same structure with other leaves."""
    return cast(Tree, optree.tree_unflatten(optree.tree_structure(cast(Any, tree)), leaves))


def stack(trees: Sequence[Tree]) -> Tree:
    """One tree whose leaves have a new first axis, as `vmap` takes it."""
    return tree_map(lambda *leaves: torch.stack([*map(torch.as_tensor, leaves)]), *trees)


def tree_index(tree: Tree, index: Any) -> Tree:
    return tree_map(lambda leaf: leaf[index], tree)


def unstack(tree: Tree) -> list[Tree]:
    """The inverse of `stack`."""
    return [tree_index(tree, index) for index in range(len(tree_leaves(tree)[0]))]


def select(condition: Tensor, yes: Tree, no: Tree) -> Tree:
    """Each leaf from one tree or the other. The condition's axes are each leaf's first ones."""

    def pick(a: Tensor, b: Tensor) -> Tensor:
        shape = (*condition.shape, *[1] * (a.dim() - condition.dim()))
        return a if a is b else torch.where(condition.reshape(shape), a, b)

    return tree_map(pick, yes, no)


def subtrees(params: Params, keys: Iterable[str]) -> Params:
    """Those of the named entries that exist."""
    return {key: params[key] for key in keys if key in params}


def map_over(function: Callable[..., Any], count: int, *, vmap: bool = True) -> Callable[..., Any]:
    """Map a function over the first axis of its arguments: with `vmap`, or else one by one."""
    if vmap and count > 1:
        return torch.vmap(function)
    return lambda *trees: stack([function(*tree_index(trees, i)) for i in range(count)])


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by their path, such as `params/actor/head.weight`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
    names = (
        "/".join(str(getattr(entry, "field", entry.entry)) for entry in accessor)
        for accessor in accessors
    )
    return dict(zip(names, leaves, strict=True))


def ravel(tree: Any) -> Tensor:
    """All leaves as one vector."""
    return torch.cat([leaf.reshape(-1) for leaf in tree_leaves(tree)])


def unravel(vector: Tensor, like: Tree) -> Tree:
    """The inverse of `ravel`."""
    leaves = tree_leaves(like)
    pieces = vector.split([leaf.numel() for leaf in leaves])
    return tree_replace(like, [p.view(leaf.shape) for p, leaf in zip(pieces, leaves, strict=True)])


def polyak(*, target: Tree, online: Tree, tau: Tensor | float) -> Tree:
    """`(1 - tau) * target + tau * online`."""
    return tree_map(lambda old, new: (1 - tau) * old + tau * new, target, online)


def hard_update(*, target: Tree, online: Tree, when: Tensor) -> Tree:
    """`online` where the boolean `when` holds, else `target`."""
    return tree_map(lambda old, new: torch.where(when, new, old), target, online)


def flatten_time(tree: Tree) -> Tree:
    """`[T, N, ...]` as `[T * N, ...]`, with step `t` of slot `n` at index `t * N + n`."""
    return tree_map(lambda leaf: leaf.flatten(0, 1), tree)
