"""Checks that a user's module is a function of its input and weights, and has a gradient.

Compiling runs a module's Python once, so whatever else it depends on would silently be frozen.
"""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purerl.core.errors import PurerlError, first_line
from purerl.core.spec import Spec
from purerl.core.state import Observation
from purerl.core.trees import tree_leaves
from purerl.nets.modules import Weights, weights_of

UNREPEATABLE = {"torch.nn.modules.batchnorm", "torch.nn.modules.dropout"}
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
REPEATS = range(4)
DRAWS = "draws random numbers when it is called"
LATER_COUNTS = (1, 1_001, 1_000_000_007)
Call = Callable[[Weights, Weights], Tensor]
"""A module's output on a fixed input, from its trained and its frozen weights."""


def random_observations(spec: Spec, *leading: int) -> Observation:
    """Within the space, and moderate: zeros or saturation would hide noise."""
    rng, arrays = np.random.default_rng(0), spec.observation_arrays(*leading)
    for field, array in zip(spec.fields, arrays, strict=True):
        if field.choices:
            counts = np.reshape(field.choices, field.shape)
            array[:] = field.start + rng.integers(counts, size=array.shape)
        else:
            low, high = field.space.low.astype(float), field.space.high.astype(float)
            values = rng.uniform(np.clip(-2, low, high), np.clip(2, low, high), array.shape)
            array[:] = values if array.dtype.kind == "f" else values.round()
    return tuple(map(torch.from_numpy, arrays))


def moved_weights(module: nn.Module) -> tuple[Weights, Weights]:
    """As after some training. A weight that starts at zero would hide what it multiplies."""
    generator, (trained, frozen) = torch.Generator().manual_seed(0), weights_of(module)
    for weight in trained.values():
        weight += 0.02 * torch.randn(weight.shape, generator=generator)
    return trained, frozen


def agree(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-5, atol=1e-8, equal_nan=True)


def python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def require_no_training_layers(name: str, module: nn.Module, fix: str) -> None:
    for path, layer in module.named_modules():
        kind, homes = type(layer).__name__, {base.__module__ for base in type(layer).__mro__}
        if homes & UNREPEATABLE and layer.training and getattr(layer, "p", 1):
            raise PurerlError(
                f"{name} holds {kind} ({path}) in training mode, so acting and learning "
                f"would see different policies. {fix}"
            )


def watching(module: nn.Module, call: Callable[[], Any]) -> tuple[Any, str | None]:
    """The result of a call, and what it changed of the generators or the module's buffers."""
    generators, (_, before) = _generator_states(module), weights_of(module)
    result = call()
    drew = generators != _generator_states(module)
    return result, DRAWS if drew else _changed_buffer(before, weights_of(module)[1])


def refuse(name: str, fault: str | None) -> None:
    if fault:
        raise PurerlError(
            f"{name} {fault}. Make its forward a function of its input and weights alone."
        )


@torch.no_grad()
def require_repeatable(name: str, module: nn.Module, call: Call) -> None:
    (trained, frozen), (_, buffers) = moved_weights(module), weights_of(module)
    first = call(trained, frozen).clone()
    counts = _numbers(module)
    outputs, fault = watching(module, lambda: [call(trained, frozen).clone() for _ in REPEATS])
    refuse(name, fault or _changed_buffer(buffers, frozen))
    if not all(agree(first, output) for output in outputs):
        refuse(name, "draws random numbers or keeps state: the same input gave different outputs")
    for (layer, key), count in _numbers(module).items():
        # Counting calls is harmless, unless the output comes to depend on the count.
        for later in LATER_COUNTS if count != counts.get((layer, key), count) else ():
            setattr(layer, key, count + later)
            if not agree(first, call(trained, frozen)):
                refuse(name, f"keeps state: its output depends on {key}, which each call changes")
            setattr(layer, key, count)


def _changed_buffer(before: Weights, after: Weights) -> str | None:
    for key, value in after.items():
        if key not in before or not torch.equal(before[key], value):
            return f"changes its own buffers ({key}) when it is called, as spectral_norm does"
    return None


def _numbers(module: nn.Module) -> dict[tuple[nn.Module, str], float]:
    return {
        (layer, key): value
        for layer in module.modules()
        for key, value in vars(layer).items()
        if type(value) in (int, float) and value == value
    }


def _generator_states(module: nn.Module) -> list[bytes]:
    """The global generators, and those that the module or its file holds."""
    found: list[Any] = [torch.default_generator]
    for layer in module.modules():
        file = getattr(vars(type(layer)).get("forward"), "__globals__", {})
        held = (*vars(layer).values(), *vars(type(layer)).values(), *file.values())
        found += [each for each in held if issubclass(type(each), GENERATORS)]
    return [python_generators()] + [
        each.get_state().numpy().tobytes() if type(each) is torch.Generator else pickle.dumps(each)
        for each in found
        if type(each) is not random.SystemRandom  # It has no state.
    ]


def require_gradient(name: str, module: nn.Module, call: Any, seen: Any, *action: Tensor) -> None:
    """`call` takes the weights, an observation and any action, which needs a gradient too.

    No backward pass runs here: where torch knows of a GPU, forks could take none after it.
    """
    (trained, frozen), more = weights_of(module), tuple(map(torch.clone, action))
    try:
        torch.func.vjp(lambda own, rest: call(own, frozen, seen, *rest), trained, more)
        leaves = [leaf.requires_grad_() for leaf in tree_leaves((trained, more))]
        with torch.enable_grad(), _Conversions() as conversions:
            reached = _leaves_behind(call(trained, frozen, seen, *more))
    except Exception as error:
        raise PurerlError(
            f"torch.func cannot take the gradient of {name} ({first_line(error)}). In forward, "
            "use torch's own operations and not .numpy(), and do not overwrite a tensor that a "
            "layer has read."
        ) from error
    if bypassed := [key for key, own in module.named_parameters() if id(own) in reached]:
        raise PurerlError(
            f"{name} reaches {bypassed[0]} through a reference of its own, such as a list, so it "
            "would never see the trained value. Read it as an attribute in forward."
        )
    if conversions.seen and not reached.issuperset(map(id, leaves)):
        raise PurerlError(
            f"{name} turns a tensor into Python or NumPy values, which cuts off the gradient. "
            "Use torch's operations."
        )


class _Conversions(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        return func(*args, **(kwargs or {}))


def _leaves_behind(output: Tensor) -> set[int]:
    """The ids of the tensors that a backward pass would reach. It raises where that would."""
    nodes: set[Any] = set()
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            for key in dir(node):
                if key.startswith("_saved_"):  # Reading one checks that it was not overwritten.
                    getattr(node, key)
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}
