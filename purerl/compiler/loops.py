"""`scan`, and `Store`, the one kind of tensor that `jit` writes in place."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor
from torch.func import debug_unwrap

from purerl.compiler.graph import Block
from purerl.core.errors import PurerlError
from purerl.core.trees import select, stack, tree_index, tree_leaves, tree_map, tree_replace

Carry = TypeVar("Carry")
TAPE: ContextVar[Any] = ContextVar("tape", default=None)
"""Set while `jit` traces."""
DONATING: ContextVar[bool] = ContextVar("donating", default=False)
"""Set while `jit` traces, or calls the Python itself."""
DONATED: ContextVar[set[Any] | None] = ContextVar("donated", default=None)
"""The memory that `put` may then write in place. `None` is any, with nothing checked."""


class Store(NamedTuple):
    """Columns of rows that are too large to copy at each write, such as replay."""

    columns: dict[str, Tensor]

    def put(self, rows: Tensor, values: dict[str, Tensor]) -> "Store":
        """The store with these rows of some columns replaced.

        Under `jit` that happens in place, and this store is then spent: using it is an error.
        """
        return Store(self.columns | {k: _put(self.columns[k], rows, v) for k, v in values.items()})


def _put(column: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    require_unspent(column)
    values, donated = values.to(column.dtype), DONATED.get()
    with contextlib.suppress(RuntimeError):  # Transforms refuse a write to a tensor from outside.
        if donated is None and DONATING.get():
            return column.index_put_((rows,), values)
        if donated and memory_of(column) in donated and not _is_differentiated((column, values)):
            column.index_put_((rows,), values)
            return spend(column)
    return column.index_put((rows,), values)


@contextlib.contextmanager
def donating(columns: list[Tensor]) -> Iterator[None]:
    token = DONATED.set(set(map(memory_of, columns)))
    try:
        yield
    finally:
        DONATED.reset(token)


def spend(column: Tensor) -> Tensor:
    """Mark a column and its views as overwritten. Returns an alias, for the new contents."""
    vars(_base(column))["spent"] = True
    return column.detach()


def is_spent(tensor: Tensor) -> bool:
    return hasattr(_base(tensor), "spent")


def require_unspent(tree: Any) -> None:
    tensors = [] if torch.compiler.is_compiling() else tensors_of(tree)
    if tape := TAPE.get():
        tape.checked += map(_base, tensors)
    if any(map(is_spent, tensors)):
        raise PurerlError(
            "This state's replay was donated to jit, which has overwritten it. Go on from the "
            "state that came out, or keep a copy.deepcopy of the state from before the call."
        )


def _base(tensor: Tensor) -> Tensor:
    whole = debug_unwrap(tensor)
    return whole if whole._base is None else whole._base


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def in_stores(tree: Any) -> list[bool]:
    """For each leaf of the tree."""
    return [leaf is not False for leaf in tree_leaves(map_outside_stores(lambda _: False, tree))]


def map_outside_stores(function: Callable[..., Any], tree: Carry, *others: Any) -> Carry:
    """`tree_map` that leaves the first tree's stores as they are."""
    return optree.tree_map(  # type: ignore[return-value]
        lambda leaf, *rest: leaf if isinstance(leaf, Store) else function(leaf, *rest),
        tree,  # type: ignore[arg-type]
        *others,
        is_leaf=lambda node: isinstance(node, Store),
    )


def assign(tree: Any, new: Any) -> None:
    """Overwrite a tree's tensors with new values, which may be other tensors of that tree."""
    pairs: list[tuple[Tensor, Tensor]] = []
    tree_map(lambda old, value: pairs.append((old, value)), tree, new)
    pairs = [(old, value) for old, value in pairs if memory_of(old) != memory_of(value)]
    overwritten = {memory_of(old)[0] for old, _ in pairs}
    for old, value in [
        (old, v.clone() if memory_of(v)[0] in overwritten else v) for old, v in pairs
    ]:
        old.copy_(value)


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    whole = debug_unwrap(tensor)
    return whole.untyped_storage(), whole.storage_offset(), whole.shape, whole.stride()


