"""Reward streams: the task's own reward and every signal's, side by side on a last axis."""

from typing import Any

import torch
from torch import Tensor

from purerl.algos.signals.base import Model, RewardSignal
from purerl.core.names import is_built_in
from purerl.core.optimizers import Adam, descend
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.core.trees import Tree, tree_map
from purerl.nets.modules import Weights, apply, initializing, weights_of
from purerl.nets.networks import Networks
from purerl.nets.purity import random_observations, require_repeatable

ADAM = Adam()


class Streams:
    """A signal's weights and optimiser live in the state under `rewards.<name>`."""

    def __init__(self, nets: Networks, signals: dict[str, RewardSignal]) -> None:
        self.nets, self.signals = nets, {f"rewards.{name}": each for name, each in signals.items()}
        self.names = ["extrinsic", *signals]
        with initializing(0):
            self.modules = self._build()
            for key in filter(self._is_users, self.signals):
                self._check(key)

    def init(self, state: State, seed: int) -> State:
        with initializing(seed):
            weights = {key: weights_of(module) for key, module in self._build().items()}
        statistics = {key: each.statistics(self.nets.inputs) for key, each in self.signals.items()}
        return state._replace(
            params=state.params | {key: own for key, (own, _) in weights.items()},
            frozen=state.frozen | {key: frozen for key, (_, frozen) in weights.items()},
            optimizer=state.optimizer
            | {key: ADAM.init(own) for key, (own, _) in weights.items() if own},
            tracked=state.tracked._replace(signals=statistics),
        )

    def with_stream_numbers(self, numbers: Numbers) -> Numbers:
        """Add the vectors `gammas` and `strengths`."""
        return numbers | {
            f"{kind}s": torch.stack([numbers[f"rewards.{name}.{kind}"] for name in self.names])
            for kind in ("gamma", "strength")
        }

    def with_rewards(self, state: State, batch: Batch, numbers: Numbers) -> Batch:
        """The batch with a stream axis on `reward` and `terminated`."""
        rewards, ends = [batch.reward], [batch.terminated]
        if state.tracked.returns is not None:
            rewards = [batch.reward / state.tracked.returns.magnitude()]
        for key in self.signals:
            signal, own = self._signal(key, numbers)
            rewards.append(signal.reward(*self._arguments(key, state, batch), own))
            ends.append(batch.terminated & signal.episodic)
        # Where a stream bootstraps through termination, its trace must still stop.
        return batch._replace(
            reward=torch.stack(rewards, -1),
            terminated=torch.stack(ends, -1),
            truncated=batch.truncated | batch.terminated,
        )

    def track(self, state: State, rollout: Batch, numbers: Numbers) -> dict[str, Any]:
        statistics = {}
        for key in self.signals:
            signal, own = self._signal(key, numbers)
            statistics[key] = signal.track(*self._arguments(key, state, rollout), own)
        return statistics

    def update(
        self,
        key: str,
        state: State,
        batch: Batch,
        demos: Batch | None,
        noise: Any,
        numbers: Numbers,
    ) -> tuple[State, Metrics]:
        """One Adam step of one signal's network."""
        signal, numbers = self._signal(key, numbers)
        demos = demos and self._as_floats(state, demos)
        given = state.tracked.signals[key], self._as_floats(state, batch), demos, noise

        def loss(weights: Weights) -> tuple[Tensor, Metrics]:
            model = self._model(key, weights, state.frozen[key])
            # `grad` allows writes only into tensors that were made inside it.
            return signal.loss(model, *self._own_copy(key, given), numbers)

        gradients, metrics = torch.func.grad(loss, has_aux=True)(state.params[key])
        direction, optimizer = ADAM.update(gradients, state.optimizer[key])
        state = state._replace(
            params=state.params | {key: descend(state.params[key], direction, numbers["lr"])},
            frozen=state.frozen | {key: signal.adjust(state.frozen[key], metrics, numbers)},
            optimizer=state.optimizer | {key: optimizer},
        )
        return state, {
            f"{key.removeprefix('rewards.')}/{name}": value for name, value in metrics.items()
        }

    def _build(self) -> dict[str, torch.nn.Module]:
        nets = self.nets
        return {
            key: each.network(nets.spec, nets.inputs, nets.net)
            for key, each in self.signals.items()
        }

    def _signal(self, key: str, numbers: Numbers) -> tuple[RewardSignal, Numbers]:
        """A signal, and its own numbers by their short names."""
        prefix = f"{key}."
        own = {k.removeprefix(prefix): v for k, v in numbers.items() if k.startswith(prefix)}
        return self.signals[key].with_numbers(own), own

    def _is_users(self, key: str) -> bool:
        return not is_built_in(type(self.signals[key]))

    def _own_copy(self, key: str, tree: Tree) -> Tree:
        """A user's code may write into what it is given."""
        if not self._is_users(key):
            return tree
        return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)

    def _model(self, key: str, trained: Weights, frozen: Weights) -> Model:
        return lambda *given: apply(self.modules[key], trained, frozen, *self._own_copy(key, given))

    def _check(self, key: str) -> None:
        """Refuse a signal whose reward is not a function of its arguments."""
        spec, inputs, signal = self.nets.spec, self.nets.inputs, self.signals[key]
        raw = random_observations(spec, 2, 2)
        seen = inputs.floats(inputs.scaled(raw, (None,) * len(raw)))
        yes = torch.ones(2, 2, dtype=torch.bool)
        mask = yes.new_ones(2, 2, spec.choices) if spec.masked else None
        batch = Batch(
            observation=seen,
            next_observation=tuple(field.flip(0) for field in seen),
            mask=mask,
            next_mask=mask,
            action=torch.zeros(2, 2, spec.action_size),
            reward=yes.float(),
            start=yes,
            valid=yes,
            terminated=~yes,
            truncated=~yes,
        )
        constant = signal.model_copy(update=dict.fromkeys(signal.schedules(), "constant"))
        numbers = {name: torch.tensor(float(n)) for name, n in constant.numbers(0.0).items()}

        def reward(trained: Weights, frozen: Weights) -> Tensor:
            given = self._own_copy(key, (signal.statistics(inputs), batch))
            model = self._model(key, trained, frozen)
            return signal.with_numbers(numbers).reward(model, *given, numbers)

        require_repeatable(signal.name(), self.modules[key], reward)

    def _arguments(self, key: str, state: State, batch: Batch) -> tuple[Model, Any, Batch]:
        given = state.tracked.signals[key], self._as_floats(state, batch)
        return self._model(key, state.params[key], state.frozen[key]), *self._own_copy(key, given)

    def _as_floats(self, state: State, batch: Batch) -> Batch:
        inputs = self.nets.inputs
        now, after = (
            inputs.floats(inputs.scaled(raw, state.tracked.observations))
            for raw in (batch.observation, batch.next_observation)
        )
        return batch._replace(observation=now, next_observation=after)
