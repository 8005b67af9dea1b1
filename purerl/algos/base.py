"""What an algorithm is: frozen settings, and pure functions of a state.

The loop owns epochs, replay, randomness and the compiler. No function here changes its arguments.
"""

import abc
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from purerl.core.noise import Draw, Noise
from purerl.core.settings import LOOP, Count, Fraction, Named, NonNegative, Schedule, Size
from purerl.core.spec import Spec
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.nets.config import Heads, Network
from purerl.nets.networks import Networks, View


class Algorithm(Named, abc.ABC):
    lr: NonNegative = 3e-4
    lr_schedule: Schedule = "constant"
    gamma: Fraction = 0.99
    rollout_steps: Size
    """Steps of each environment between one round of updates and the next."""

    def heads(self, spec: Spec) -> Heads:
        """The usual networks' form. Raise `PurerlError` for a task that cannot be learned."""
        return Heads()

    def networks(self, spec: Spec, streams: int) -> dict[str, Network]:
        """The networks to build, by name. `streams` counts the rewards, each with its own value."""
        return self.heads(spec).actor_and_critic(spec, streams)

    @abc.abstractmethod
    def init(self, nets: Networks, state: State) -> State:
        """Add optimiser states, targets and any further parameters to fresh weights."""

    def not_inherited(self) -> set[str]:
        """Parameters, by path, that these settings decide even in a run with `init_from`."""
        return set()

    def act(
        self, nets: Networks, state: State, view: View, noise: Noise | None, numbers: Numbers
    ) -> Tensor:
        """An action vector per observation. Without noise, the deterministic one."""
        policy = nets.policy(state.params, view)
        return policy.mode() if noise is None else policy.sample(noise)

    @abc.abstractmethod
    def value(self, nets: Networks, state: State, view: View) -> Tensor:
        """The value of each observation: `[..., streams]`."""

    def noise(self, spec: Spec, time: int, sequences: int) -> dict[str, Any | Draw]:
        """The noise that one `update` needs."""
        return {}

    @abc.abstractmethod
    def update(
        self, nets: Networks, state: State, batch: Batch, noise: dict[str, Any], numbers: Numbers
    ) -> tuple[State, Metrics]:
        """One gradient step.

        `numbers` holds each number of the settings, and the reward streams' `gammas` and
        `strengths`.
        """

    def numbers(self, progress: float) -> dict[str, float]:
        """A rate such as `critic_lr` is left out if it just follows `lr`: `Agent` fills it in."""
        numbers = super().numbers(progress)
        for name in type(self).model_fields:
            rate, schedule = getattr(self, name), getattr(self, f"{name}_schedule", None)
            if name.endswith("_lr") and (rate is not None or schedule is not None):
                factor = self._factor(schedule or self.lr_schedule, progress)
                numbers[name] = (self.lr if rate is None else rate) * factor
        return numbers


class OnPolicy(Algorithm):
    """Learns from each rollout, and then drops it."""

    @abc.abstractmethod
    def prepare(
        self, nets: Networks, state: State, rollout: Batch, numbers: Numbers
    ) -> dict[str, Tensor]:
        """Targets, each `[time, slot, ...]`, that `update` will find in `batch.targets`."""

    def passes(self) -> tuple[int, int | None]:
        """How often to go through a rollout, and in minibatches of what size (`None`: whole)."""
        return 1, None


class OffPolicy(Algorithm):
    """Learns from replay."""

    rollout_steps: Size = 1
    batch_size: Size = 256
    replay_size: Annotated[Size, LOOP] = 1_000_000
    warmup_steps: Annotated[Count, LOOP] = 1_000
    """Steps of uniformly random actions before the first update."""
    updates_per_step: Annotated[float, Field(gt=0), LOOP] = 1.0
    save_replay: Annotated[bool, LOOP] = True
