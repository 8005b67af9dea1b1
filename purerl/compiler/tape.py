"""Tracing: noting each operation while a procedure really runs, once, and each loop's body once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from purerl.compiler.graph import Block, Graph, Operation, Value
from purerl.compiler.loops import tensors_of
from purerl.core.trees import tree_leaves, tree_map

aten = torch.ops.aten
OBSTACLES = {
    torch.Tag.data_dependent_output: "it turns a tensor into a Python number",
    torch.Tag.dynamic_output_shape: "a shape depends on a tensor's values",
    torch.Tag.nondeterministic_seeded: "it draws random numbers",
}
LEAVING_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
LEAVING_TORCH |= {Tensor.__float__, Tensor.__index__}  # As `torch.Tensor([x])` calls them.
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}


class UntraceableError(Exception):
    pass


class Tape(TorchDispatchMode):
    """The trace changes none of the inputs: a write to one is noted, and not carried out."""

    def __init__(self, tensors: Sequence[Tensor], threads: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.threads = threads
        self.obstacle: str | None = None
        self.checked: list[Tensor] = []
        """Each tensor that `require_unspent` has let pass."""
        self._values: dict[Any, Value] = {}
        self._computed: set[StorageWeakRef] = set()
        self._blocks, self._paused = [Block()], False
        self.constants: dict[Value, Tensor] = {}
        self._inputs = [self._values.setdefault(_place(x), _describe(x)) for x in tensors]
        self._outside, self._overwritten = set(self._inputs), set[Value]()

    def record(self, procedure: Callable[[], Sequence[Tensor]]) -> Graph:
        try:
            with _Watch(self), self:
                results = [x.clone() if self._value(x).base else x for x in procedure()]
            values = [self._value(result) for result in results]
        finally:
            if self.obstacle:  # It is also the cause of any error that followed it.
                raise UntraceableError(self.obstacle)
        return Graph(self._blocks[0], self._inputs, self.constants, values)

    @contextlib.contextmanager
    def loop(self, length: int, count: Tensor | None) -> Iterator[Tensor]:
        """What runs inside is the body. Yields the iteration's index, as `[1]`."""
        with self.block(Block(length, None if count is None else self._value(count))):
            yield (index := self.buffer(self._first_index, zeroed=True))
            index.add_(1)

    @contextlib.contextmanager
    def block(self, block: Block) -> Iterator[None]:
        self._blocks[-1].steps.append(block)
        self._blocks.append(block)
        yield
        self._blocks.pop()

    def buffer(self, make: Callable[[], Tensor], *, zeroed: bool) -> Tensor:
        """Memory that lasts through the innermost loop, and is `zeroed` before each run of it."""
        self._paused = True
        tensor = make()
        whole = torch.func.debug_unwrap(tensor)
        self._paused = False
        value = self._values[_place(whole)] = _describe(whole)
        if zeroed:
            outer = self._blocks[-2]
            zero = Operation(aten.zero_.default, (value,), {}, [value], [value], outer)
            outer.steps.insert(-1, zero)
        return tensor

    def has_written(self, tensor: Tensor) -> bool:
        return self._value(tensor) in self._overwritten

    def _first_index(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int64, device=self._inputs[0].device)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # A literal, which the procedure may go on to change.
            op = aten.clone.default
        self._check(op, args)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        written = _written(op, args, kwargs)
        operation = Operation(
            op,
            *tree_map(lambda x: self._value(x) if isinstance(x, Tensor) else x, (args, kwargs)),
            [self._value(x) for x in tensors],
            [self._value(x) for x in written],
            self._blocks[-1],
        )
        if torch.Tag.inplace_view in op.tags:  # It changes a tensor's shape, and not its memory.
            operation.target, operation.writes = _as_view(op), []
        self._blocks[-1].steps.append(operation)
        if outside := self._outside.intersection(value.root() for value in operation.writes):
            self._overwritten |= outside
            if op is aten.native_batch_norm.default:
                self.obstacle = "its batch norm changes an argument"
            else:
                return written[0] if op._schema.returns else None
        result = op(*args, **kwargs)
        operation.returns_many = isinstance(result, list | tuple)
        bases = {_place(x)[0]: value for x, value in zip(tensors, operation.reads, strict=True)}
        for part in result if operation.returns_many else [result]:
            value = None
            if isinstance(part, Tensor) and (part.is_conj() or part.is_neg()):
                self.obstacle = "it takes a complex conjugate, which is only a flag on a view"
            if isinstance(part, Tensor) and (place := _place(part)) not in self._values:
                value = self._values[place] = _describe(part)
                value.maker, value.base = operation, bases.get(place[0])
                if value.base is None:
                    self._computed.add(place[0])
            operation.results.append(value)
        return result

    def _check(self, op: Any, args: Any) -> None:
        by_number = op is aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        # Attention is tagged as random for its dropout, which is off by default.
        if not by_number and "attention" not in op.name():
            self.obstacle = next((OBSTACLES[t] for t in op.tags if t in OBSTACLES), self.obstacle)
        if op is aten.as_strided.default and self._value(args[0]).root().maker:
            self.obstacle = "it relies on strides, which a compiler may change"

    def _value(self, tensor: Tensor) -> Value:
        if (place := _place(tensor)) not in self._values:
            if place[0] in self._computed:
                self.obstacle = (
                    "it reaches a tensor's memory by other means than torch's operations"
                )
            self._values[place] = _describe(tensor)
            self.constants[self._values[place]] = tensor
            self._outside.add(self._values[place])
        return self._values[place]


class _Watch(TorchFunctionMode):
    """For what never reaches the dispatcher."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in LEAVING_TORCH:
            self.tape.obstacle = "it takes a tensor's values out of torch"
        data = (*args, *(kwargs or {}).values()) if function in FROM_DATA else ()
        if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
            data = args[1]
        if tensors_of([each for each in data if isinstance(each, list | tuple)]):
            self.tape.obstacle = "it makes a tensor from a list of tensors, without torch.stack"
        if function is Tensor.__deepcopy__:
            return args[0].clone()
        if function is torch.nn.functional.one_hot:
            function = _one_hot
        return function(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the values to check their range."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor[..., None] == torch.arange(count, device=tensor.device)).long()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    """Tensors that show the same memory in the same way are one value."""
    strides = [s if size > 1 else 0 for size, s in zip(tensor.shape, tensor.stride(), strict=True)]
    storage = StorageWeakRef(tensor.untyped_storage())
    return storage, tensor.shape, tuple(strides), tensor.storage_offset(), tensor.dtype


def _describe(tensor: Tensor) -> Value:
    return Value(tuple(tensor.shape), tensor.stride(), tensor.dtype, str(tensor.device))


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if op is aten.native_batch_norm.default and args[5]:  # Its schema does not say so.
        return tree_leaves(args[3:5])
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    changed = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tree_leaves([given.get(name) for name in changed])


def _as_view(op: Any) -> Any:
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(aten, name.removesuffix("_")), overload, aten.transpose.int)
