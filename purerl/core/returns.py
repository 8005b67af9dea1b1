"""Returns and advantages over a rollout. Time is axis 0; all other axes broadcast."""

import torch
from torch import Tensor


def discounted_sum(values: Tensor, decay: Tensor) -> Tensor:
    """Solve `y[t] = values[t] + decay[t] * y[t + 1]`, with `y[T] = 0`.

    Each pass doubles the number of steps that every entry has summed, so there are log2(T) passes
    where a loop would have T. values, decay: `[T, ...]`.
    """
    reach = 1
    while reach < len(values):
        values = values + decay * _ahead(values, reach)
        decay = decay * _ahead(decay, reach)
        reach *= 2
    return values


def _ahead(values: Tensor, steps: int) -> Tensor:
    return torch.cat([values[steps:], torch.zeros_like(values[:steps])])


def gae(
    *,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Tensor | float,
    gae_lambda: Tensor | float,
    valid: Tensor | None = None,
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016).

        delta[t]     = reward[t] + gamma * (1 - terminated[t]) * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * gae_lambda * (1 - ended[t]) * advantage[t + 1]

    Only termination stops the bootstrap; either ending stops the trace. `next_value` is the value
    of the true next observation, not of the one after a reset. The trace passes over steps that
    are not `valid`. All tensors, and the result: `[T, ...]`.
    """
    delta = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    decay = gamma * gae_lambda * (~(terminated | truncated)).to(delta.dtype)
    if valid is not None:
        delta, decay = torch.where(valid, delta, 0.0), torch.where(valid, decay, 1.0)
    return discounted_sum(delta, decay)


def n_step_returns(
    *,
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Tensor | float,
) -> Tensor:
    """Discounted rewards up to the end of the episode or rollout, plus the value from there.

    All tensors, and the result: `[T, ...]`.
    """
    last = torch.cat([truncated[:-1], torch.ones_like(truncated[:1])])
    bootstrap = torch.where(last & ~terminated, next_value, 0.0)
    decay = gamma * (~(terminated | last)).to(reward.dtype)
    return discounted_sum(reward + gamma * bootstrap, decay)


def running_returns(
    *, reward: Tensor, start: Tensor, valid: Tensor, gamma: Tensor | float, before: Tensor
) -> Tensor:
    """`y[t] = reward[t] + gamma * y[t - 1]` within each episode, whose size scales rewards.

    reward, start, valid: `[T, N]`; before: `[N]`, the last `y` of the previous rollout.
    """
    decay = torch.where(valid, gamma * (~start).to(reward.dtype), 1.0)
    values = torch.cat([before[None], torch.where(valid, reward, 0.0)])
    decay = torch.cat([decay[:1], decay])
    return discounted_sum(values.flip(0), decay.flip(0)).flip(0)[1:]
