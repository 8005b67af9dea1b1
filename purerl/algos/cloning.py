"""Behavioural cloning: a supervised step of the actor towards demonstrations."""

import functools
from typing import Annotated

from torch import Tensor

from purerl.algos.demos import Demos
from purerl.algos.gradients import gradient_step
from purerl.core.actions import constant
from purerl.core.optimizers import Adam, AdamState
from purerl.core.settings import LOOP, NonNegative, Settings, Size
from purerl.core.state import Batch, Metrics, State
from purerl.core.statistics import masked_mean
from purerl.core.trees import Params, subtrees
from purerl.nets.networks import Networks

ADAM = Adam()
MOVED = ("actor", "trunk")


class Cloning(Settings):
    demos: Demos
    strength: NonNegative = 1.0
    """The step's rate, as a multiple of `algo.lr`."""
    steps: Annotated[Size | None, LOOP] = None
    """The strength falls to zero over this many environment steps. `None` keeps it."""
    batch_size: Size = 256

    def strength_at(self, env_steps: int) -> float:
        return self.strength * (max(0.0, 1 - env_steps / self.steps) if self.steps else 1.0)

    def init(self, params: Params) -> AdamState:
        return ADAM.init(subtrees(params, MOVED))

    def loss(
        self, params: Params, nets: Networks, state: State, demos: Batch
    ) -> tuple[Tensor, Metrics]:
        """Squared error of the continuous part in the environment's units, plus cross-entropy."""
        policy, size = nets.policy(params, nets.view(params, state, demos)), nets.spec.continuous
        errors = []
        if policy.continuous is not None:
            error = policy.continuous.mode() - demos.action[..., :size]
            errors.append((error * constant(nets.spec.half_range, error)).square().mean(-1))
        if policy.discrete is not None:
            errors.append(-policy.discrete.log_prob(demos.action[..., size:]))
        loss = masked_mean(sum(errors[1:], errors[0]), demos.valid)
        return loss, {"cloning/loss": loss}

    def update(
        self, nets: Networks, state: State, demos: Batch, lr: Tensor
    ) -> tuple[State, Metrics]:
        loss = functools.partial(self.loss, nets=nets, state=state, demos=demos)
        return gradient_step(loss, state, ADAM, "cloning", keys=MOVED, lr=lr)