def scan(
    body: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    xs: Any = None,
    length: int | None = None,
    *,
    count: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """`carry, y = body(carry, x)` for each `x` along the first axis of `xs`, or `length` times.

    Returns the last carry and the stacked `y`s. Under `jit` the body is compiled once. With
    `count`, a whole number as a tensor, only that many steps are taken and the other `y`s are zero;
    the body may then read a `Store` but not write to one. `reverse` goes from the last `x` to the
    first, and leaves each `y` in its `x`'s place.
    """
    lengths = {len(leaf) for leaf in tree_leaves(xs)} | ({length} if length is not None else set())
    if len(lengths) != 1 or not (length := lengths.pop()):
        raise ValueError("scan needs one length above 0: that of every leaf of xs, or `length`.")
    if odd := [leaf for leaf in tree_leaves(carry) if not isinstance(leaf, Tensor)]:
        raise TypeError(f"scan's carry holds only tensors. Use torch.tensor for {odd[0]!r}.")
    if TAPE.get() is not None and (length > 1 or count is not None):
        return _traced(body, carry, xs, length, count, reverse)
    taken, ys = length if count is None else int(_most(count, length)), []
    for index in range(max(1, taken)):  # One step shows what `y` is like.
        new, y = body(carry, tree_index(xs, -1 - index if reverse else index))
        if count is not None and (not taken or _vmaps(count)):
            new, y = _only_if(index < count, new, carry, y)
        _require_same_form(carry, new)
        if DONATED.get():  # The next step may overwrite a store in `y`.
            require_unspent(y)
            y = tree_map(lambda leaf: torch.as_tensor(leaf).clone(), y)
        carry = new
        ys.append(y)
    if len(ys) < length:
        ys += [tree_map(torch.zeros_like, ys[0])] * (length - len(ys))
    return carry, stack(ys[::-1] if reverse else ys)


def _traced(
    body: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    xs: Any,
    length: int,
    count: Tensor | None,
    reverse: bool,
) -> tuple[Carry, Any]:
    """The same loop as statements that overwrite their variables, for the tape to note once."""
    tape = TAPE.get()
    model: Any = max(tree_leaves((carry, xs, count)), key=_vmaps, default=None)

    def variable(leaf: Tensor) -> Tensor:
        if model is not None and _vmaps(leaf) < _vmaps(model):  # It may come to differ by member.
            leaf = model.new_zeros(leaf.shape, dtype=leaf.dtype).copy_(leaf)
        return leaf.clone(memory_format=torch.contiguous_format)

    given, stored, donated = tree_leaves(carry), in_stores(carry), copy.copy(DONATED.get())
    require_unspent(given)
    own, lent, checked = list(given), [], len(tape.checked)
    for k, leaf in enumerate(given):
        if stored[k] and donated and memory_of(leaf) in donated and _vmaps(leaf) == _vmaps(model):
            donated.remove(memory_of(leaf))  # If the carry holds it twice, the second is a copy.
            own[k] = leaf.detach()
            lent.append(k)
        elif not stored[k] or donated is not None:
            own[k] = variable(leaf)
    variables, columns = tree_replace(carry, own), list(itertools.compress(own, stored))
    most = None if count is None else _most(count, length)
    with tape.loop(length, most if most is None else debug_unwrap(most)) as index:
        at = length - 1 - index if reverse else index
        # A store that the body closes over must be the same at each step, so `put` copies it.
        with contextlib.nullcontext() if donated is None else donating(columns):
            new, y = body(variables, tree_map(lambda leaf: leaf[at][0], xs))
        require_unspent((new, y))
        _require_same_form(carry, new)
        if count is not None and _vmaps(count):
            new, y = _only_if(index[0] < count, new, variables, y)
        if _is_differentiated((new, y)):
            tape.obstacle = "it takes a gradient through a scan"

        def stacked(leaf: Tensor) -> Tensor:
            rows = tape.buffer(lambda: leaf.new_zeros(length, *leaf.shape), zeroed=most is not None)
            return rows.index_put_((at,), leaf[None])  # type: ignore[no-any-return]

        ys = tree_map(stacked, y)
        assign(variables, new)
    last, after = [x.detach() if is_spent(x) else x for x in own], tree_leaves(new)
    for k in lent:
        if is_spent(own[k]) or memory_of(own[k]) != memory_of(after[k]):
            last[k] = spend(given[k])
            # If the body also closes over it, its second step would read the new contents.
            require_unspent([x for x in tape.checked[checked:] if x is _base(given[k])])
        else:
            last[k] = given[k]
    return tree_replace(carry, last), ys


def thread_count() -> int:
    """How many calls `concurrently` can make at once."""
    return 1 if torch.compiler.is_compiling() or not (tape := TAPE.get()) else tape.threads


def concurrently(function: Callable[[Any], Any], inputs: list[Any]) -> list[Any]:
    """A pure function of each input, each on a core of its own. Only where `thread_count() > 1`."""
    tape, results = TAPE.get(), []
    with tape.block(Block(concurrent=True)):
        for each in inputs:
            with tape.block(Block()):
                results.append(function(each))
    return results


def _most(count: Tensor, length: int) -> Tensor:
    """The steps that a loop takes. Under `vmap`, those of its longest member."""
    return debug_unwrap(count).max().long().clamp(0, length)


def _only_if(due: Tensor, new: Any, old: Any, y: Any) -> tuple[Any, Any]:
    return select(due, new, old), select(due, y, tree_map(torch.zeros_like, y))


def _require_same_form(old: Any, new: Any) -> None:
    def check(before: Tensor, after: Tensor) -> None:
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise TypeError(
                f"scan's carry must keep its form, but a {before.dtype} {list(before.shape)} "
                f"became a {after.dtype} {list(after.shape)}."
            )

    tree_map(check, old, new)


def _vmaps(tensor: Tensor) -> int:
    """How many `vmap`s it differs within."""
    return debug_unwrap(tensor).dim() - tensor.dim()


def _is_differentiated(tree: Any) -> bool:
    return any(map(_has_gradient, tree_leaves(tree)))


def _has_gradient(tensor: Tensor) -> bool:
    """Each transform wraps a tensor once, and only `vmap`'s wrapper hides an axis."""
    inner = debug_unwrap(tensor, recurse=False)
    if inner is tensor:
        return tensor.requires_grad
    return inner.dim() == tensor.dim() or _has_gradient(inner)
