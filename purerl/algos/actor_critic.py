"""What PPO and A2C share: a state-value critic, GAE, and one step on a summed loss."""

import abc
from typing import Annotated, Any, Literal

from torch import Tensor

from purerl.algos.base import OnPolicy
from purerl.algos.gradients import gradient_step
from purerl.core.names import is_built_in
from purerl.core.optimizers import SGD, Adam, Optimizer, RMSprop
from purerl.core.returns import gae
from purerl.core.settings import (
    INITIAL,
    NUMBER,
    Fraction,
    NonNegative,
    OptionalNumber,
    OptionalSchedule,
    Schedule,
)
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.core.statistics import explained_variance, masked_mean, standardize
from purerl.core.trees import Params
from purerl.nets.config import Heads
from purerl.nets.networks import LOG_STD, Networks, View

OPTIMIZERS: dict[str, Optimizer] = {
    "adam": Adam(eps=1e-5),
    "rmsprop": RMSprop(eps=1e-5),
    "sgd": SGD(),
}


class ActorCritic(OnPolicy):
    gae_lambda: Fraction
    standardize_advantages: bool
    optimizer: Literal["adam", "rmsprop", "sgd"]
    entropy_coef: NonNegative = 0.0
    entropy_coef_schedule: Schedule = "constant"
    value_coef: NonNegative = 0.5
    max_grad_norm: OptionalNumber = 0.5
    critic_lr: OptionalNumber = None
    critic_lr_schedule: OptionalSchedule = None
    critic_max_grad_norm: OptionalNumber = None
    """With a bound of its own, the critic's gradient is clipped apart from the actor's."""
    initial_log_std: Annotated[float, NUMBER, INITIAL] = 0.0
    state_dependent_std: bool = False

    @abc.abstractmethod
    def policy_loss(
        self, log_prob: Tensor, advantage: Tensor, batch: Batch, numbers: Numbers
    ) -> tuple[Tensor, Metrics]:
        """The loss of each step, and per-step figures whose means are logged."""

    def value_loss(self, value: Tensor, batch: Batch, numbers: Numbers) -> Tensor:
        """`[..., streams]`."""
        return (value - batch.target("return")).square()

    def heads(self, spec: Spec) -> Heads:
        own_std = self.state_dependent_std
        return Heads((64, 64), "tanh", state_dependent_std=own_std, orthogonal_init=True)

    def init(self, nets: Networks, state: State) -> State:
        params = state.params
        if LOG_STD in (actor := params["actor"]):
            params = params | {"actor": actor | {LOG_STD: actor[LOG_STD] + self.initial_log_std}}
        optimizer = OPTIMIZERS[self.optimizer].init(params)
        return state._replace(params=params, optimizer={"all": optimizer})

    def not_inherited(self) -> set[str]:
        return {f"actor/{LOG_STD}"} if "initial_log_std" in self.model_fields_set else set()

    def value(self, nets: Networks, state: State, view: View) -> Tensor:
        return nets.value(state.params, view)

    def prepare(
        self, nets: Networks, state: State, rollout: Batch, numbers: Numbers
    ) -> dict[str, Tensor]:
        view = nets.view(state.params, state, rollout)
        value = nets.value(state.params, view)
        advantages = gae(
            reward=rollout.reward,
            value=value,
            next_value=nets.value(state.params, nets.next_view(state.params, state, rollout)),
            terminated=rollout.terminated,
            truncated=rollout.truncated[..., None],
            valid=rollout.valid[..., None],
            gamma=numbers["gammas"],
            gae_lambda=numbers["gae_lambda"],
        )
        advantage = (advantages * numbers["strengths"]).sum(-1)
        targets = {"value": value, "return": value + advantages, "advantage": advantage}
        return targets | self.policy_targets(nets, state, view, rollout)

    def policy_targets(
        self, nets: Networks, state: State, view: View, rollout: Batch
    ) -> dict[str, Tensor]:
        return {}

    def loss(
        self, params: Params, nets: Networks, state: State, batch: Batch, numbers: Numbers
    ) -> tuple[Tensor, Metrics]:
        view = nets.view(params, state, batch)
        policy, value = nets.policy(params, view), nets.value(params, view)
        log_prob, advantage = policy.log_prob(batch.action), batch.target("advantage")
        policy_loss, figures = self.policy_loss(log_prob, advantage, batch, numbers)

        # A stream without strength has no effect, not even through shared layers.
        in_use = numbers["strengths"] != 0
        value_loss = (self.value_loss(value, batch, numbers) * in_use).sum(-1)
        entropy = policy.entropy()
        figures |= {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        means = {name: masked_mean(figure, batch.valid) for name, figure in figures.items()}
        loss = (
            means["policy_loss"]
            + numbers["value_coef"] * means["value_loss"]
            - numbers["entropy_coef"] * in_use.any() * means["entropy"]
        )
        return loss, means

    def update(
        self, nets: Networks, state: State, batch: Batch, noise: dict[str, Any], numbers: Numbers
    ) -> tuple[State, Metrics]:
        if self.standardize_advantages:
            advantage = standardize(batch.target("advantage"), batch.valid)
            batch = batch._replace(targets=(batch.targets or {}) | {"advantage": advantage})
        critic_norm = numbers.get("critic_max_grad_norm")
        # A subclass may compare steps across the batch, and convolutions have torch's threads.
        shards = is_built_in(type(self)) and not (nets.inputs.layouts() or nets.net.user_modules())
        state, metrics = gradient_step(
            lambda params, shard=batch: self.loss(params, nets, state, shard, numbers),
            state,
            OPTIMIZERS[self.optimizer],
            "all",
            lr={name: numbers["critic_lr" if name == "critic" else "lr"] for name in state.params},
            batch=batch if shards else None,
            max_norm=numbers.get("max_grad_norm"),
            own_max_norms=None if critic_norm is None else {"critic": critic_norm},
        )
        value, target = batch.target("value")[..., 0], batch.target("return")[..., 0]
        metrics["explained_variance"] = explained_variance(value, target, batch.valid)
        return state, metrics
