"""`jit` and `vmap`, for any pure function of pytrees."""

import enum
import functools
import numbers
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.func import debug_unwrap

from purerl.compiler.loops import (
    DONATING,
    TAPE,
    donating,
    in_stores,
    is_spent,
    map_outside_stores,
    memory_of,
    require_unspent,
    spend,
    tensors_of,
)
from purerl.compiler.program import Mode, Outcome, Program, compile_programs
from purerl.core import trees
from purerl.core.errors import PurerlError
from purerl.core.trees import Tree, tree_leaves

CONSTANTS = numbers.Number, str, bytes, enum.Enum, np.generic, np.ndarray, torch.Size, torch.dtype


def vmap(function: Callable[..., Any], in_dims: Any = 0) -> Callable[..., Any]:
    """`torch.vmap`, for pytrees that may hold `None`. `in_dims`: an axis or `None` per argument."""

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        leaves, structure = optree.tree_flatten(arguments)  # type: ignore[var-annotated, arg-type]
        axes = in_dims if isinstance(in_dims, tuple | list) else [in_dims] * len(arguments)
        by_leaf = [axis for axis, x in zip(axes, arguments, strict=True) for _ in tree_leaves(x)]
        structures = []

        def for_one(*own: Any) -> list[Any]:
            results, form = optree.tree_flatten(function(*structure.unflatten(own)))
            structures.append(form)
            return results

        results = torch.vmap(for_one, tuple(by_leaf))(*leaves)
        return structures[0].unflatten(results)

    return mapped


def stack(members: Sequence[Tree]) -> Tree:
    """One tree whose leaves have a new first axis, as `vmap` takes it."""
    require_unspent(members)
    return trees.stack(members)


def jit(function: Callable[..., Any], compile: Mode = "auto") -> Callable[..., Any]:
    """Compile a pure function at its first call with each set of shapes.

    Arguments other than tensors and arrays are constants, and another value compiles again. Each
    `Store` in the arguments, such as a state's replay, is donated: it is written in place, so pass
    on the state that comes out. Using the old one's store is then an error. All else is copied.
    """
    variants: dict[Any, Compiled] = {}
    lock = threading.Lock()  # A variant has one set of buffers.

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        orders: list[Any] = []  # Structures are equal whatever the order of their dicts.
        arguments: Any = args, kwargs
        leaves, structure = optree.tree_flatten(
            arguments,
            lambda node: isinstance(node, dict) and bool(orders.extend(node)),  # type: ignore[func-returns-value]
        )
        if len(tensors := tensors_of(leaves)) < len(leaves):
            place = tensors[0].device if tensors else None
            leaves = [_from_array(leaf, place) for leaf in leaves]
            tensors = tensors_of(leaves)
        # Under another transform, that one must see the operations. `grad` wraps even new tensors.
        if DONATING.get() or not tensors or any(map(_is_transformed, [torch.empty(0), *tensors])):
            return function(*args, **kwargs)
        key = (structure, torch.is_grad_enabled(), *orders, *map(_signature, leaves))
        with lock:
            if (variant := variants.get(key)) is None:
                variant = variants[key] = Compiled(function, compile, structure.unflatten(leaves))
            return variant(tensors)

    return compiled


def _from_array(leaf: Any, device: torch.device | None) -> Any:
    return torch.as_tensor(leaf.copy(), device=device) if isinstance(leaf, np.ndarray) else leaf


def _is_transformed(tensor: Tensor) -> bool:
    return debug_unwrap(tensor) is not tensor or (tensor.requires_grad and torch.is_grad_enabled())


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    if type(leaf).__hash__ is None:
        raise PurerlError(f"jit takes tensors and constants, not a {type(leaf).__name__}.")
    return type(leaf), repr(leaf) if isinstance(leaf, float | np.floating) else leaf  # -0.0 == 0.0


