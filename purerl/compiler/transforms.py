"""`jit` and `vmap`, for any pure function of pytrees."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.func import debug_unwrap

from purerl.compiler.loops import DONATING, map_outside_stores, memory_of
from purerl.compiler.program import Mode, Outcome, Program, compile_programs, threads_for
from purerl.core.errors import PurerlError
from purerl.core.trees import tree_leaves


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


def jit(function: Callable[..., Any], compile: Mode = "auto") -> Callable[..., Any]:
    """Compile a pure function at its first call with each set of shapes.

    Arguments other than tensors and arrays are constants, and another value compiles again. Each
    `Store` in the arguments, such as a state's replay, is donated: it is written in place, so pass
    on the state that comes out, and do not use the old one's store again. All else is copied.
    """
    variants: dict[Any, Compiled] = {}

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = optree.tree_flatten((args, kwargs))  # type: ignore[var-annotated, arg-type]
        leaves = [torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # Under another transform, that one must see the operations.
        if DONATING.get() or not tensors or any(map(_is_transformed, tensors)):
            return function(*args, **kwargs)
        key = (structure, *map(_signature, leaves))
        if (variant := variants.get(key)) is None:
            variant = variants[key] = Compiled(function, compile, structure.unflatten(leaves))
        return variant(tensors)

    return compiled


def _is_transformed(tensor: Tensor) -> bool:
    return debug_unwrap(tensor) is not tensor or (tensor.requires_grad and torch.is_grad_enabled())


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    if type(leaf).__hash__ is None:
        raise PurerlError(f"jit takes tensors and constants, not a {type(leaf).__name__}.")
    return type(leaf), leaf


class Compiled:
    """The function for one set of shapes, on tensors of its own and the latest donated ones."""

    def __init__(
        self, function: Callable[..., Any], mode: Mode, arguments: Any, threads: int = 0
    ) -> None:
        """arguments: the positional and the named ones. Without `threads`, the work decides."""
        self.function, self.mode, self.threads = function, mode, threads
        self.leaves, self.structure = optree.tree_flatten(arguments)
        own, given = _tensors(map_outside_stores(_copy, arguments)), _tensors(arguments)
        self.donated = [mine is theirs for mine, theirs in zip(own, given, strict=True)]
        self.program = Program(self._procedure, own)
        self.outcome: Outcome | None = None

    def __call__(self, tensors: list[Tensor]) -> Any:
        own, is_bound = self.program.tensors, self.outcome is not None
        for index, (tensor, donated) in enumerate(zip(tensors, self.donated, strict=True)):
            if not donated:
                own[index].copy_(tensor)
            elif tensor is not own[index] or not is_bound:
                own[index], is_bound = tensor.contiguous(), False
        if not is_bound:
            self._compile()
        before = torch.get_num_threads()
        torch.set_num_threads(min(before, self.threads))
        try:
            self.program.run()
        finally:
            torch.set_num_threads(before)
        given = [own[i] if self.donated[i] else tensor for i, tensor in enumerate(tensors)]
        found = given + [result.clone() for result in self.program.results]
        return self.form.unflatten(
            constant if source is None else found[source] for source, constant in self.sources
        )

    def _compile(self) -> None:
        if not self.threads:
            self.threads = torch.get_num_threads()
            with contextlib.suppress(Exception):  # Compiling says why it cannot be traced.
                if self.mode is not False:
                    self.threads = threads_for(self.program.trace(), self.threads)
        first = self.outcome is None
        self.outcome = compile_programs([self.program], self.mode, self.threads)
        compiler, reason = self.outcome
        if reason and compiler == "eager" and self.mode in (True, "torch"):
            self.outcome = None
            raise PurerlError(f"jit cannot compile, as {reason}.")
        if reason and first:
            warnings.warn(f"jit runs by {compiler}, as {reason}.", stacklevel=4)

    def _procedure(self, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        arguments: Any = self.structure.unflatten(leaves)
        args, kwargs = arguments
        results, self.form = optree.tree_flatten(self.function(*args, **kwargs))
        inputs = {memory_of(tensor): index for index, tensor in enumerate(tensors)}
        made: list[Tensor] = []
        self.sources: list[tuple[int | None, Any]] = []
        """Each result's index in the arguments and then the made tensors, or else its constant."""
        for result in results:
            if not isinstance(result, Tensor):
                self.sources.append((None, result))
            elif memory_of(result) in inputs:
                self.sources.append((inputs[memory_of(result)], None))
            else:
                self.sources.append((len(tensors) + len(made), None))
                made.append(_copy(result))
        return made


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().clone(memory_format=torch.contiguous_format)
