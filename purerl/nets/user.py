"""The user's own `nn.Module`, behind the same calls as the built-in ones."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from purerl.core.errors import PurerlError, first_line
from purerl.core.names import find_class, name_of
from purerl.core.spaces import nest
from purerl.core.spec import Spec
from purerl.core.state import Observation
from purerl.core.trees import tree_stack
from purerl.nets.inputs import Inputs
from purerl.nets.modules import apply, weights_of

PROBE_BATCH = 2
UNREPEATABLE = {"torch.nn.modules.batchnorm", "torch.nn.modules.dropout"}


class UserModule(nn.Module):
    """Calls the user's module on one flat batch, nested as the observation space is."""

    def __init__(
        self,
        code: Any,
        spec: Spec,
        inputs: Inputs,
        outputs: int | None = None,
        action_size: int = 0,
    ) -> None:
        super().__init__()
        self.name, self.space, self.inputs = name_of(code), spec.observation_space, inputs
        build = find_class(code, nn.Module) if isinstance(code, str) else code
        arguments = () if outputs is None else (spec.action_space, outputs)
        self.module: nn.Module = build(spec.observation_space, *arguments)
        _keep_loose_tensors(self.module)
        self._refuse_unrepeatable_layers()

        raw = tuple(map(torch.from_numpy, spec.observation_arrays(PROBE_BATCH)))
        zeros = tuple(map(torch.zeros_like, inputs.scaled(raw, (None,) * len(raw))))
        action = (torch.zeros(PROBE_BATCH, action_size),) if action_size else ()
        self._example = (nest(self.space, zeros), *action)
        self.features = self._probe(*self._example, outputs=outputs)

    def forward(self, scaled: Observation, action: Tensor | None = None) -> Tensor:
        leading = self.inputs.leading_shape(scaled)
        flat = [value.reshape(-1, *value.shape[len(leading) :]) for value in scaled]
        extra = () if action is None else (action.reshape(-1, action.shape[-1]),)
        result: Tensor = self.module(nest(self.space, flat), *extra)
        return result.reshape(*leading, self.features)

    def vmap_obstacle(self) -> str | None:
        """Why several copies of the module cannot run as one, if they cannot."""
        stacked = tree_stack([(*weights_of(self.module), self._example)] * 2)
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.vmap(
                    lambda trained, frozen, given: apply(self.module, trained, frozen, *given)
                )(*stacked)
        except Exception as error:
            return f"{self.name} cannot run under vmap ({first_line(error)})"
        return None

    def _refuse_unrepeatable_layers(self) -> None:
        for path, layer in self.module.named_modules():
            kind, homes = type(layer).__name__, {base.__module__ for base in type(layer).__mro__}
            if layer.training and homes & UNREPEATABLE and getattr(layer, "p", 1):
                raise PurerlError(
                    f"{self.name} holds {kind} ({path}) in training mode, so acting and learning "
                    "would see different policies. Remove it, use LayerNorm, or call .eval() on it."
                )

    def _probe(self, *arguments: Any, outputs: int | None) -> int:
        """Call the module once, to learn its width and that it is a function of its input."""
        with torch.no_grad():
            if any(map(nn.parameter.is_lazy, self.module.parameters())):
                self.module(*arguments)
            before = [torch.get_rng_state(), *map(torch.clone, self.module.buffers())]
            result = self.module(*arguments)
        if not all(map(torch.equal, before, [torch.get_rng_state(), *self.module.buffers()])):
            raise PurerlError(
                f"{self.name} draws random numbers or changes its own buffers when it is called. "
                "Make its forward a function of its input and weights alone."
            )
        shape = tuple(getattr(result, "shape", ()))
        if len(shape) != 2 or shape[0] != PROBE_BATCH or outputs not in (None, shape[1]):
            raise PurerlError(
                f"{self.name} must return a tensor of shape [batch, {outputs or 'features'}], but "
                f"for a batch of {PROBE_BATCH} it returned {list(shape) or type(result).__name__}."
            )
        return int(shape[1])


def _keep_loose_tensors(module: nn.Module) -> None:
    """Turn plain tensor attributes into buffers, so that they are saved with the weights."""
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if isinstance(value, Tensor) and not value.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, value)
