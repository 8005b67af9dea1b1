"""Reward streams: the task's own reward and every signal's, side by side on a last axis."""

from typing import Any

import torch
from torch import Tensor

from purerl.algos.demos import sample_windows
from purerl.algos.gradients import gradient_step
from purerl.algos.signals.base import RewardSignal
from purerl.core.names import is_built_in
from purerl.core.optimizers import Adam
from purerl.core.state import Batch, Metrics, Numbers, State
from purerl.core.trees import Params, Tree, tree_map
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
        self.of_user = [key for key, each in self.signals.items() if not is_built_in(type(each))]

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
        numbers = {"rewards.extrinsic.gamma": numbers["gamma"]} | numbers
        return numbers | {
            f"{kind}s": torch.stack([numbers[f"rewards.{name}.{kind}"] for name in self.names])
            for kind in ("gamma", "strength")
        }

    def with_rewards(self, state: State, batch: Batch, numbers: Numbers) -> Batch:
        """The batch with a stream axis on `reward` and `terminated`."""
        rewards, ends = [batch.reward], [batch.terminated]
        if state.tracked.returns is not None:
            rewards = [batch.reward / state.tracked.returns.magnitude()]
        for key, signal in self.signals.items():
            rewards.append(self._call("reward", key, state, numbers, batch))
            ends.append(batch.terminated & signal.episodic)
        # Where a stream bootstraps through termination, its trace must still stop.
        return batch._replace(
            reward=torch.stack(rewards, -1),
            terminated=torch.stack(ends, -1),
            truncated=batch.truncated | batch.terminated,
        )

    def track(self, state: State, rollout: Batch, numbers: Numbers) -> dict[str, Any]:
        return {key: self._call("track", key, state, numbers, rollout) for key in self.signals}

    def update(
        self, key: str, state: State, batch: Batch, demos: Any, noise: Any, numbers: Numbers
    ) -> tuple[State, Metrics]:
        """One Adam step of one signal's network, given all demonstrations and all noise."""
        signal, own = self._signal(key, numbers)
        sample = None
        if key in demos:
            sample = sample_windows(demos[key], noise["demos"][key], len(batch.valid), 0)

        def loss(params: Params) -> Any:
            moved = state._replace(params=params)
            return self._call("loss", key, moved, numbers, batch, sample, noise[key])

        new, metrics = gradient_step(loss, state, ADAM, key, keys=[key], lr=own["lr"])
        frozen = state.frozen | {key: signal.adjust(state.frozen[key], metrics, own)}
        named = {f"{key.removeprefix('rewards.')}/{name}": m for name, m in metrics.items()}
        return new._replace(frozen=frozen), named

    def require_pure(self, key: str, state: State) -> None:
        """Refuse a signal whose reward is not a function of its arguments."""
        spec, signal = self.nets.spec, self.signals[key]
        seen, yes = random_observations(spec, 2, 2), torch.ones(2, 2, dtype=torch.bool)
        mask = yes.new_ones(2, 2, spec.choices) if spec.masked else None
        action, after = torch.zeros(2, 2, spec.action_size), tuple(x.flip(0) for x in seen)
        batch = Batch(seen, mask, yes, action, yes.float(), ~yes, ~yes, after, mask, valid=yes)
        constant = signal.model_copy(update=dict.fromkeys(signal.schedules(), "constant"))
        numbers = {f"{key}.{k}": torch.tensor(float(n)) for k, n in constant.numbers(0.0).items()}

        def reward(trained: Weights, frozen: Weights) -> Any:
            moved = state._replace(params={key: trained}, frozen={key: frozen})
            return self._call("reward", key, moved, numbers, batch)

        require_repeatable(signal.name(), self.modules[key], reward)

    def _build(self) -> dict[str, torch.nn.Module]:
        given = self.nets.spec, self.nets.inputs, self.nets.net
        return {key: each.network(*given) for key, each in self.signals.items()}

    def _signal(self, key: str, numbers: Numbers) -> tuple[RewardSignal, Numbers]:
        """A signal, and its own numbers by their short names."""
        prefix = f"{key}."
        own = {k.removeprefix(prefix): v for k, v in numbers.items() if k.startswith(prefix)}
        return self.signals[key].with_numbers(own), own

    def _call(self, method: str, key: str, state: State, numbers: Numbers, *given: Any) -> Any:
        """A signal's method, on its model, its statistics, `given` and its numbers."""

        def copied(tree: Tree) -> Tree:
            """A user's code may write into what it is given."""
            if key not in self.of_user:
                return tree
            return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)

        def model(*inputs: Any) -> Any:
            weights = state.params[key], state.frozen[key]
            return apply(self.modules[key], *weights, *copied(inputs))[0]

        signal, own = self._signal(key, numbers)
        seen = (self._as_floats(state, x) if isinstance(x, Batch) else x for x in given)
        return getattr(signal, method)(model, *copied((state.tracked.signals[key], *seen)), own)

    def _as_floats(self, state: State, batch: Batch) -> Batch:
        inputs, moments = self.nets.inputs, state.tracked.observations
        now = inputs.floats(inputs.scaled(batch.observation, moments))
        after = inputs.floats(inputs.scaled(batch.next_observation, moments))
        return batch._replace(observation=now, next_observation=after)
