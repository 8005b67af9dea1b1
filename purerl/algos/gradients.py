"""The one gradient step, for algorithms, reward signals and cloning."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from purerl.compiler.loops import concurrently, thread_count
from purerl.core.optimizers import Optimizer, clip_by_global_norm, descend
from purerl.core.state import Batch, State
from purerl.core.trees import Params, Tree, ravel, subtrees, tree_leaves, tree_map, unravel

FEWEST_STEPS, FEWEST_MULTIPLICATIONS = 32, 1_000_000
"""In a shard's forward pass. Fewer would not pay for moving the weights between cores."""


def gradient_step(
    loss: Callable[..., tuple[Tensor, Tree]],
    state: State,
    optimizer: Optimizer,
    name: str,
    *,
    lr: Tensor | Mapping[str, Tensor],
    batch: Batch | None = None,
    keys: Iterable[str] | None = None,
    max_norm: Tensor | None = None,
    own_max_norms: Mapping[str, Tensor] | None = None,
) -> tuple[State, Tree]:
    """Differentiate, average over shards, clip and optimise, with `state.optimizer[name]`.

    `loss` maps all parameters to a scalar and a pytree, such as metrics, which is returned.
    Only the networks in `keys` move (by default, all), at one `lr` or at one for each. They are
    clipped together, except for those in `own_max_norms`.

    With `batch`, the loss also takes a shard of it, and each core may get one. The loss and each
    metric must then be a mean over the valid steps.
    """
    own = state.params if keys is None else subtrees(state.params, keys)
    differentiate = torch.func.grad(lambda own, *x: loss(state.params | own, *x), has_aux=True)
    gradients, aux = differentiate(own) if batch is None else _sharded(differentiate, own, batch)

    apart = {k: clip_by_global_norm(gradients.pop(k), n) for k, n in (own_max_norms or {}).items()}
    gradients = clip_by_global_norm(gradients, max_norm) | apart
    direction, moments = optimizer.update(gradients, state.optimizer[name])
    rates = lr if isinstance(lr, Mapping) else dict.fromkeys(own, lr)
    params = state.params | {key: descend(own[key], direction[key], rates[key]) for key in own}
    return state._replace(params=params, optimizer=state.optimizer | {name: moments}), aux


def _sharded(differentiate: Callable[[Params, Batch], Any], params: Params, batch: Batch) -> Any:
    steps, weights = batch.valid.numel(), sum(leaf.numel() for leaf in tree_leaves(params))
    worthwhile = min(steps // FEWEST_STEPS, steps * weights // FEWEST_MULTIPLICATIONS)
    count = min(thread_count(), batch.valid.shape[1], worthwhile)
    if count < 2:
        return differentiate(params, batch)

    def shard(index: int) -> Batch:
        """A copy, so that all shards share one compiled kernel."""
        memory = tree_map(lambda x: x.tensor_split(count)[index].clone(), batch.memory)
        own = tree_map(lambda x: x.tensor_split(count, 1)[index].clone(), timed)
        return own._replace(memory=memory)

    def weighted(own: Batch) -> Any:
        gradients, aux = differentiate(params, own)
        share = own.valid.sum() / total
        return tree_map(lambda leaf: share * leaf, (ravel(gradients), aux))

    timed, total = batch._replace(memory=None), batch.valid.sum().clamp(min=1)
    results = concurrently(weighted, [*map(shard, range(count))])
    gradient, aux = tree_map(lambda first, *rest: sum(rest, first), *results)
    return unravel(gradient, params), aux
