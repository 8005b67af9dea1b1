"""The user's own `nn.Module`, behind the same calls as the built-in ones."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from purerl.core.errors import PurerlError, first_line
from purerl.core.names import find_class, name_of
from purerl.core.spaces import nest
from purerl.core.spec import Spec
from purerl.core.state import Observation
from purerl.core.trees import stack, tree_map
from purerl.nets import purity
from purerl.nets.inputs import Inputs
from purerl.nets.modules import Weights, apply, holding, weights_of

PROBE_BATCH = 2


class UserModule(nn.Module):
    """Calls the user's module on a copy of one flat batch, nested as the observation space is."""

    def __init__(
        self, code: Any, spec: Spec, inputs: Inputs, outputs: int = 0, action_size: int = 0
    ) -> None:
        super().__init__()
        self.name, self.space, self.inputs = name_of(code), spec.observation_space, inputs
        build = find_class(code, nn.Module) if isinstance(code, str) else code
        arguments = (spec.action_space, outputs) if outputs else ()
        before = purity.python_generators()
        self.module: nn.Module = build(spec.observation_space, *arguments)
        self.drew_outside_torch = before != purity.python_generators()
        _keep_loose_tensors(self.module)
        fix = "Remove it, use LayerNorm, or call .eval() on it."
        purity.require_no_training_layers(self.name, self.module, fix)

        action = (torch.full((PROBE_BATCH, action_size), 0.5),) if action_size else ()
        example = (inputs.scaled(purity.random_observations(spec, PROBE_BATCH)), *action)
        self._example: tuple[Any, ...] = tree_map(torch.zeros_like, example)
        self.features = self._probe(outputs)
        # It may insist on a form of input that its space does not tell.
        with contextlib.suppress(Exception), torch.no_grad():
            self._with_weights(*weights_of(self.module), *example)
            self._example = example

    def forward(self, scaled: Observation, action: Tensor | None = None, *_: Any) -> Tensor:
        """As a whole network it is called as a `Tower` is, but has no memory."""
        leading = self.inputs.leading_shape(scaled)
        flat = [value.reshape(-1, *value.shape[len(leading) :]) for value in scaled]
        extra = () if action is None else (action.reshape(-1, action.shape[-1]),)
        return self._on_copies(flat, *extra).reshape(*leading, self.features)

    def require_pure(self, twin: "UserModule") -> None:
        """Refuse what would fail, or silently go wrong, in training. `twin` had other draws."""
        purity.refuse(self.name, self._first_effect or self._watched_call()[1])
        purity.require_repeatable(self.name, self.module, self._with_weights)
        weights = purity.moved_weights(self.module)
        if not purity.agree(twin._with_weights(*weights), self._with_weights(*weights)):
            raise PurerlError(
                f"{self.name} keeps random numbers outside its tensors, where they would neither "
                "follow the run's seed nor be saved. Keep them in a parameter or a buffer."
            )
        purity.require_gradient(self.name, self.module, self._with_weights, *self._example)

    def vmap_obstacle(self) -> str | None:
        """Why several copies of the module cannot run as one, if they cannot."""
        stacked = stack([(*weights_of(self.module), *self._example)] * 2)
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.vmap(self._with_weights)(*stacked)
                torch.vmap(self._with_weights)(*stacked[:2])  # Critics share their input.
        except Exception as error:
            return f"{self.name} cannot run under vmap ({first_line(error)})"
        return None

    @torch.no_grad()
    def survives_copying(self) -> bool:
        """Not if it holds a lock, say, or a closure that goes on calling the original's layers."""
        trained, frozen = purity.moved_weights(self.module)
        wanted = self._with_weights(trained, frozen)
        try:
            twin = holding(self.module, trained | frozen)
            return purity.agree(self._on_copies(*self._example, module=twin), wanted)
        except Exception:
            return False

    def _on_copies(self, scaled: Any, *action: Tensor, module: Any = None) -> Tensor:
        """The module may write into its input, which is the rollout's. Compiling drops the copy."""
        given = nest(self.space, map(torch.clone, scaled)), *map(torch.clone, action)
        with _unoptimized_scripts():
            return (self.module if module is None else module)(*given)  # type: ignore[no-any-return]

    def _with_weights(self, trained: Weights, frozen: Weights, *given: Any) -> Tensor:
        # A script module takes other weights only as a part of a plain one.
        parent = _Parent([self.module])
        own, fixed = ({f"0.{key}": value for key, value in w.items()} for w in (trained, frozen))
        return self._on_copies(
            *(given or self._example), module=lambda *copies: apply(parent, own, fixed, *copies)[0]
        )

    @torch.no_grad()
    def _watched_call(self) -> tuple[Any, str | None]:
        return purity.watching(self.module, lambda: self._on_copies(*self._example))

    @torch.no_grad()
    def _probe(self, outputs: int) -> int:
        """Call the module once, to make its lazy weights and to learn its width.

        Loading a run comes through here too, so a stricter check belongs in `require_pure`.
        """
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            self._on_copies(*self._example)
        before = [torch.get_rng_state(), *map(torch.clone, self.module.buffers())]
        result, self._first_effect = self._watched_call()
        if not all(map(torch.equal, before, [torch.get_rng_state(), *self.module.buffers()])):
            purity.refuse(self.name, self._first_effect)
        shape = tuple(result.shape) if isinstance(result, Tensor) else ()
        if len(shape) != 2 or shape[0] != PROBE_BATCH or outputs not in (0, shape[1]):
            raise PurerlError(
                f"{self.name} must return a tensor of shape [batch, {outputs or 'features'}], but "
                f"for a batch of {PROBE_BATCH} it returned {list(shape) or type(result).__name__}."
            )
        return int(shape[1])


def _unoptimized_scripts() -> contextlib.AbstractContextManager[None]:
    """Once it has seen a few calls, TorchScript's optimiser hides operations from torch.func."""
    if torch.compiler.is_dynamo_compiling():
        return contextlib.nullcontext()
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


class _Parent(nn.ModuleList):
    def forward(self, *given: Any) -> Any:
        return self[0](*given)


def _keep_loose_tensors(module: nn.Module) -> None:
    """Turn plain tensor attributes into buffers, so that they are saved with the weights."""
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if isinstance(value, Tensor) and not value.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, value)