class Compiled:
    """The function for one set of shapes, on tensors of its own and the latest donated ones."""

    def __init__(self, function: Callable[..., Any], mode: Mode, arguments: Any) -> None:
        """arguments: the positional and the named ones."""
        self.function, self.mode, self.threads = function, mode, torch.get_num_threads()
        self.leaves, self.structure = optree.tree_flatten(arguments)
        stored = zip(self.leaves, in_stores(arguments), strict=True)
        self.donated = [donated for leaf, donated in stored if isinstance(leaf, Tensor)]
        self.program = Program(self._procedure, tensors_of(map_outside_stores(_copy, arguments)))
        self.outcome: Outcome | None = None
        self.written: list[int] = []
        """The indices of the donated tensors that the function overwrites."""
        self.closed_over: list[Tensor] = []

    def __call__(self, tensors: list[Tensor]) -> Any:
        own, is_bound = self.program.tensors, self.outcome is not None
        is_first = not is_bound
        is_eager = is_bound and self.program.run == self.program.call_python
        may_write, lent = self.written or not is_bound, dict[int, Tensor]()
        for index, (tensor, donated) in enumerate(zip(tensors, self.donated, strict=True)):
            if not donated:  # Eagerly, autograd may have kept the last call's.
                own[index] = _copy(tensor) if is_eager else own[index].copy_(tensor)
                continue
            is_shared = (at := tensor.data_ptr()) in lent or tensor._base is not None
            if (is_shared and may_write) or not tensor.is_contiguous():
                require_unspent(tensor)
                own[index], is_bound = _copy(tensor), False
                continue
            lent[at] = tensor
            if not is_bound or at != own[index].data_ptr():
                own[index], is_bound = tensor.detach(), False
        require_unspent([*lent.values(), *self.closed_over])
        if not is_bound and not is_eager:
            self._compile()
        try:
            self.program.run()
        finally:
            found = list(tensors)
            for index in self.written:
                found[index] = spend(lent.get(own[index].data_ptr(), own[index]))
        if is_first and self.outcome and self.outcome.reason:  # Unless the call itself has failed.
            warnings.warn("jit runs by {}, as {}.".format(*self.outcome), stacklevel=3)
        found += [result.clone() for result in self.program.results]
        return self.form.unflatten(
            constant if source is None else found[source] for source, constant in self.sources
        )

    def _compile(self) -> None:
        self.outcome = compile_programs([self.program], self.mode, self.threads)
        compiler, reason = self.outcome
        if reason and compiler == "eager" and self.mode in (True, "torch"):
            self.outcome = None
            raise PurerlError(f"jit cannot compile, as {reason}.")

    def _procedure(self, *tensors: Tensor) -> list[Tensor]:
        stores = {i: tensor.detach() for i, tensor in enumerate(tensors) if self.donated[i]}
        given = (stores.get(index, tensor) for index, tensor in enumerate(tensors))
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        arguments: Any = self.structure.unflatten(leaves)
        args, kwargs = arguments
        try:
            with donating(list(stores.values())):
                results, self.form = optree.tree_flatten(self.function(*args, **kwargs))
        finally:
            self.written = [index for index, column in stores.items() if is_spent(column)]
        require_unspent(results)
        if tape := TAPE.get():
            self.closed_over = [*tape.constants.values()]
        if tape and any(map(_is_transformed, tensors_of(results))):
            self.mode, tape.obstacle = False, "it closes over a tensor that has a gradient"
        # An argument that comes out unchanged needs no copy. Only a tape can tell that it is.
        inputs = {
            (memory_of(tensor), tensor.dtype): index
            for index, tensor in enumerate(tensors)
            if self.donated[index] or (tape and not tape.has_written(tensor))
        }
        made: list[Tensor] = []
        self.sources: list[tuple[int | None, Any]] = []
        """Each result's index in the arguments and then the made tensors, or else its constant."""
        for result in results:
            if isinstance(result, CONSTANTS):
                self.sources.append((None, result))
            elif not isinstance(result, Tensor):
                raise PurerlError(
                    f"jit returns tensors and constants, not a {type(result).__name__}. Use a "
                    "NamedTuple or a dict."
                )
            elif (key := (memory_of(result), result.dtype)) in inputs and not result.is_conj():
                self.sources.append((inputs[key], None))
            else:
                self.sources.append((len(tensors) + len(made), None))
                made.append(result.clone(memory_format=torch.contiguous_format))
        return made


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().clone(memory_format=torch.contiguous_format)
