"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions.

Discrete branches take exact expectations (Christodoulou 2019). With more critics, a random subset
of them in the target, layer norm and several updates a step, this is REDQ (Chen et al. 2021).
"""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from purerl.algos.base import OffPolicy
from purerl.algos.gradients import gradient_step
from purerl.core.actions import one_hot, require_bounds
from purerl.core.distributions import ActionDistribution
from purerl.core.noise import Draw
from purerl.core.optimizers import Adam
from purerl.core.settings import INITIAL, NUMBER, Fraction, OptionalNumber, OptionalSchedule, Size
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.core.statistics import masked_mean
from purerl.core.trees import Params, polyak, subtrees
from purerl.nets.config import Heads
from purerl.nets.networks import Networks, View

ADAM = Adam()
VALUE_SAMPLES = 32
GROUPS = {"critic": ("critic", "trunk"), "actor": ("actor",), "alpha": ("log_alpha",)}
"""What each optimiser moves. A shared trunk learns from the critics alone."""


class Proposal(NamedTuple):
    """What a policy would do: a sample of the continuous part, and the odds of each choice."""

    continuous: Tensor | None
    choices: Tensor | None
    entropies: Tensor
    """`[..., parts]`: the continuous part's estimate, and then each branch's exact entropy."""


def propose(policy: ActionDistribution, noise: Tensor | None) -> Proposal:
    continuous, choices, entropies = None, None, []
    if policy.continuous is not None and noise is not None:
        continuous = policy.continuous.sample(noise)
        entropies.append(-policy.continuous.noise_log_prob(noise)[..., None])
    if policy.discrete is not None:
        choices = policy.discrete.probabilities()
        entropies.append(policy.discrete.branch_entropies())
    return Proposal(continuous, choices, torch.cat(entropies, -1))


class SAC(OffPolicy):
    short_name: ClassVar[str] = "sac"

    tau: Fraction = 0.005
    num_critics: Size = 2
    target_critics: Size | None = None
    """How many critics, drawn at random, enter the target's minimum. `None` takes all."""
    critic_layer_norm: bool = False
    critic_loss: Literal["mse", "huber"] = "mse"
    alpha: Annotated[float, Field(gt=0), NUMBER, INITIAL] = 1.0
    """The temperature to start from."""
    learn_alpha: bool = True
    continuous_entropy: Annotated[float, NUMBER] = -1.0
    """Target entropy per continuous component."""
    discrete_entropy: Fraction = 0.2
    """Target entropy of a branch, as a share of ln(allowed choices)."""
    critic_lr: OptionalNumber = None
    critic_lr_schedule: OptionalSchedule = None
    alpha_lr: OptionalNumber = None
    alpha_lr_schedule: OptionalSchedule = None
    max_grad_norm: OptionalNumber = None

    @model_validator(mode="after")
    def _check_subset(self) -> Self:
        if (self.target_critics or 0) > self.num_critics:
            raise ValueError(f"target_critics must be at most num_critics ({self.num_critics}).")
        return self

    def heads(self, spec: Spec) -> Heads:
        require_bounds(spec, "SAC")
        return Heads(
            hidden=(256, 256),
            activation="relu",
            squashed=True,
            state_dependent_std=True,
            q_critics=self.num_critics,
            critic_layer_norm=self.critic_layer_norm,
        )

    def init(self, nets: Networks, state: State) -> State:
        parts = bool(nets.spec.continuous) + len(nets.spec.branches)
        params = state.params | {"log_alpha": torch.full((parts,), math.log(self.alpha))}
        optimizer = {name: ADAM.init(subtrees(params, keys)) for name, keys in GROUPS.items()}
        target = subtrees(params, GROUPS["critic"])
        return state._replace(params=params, target=target, optimizer=optimizer)

    def not_inherited(self) -> set[str]:
        return {"log_alpha"} if "alpha" in self.model_fields_set else set()

    def noise(self, spec: Spec, time: int, sequences: int) -> dict[str, Draw]:
        sample = Draw("normal", (time, sequences, spec.continuous))
        draws = {"action": sample, "next_action": sample} if spec.continuous else {}
        subset = {"critics": Draw("uniform", (self.num_critics,))} if self.target_critics else {}
        return draws | subset

    def update(
        self, nets: Networks, state: State, batch: Batch, noise: dict[str, Any], numbers: Numbers
    ) -> tuple[State, Metrics]:
        def step(group: str, loss: Any, state: State, *given: Any) -> Any:
            return gradient_step(
                lambda params: loss(params, state, numbers, *given),
                state,
                ADAM,
                group,
                keys=GROUPS[group],
                lr=numbers.get(f"{group}_lr", numbers["lr"]),
                max_norm=numbers.get("max_grad_norm"),
            )

        target = self.soft_target(nets, state, batch, noise, numbers)
        state, critic = step("critic", self.q_loss, state, nets, batch, target)
        state, actor = step("actor", self.actor_loss, state, nets, batch, noise)
        surplus = actor.pop("surplus")
        if self.learn_alpha:
            state, _ = step("alpha", self.alpha_loss, state, surplus)
        online = subtrees(state.params, GROUPS["critic"])
        lagging = polyak(target=state.target, online=online, tau=numbers["tau"])
        state = state._replace(target=lagging)
        return state, critic | actor | {"alpha": state.params["log_alpha"].exp().mean()}

    def soft_target(
        self, nets: Networks, state: State, batch: Batch, noise: dict[str, Any], numbers: Numbers
    ) -> Tensor:
        """`r + gamma * (1 - terminated) * (min Q_target(s', a') - alpha * log pi(a' | s'))`."""
        lagging = state.params | state.target
        after = nets.next_view(lagging, state, batch)
        policy_view = nets.next_view(state.params, state, batch) if nets.shared else after
        action = propose(nets.policy(state.params, policy_view), noise.get("next_action"))
        q = nets.q_values(lagging, after, action.continuous, action.choices)
        if self.target_critics:
            q = q[noise["critics"].topk(self.target_critics).indices]

        # The streams' strengths weigh these shares back to exactly one entropy term.
        share = 1 / numbers["strengths"].sum().clamp(min=1e-6)
        bonus = (state.params["log_alpha"].exp() * action.entropies).sum(-1, keepdim=True)
        next_value = q.amin(0) + share * bonus
        return batch.reward + numbers["gammas"] * torch.where(batch.terminated, 0.0, next_value)

    def q_loss(
        self,
        params: Params,
        state: State,
        numbers: Numbers,
        nets: Networks,
        batch: Batch,
        target: Tensor,
    ) -> tuple[Tensor, Metrics]:
        """`(Q(s, a) - target)^2 / 2`, summed over the critics."""
        size, branches = nets.spec.continuous, nets.spec.branches
        continuous = batch.action[..., :size] if size else None
        choices = one_hot(batch.action[..., size:], branches) if branches else None
        q = nets.q_values(params, nets.view(params, state, batch), continuous, choices)
        error = q - target
        within = error.clamp(-1, 1) if self.critic_loss == "huber" else error
        losses = within * (error - 0.5 * within) * (numbers["strengths"] != 0)
        loss = masked_mean(losses.sum((0, -1)), batch.valid)
        return loss, {"critic_loss": loss, "q": masked_mean(q[..., 0].mean(0), batch.valid)}

    def actor_loss(
        self,
        params: Params,
        state: State,
        numbers: Numbers,
        nets: Networks,
        batch: Batch,
        noise: dict[str, Any],
    ) -> tuple[Tensor, Metrics]:
        """`alpha * log pi(a | s) - min Q(s, a)`, with `a` drawn from the policy."""
        view = nets.view(params, state, batch)
        policy = nets.policy(params, view)
        action = propose(policy, noise.get("action"))
        q = nets.q_values(params, view, action.continuous, action.choices)
        # REDQ is pessimistic in its target only.
        q = q.mean(0) if self.target_critics else q.amin(0)
        bonus = (params["log_alpha"].exp() * action.entropies).sum(-1) * numbers["strengths"].any()
        loss = -masked_mean((q * numbers["strengths"]).sum(-1) + bonus, batch.valid)
        excess = action.entropies - self.target_entropies(policy, numbers)
        surplus = masked_mean(excess, batch.valid)
        entropy = masked_mean(action.entropies.sum(-1), batch.valid)
        return loss, {"actor_loss": loss, "entropy": entropy, "surplus": surplus}

    def alpha_loss(
        self, params: Params, state: State, numbers: Numbers, surplus: Tensor
    ) -> tuple[Tensor, Metrics]:
        """`log alpha * (entropy - target)`: it falls while there is entropy to spare."""
        return (params["log_alpha"] * surplus).sum(), {}

    def target_entropies(self, policy: ActionDistribution, numbers: Numbers) -> Tensor:
        targets = []
        if policy.continuous is not None:
            mode = policy.continuous.mode()
            entropy = mode.shape[-1] * numbers["continuous_entropy"]
            targets.append(torch.ones_like(mode[..., :1]) * entropy)
        if policy.discrete is not None:
            allowed = policy.discrete.allowed_counts().clamp(min=1).float()
            targets.append(numbers["discrete_entropy"] * allowed.log())
        return torch.cat(targets, -1)

    def value(self, nets: Networks, state: State, view: View) -> Tensor:
        """The expected minimum of the critics, over a fixed set of mirrored samples."""
        policy, size = nets.policy(state.params, view), nets.spec.continuous
        half = np.random.default_rng(0).standard_normal((VALUE_SAMPLES // 2, size), np.float32)
        samples = [*torch.from_numpy(np.concatenate([half, -half]))] if size else [None]
        actions = (propose(policy, sample) for sample in samples)
        values = [nets.q_values(state.params, view, a.continuous, a.choices) for a in actions]
        return torch.stack(values).amin(1).mean(0)
