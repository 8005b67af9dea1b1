"""Reward streams: the task's own reward and every signal's, side by side on a last axis."""

import functools
from typing import Any

import torch
from torch import Tensor

from purerl.algos.signals.base import Model, RewardSignal
from purerl.core.optimizers import Adam, descend
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.nets.modules import Weights, apply, seeded, weights_of
from purerl.nets.networks import Networks

ADAM = Adam()


class Streams:
    """A signal's weights and optimiser live in the state under `rewards.<name>`."""

    def __init__(self, nets: Networks, signals: dict[str, RewardSignal]) -> None:
        self.nets, self.signals = nets, {f"rewards.{name}": each for name, each in signals.items()}
        self.names = ["extrinsic", *signals]
        with seeded(0):
            self.modules = self._build()

    def init(self, state: State, seed: int) -> State:
        with seeded(seed):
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
        _, statistics, batch = self._arguments(key, state, batch)
        demos = demos and self._as_floats(state, demos)

        def loss(weights: Weights) -> tuple[Tensor, Metrics]:
            return signal.loss(
                self._model(key, state, weights), statistics, batch, demos, noise, numbers
            )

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

    def _model(self, key: str, state: State, weights: Weights) -> Model:
        return functools.partial(apply, self.modules[key], weights, state.frozen[key])

    def _arguments(self, key: str, state: State, batch: Batch) -> tuple[Model, Any, Batch]:
        model = self._model(key, state, state.params[key])
        return model, state.tracked.signals[key], self._as_floats(state, batch)

    def _as_floats(self, state: State, batch: Batch) -> Batch:
        inputs = self.nets.inputs
        now, after = (
            inputs.floats(inputs.scaled(raw, state.tracked.observations))
            for raw in (batch.observation, batch.next_observation)
        )
        return batch._replace(observation=now, next_observation=after)
