"""The one gradient step, for algorithms, reward signals and cloning."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from purerl.core.optimizers import Optimizer, clip_by_global_norm, descend
from purerl.core.state import State
from purerl.core.trees import Params, Tree, subtrees


def gradient_step(
    loss: Callable[[Params], tuple[Tensor, Tree]],
    state: State,
    optimizer: Optimizer,
    name: str,
    *,
    lr: Tensor | Mapping[str, Tensor],
    keys: Iterable[str] | None = None,
    max_norm: Tensor | None = None,
    own_max_norms: Mapping[str, Tensor] | None = None,
) -> tuple[State, Tree]:
    """Differentiate, clip and optimise, with the moments in `state.optimizer[name]`.

    `loss` maps all parameters to a scalar and a pytree, such as metrics, which is returned.
    Only the networks in `keys` move (by default, all), at one `lr` or at one for each. They are
    clipped together, except for those in `own_max_norms`.
    """
    own = state.params if keys is None else subtrees(state.params, keys)
    gradients, aux = torch.func.grad(lambda moved: loss(state.params | moved), has_aux=True)(own)

    apart = {k: clip_by_global_norm(gradients.pop(k), n) for k, n in (own_max_norms or {}).items()}
    gradients = clip_by_global_norm(gradients, max_norm) | apart
    direction, moments = optimizer.update(gradients, state.optimizer[name])
    rates = lr if isinstance(lr, Mapping) else dict.fromkeys(own, lr)
    params = state.params | {key: descend(own[key], direction[key], rates[key]) for key in own}
    return state._replace(params=params, optimizer=state.optimizer | {name: moments}), aux
