"""An algorithm joined with its networks, normalisers, reward streams and cloning.

These are the pure functions that the loop compiles and maps over a population.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from purerl.algos.base import Algorithm, OffPolicy, OnPolicy
from purerl.algos.cloning import Cloning
from purerl.algos.demos import sample_windows
from purerl.algos.signals.base import RewardSignal
from purerl.algos.streams import Streams
from purerl.core.actions import uniform_action
from purerl.core.errors import PurerlError
from purerl.core.noise import Draw, Noise, seeded_rng
from purerl.core.returns import running_returns
from purerl.core.settings import Settings
from purerl.core.spec import Spec
from purerl.core.state import Batch, Memory, Metrics, Numbers, Observation, State, Tracked
from purerl.core.statistics import Moments, masked_mean
from purerl.core.trees import tree_map
from purerl.nets.config import Net
from purerl.nets.modules import initializing
from purerl.nets.networks import Networks


class Normalize(Settings):
    observations: bool = False
    rewards: bool | None = None
    """`None` is true for on-policy algorithms, whose value loss would swamp the policy's."""


class Prepared(NamedTuple):
    """What a rollout leaves for the updates that follow it, and for the next cycle."""

    targets: dict[str, Tensor]
    memory: Memory
    """Each network's memory before each step."""
    tracked: Tracked


class Agent:
    def __init__(
        self,
        spec: Spec,
        algo: Algorithm,
        net: Net,
        normalize: Normalize,
        signals: dict[str, RewardSignal],
        cloning: Cloning | None,
    ) -> None:
        self.spec, self.algo, self.normalize, self.cloning = spec, algo, normalize, cloning
        streams = 1 + len(signals)
        self.nets = Networks(spec, net, algo.heads(spec), algo.networks(spec, streams), streams)
        if cloning and "actor" not in self.nets.networks:
            raise PurerlError(
                f"cloning trains the network called actor, and {algo.name()} has none. Use "
                "rewards.gail to learn from the demonstrations."
            )
        self.streams = Streams(self.nets, signals)
        self.sequence_length = net.sequence_length if net.memory else 1
        self.burn_in = net.burn_in if net.memory else 0
        rates = [name for name in type(algo).model_fields if name.endswith("_lr")]
        self._follows = dict.fromkeys(rates, "lr") | {"rewards.extrinsic.gamma": "gamma"}
        self._is_pure = False

    def require_pure(self) -> None:
        """Refuse the user's modules and signals that would train wrongly. They may still act."""
        if not self._is_pure:  # A sweep's trials share one agent.
            self.nets.require_pure()
            for key in self.streams.of_user:
                with initializing(0):
                    self.streams.require_pure(key, self.init(seed=0, slots=1))
        self._is_pure = True

    def init(self, seed: int, slots: int, team: str = "", algo: Algorithm | None = None) -> State:
        """`algo` stands in for this agent's own where numbers, such as `alpha`, differ."""
        generator = seeded_rng(seed, f"init{team}")
        nets_seed, signals_seed = generator.integers(2**63, size=2).tolist()
        params, frozen = self.nets.init(nets_seed)
        moments = self.nets.inputs.new_moments()
        scaled = self.normalize.rewards
        tracked = Tracked(
            observations=moments if self.normalize.observations else (None,) * len(moments),
            returns=Moments.empty() if scaled else None,
            running_return=torch.zeros(slots, dtype=torch.float32) if scaled else None,
            memory=self.nets.new_memory(slots) if isinstance(self.algo, OnPolicy) else {},
            signals={},
        )
        state = State(params, frozen, {}, {}, tracked, torch.zeros((), dtype=torch.int64))
        with initializing(nets_seed + 1):
            state = self.streams.init((algo or self.algo).init(self.nets, state), signals_seed)
        if self.cloning:
            state.optimizer["cloning"] = self.cloning.init(params)
        return tree_map(torch.clone, state)  # Targets begin as the very tensors that they follow.

    def act(
        self,
        state: State,
        observation: Observation,
        mask: Tensor | None,
        memory: Memory,
        noise: Noise | None,
        numbers: Numbers,
    ) -> tuple[Tensor, Memory]:
        """An action vector for each observation, and the given memories after it."""
        numbers = self._with_followers(numbers)
        view = self.nets.look(state.params, state, observation, mask, memory)
        action = self.algo.with_numbers(numbers).act(self.nets, state, view, noise, numbers)
        if noise is not None and "warming_up" in numbers:
            random = uniform_action(self.spec, noise, mask)
            action = torch.where(numbers["warming_up"] > 0, random, action)
        acting = all(self.nets.networks[name].acts for name in memory)
        return action, self.nets.remember(state.params, view, acting=acting)

    def value(
        self, state: State, observation: Observation, mask: Tensor | None, memory: Memory
    ) -> Tensor:
        """The task's value, in the units of its own reward."""
        view = self.nets.look(state.params, state, observation, mask, memory)
        value = self.algo.value(self.nets, state, view)[..., 0]
        return value if state.tracked.returns is None else value * state.tracked.returns.magnitude()

    def prepare(self, state: State, rollout: Batch, numbers: Numbers) -> Prepared:
        numbers = self.streams.with_stream_numbers(self._with_followers(numbers))
        tracked = self._track(state, rollout, numbers)
        if not isinstance(self.algo, OnPolicy):
            return Prepared({}, {}, tracked)

        first = state.tracked.memory
        rollout = self.streams.with_rewards(state, rollout._replace(memory=first), numbers)
        algo = self.algo.with_numbers(numbers)
        targets = algo.prepare(self.nets, self._own(state), rollout, numbers)
        targets |= {"reward": rollout.reward, "terminated": rollout.terminated}
        view = self.nets.view(state.params, state, rollout) if first else None
        after = self.nets.remember(state.params, view) if view else {}
        before = tree_map(lambda first, after: torch.cat([first[None], after[:-1]]), first, after)
        return Prepared(targets, before, tracked._replace(memory=tree_map(lambda m: m[-1], after)))

    def noise(self, time: int, sequences: int) -> dict[str, Any]:
        """The noise that one `update` needs."""
        draws = {"algo": self.algo.noise(self.spec, time, sequences), "demos": {}}
        for key, signal in self.streams.signals.items():
            draws[key] = signal.noise(time, sequences)
            if signal.demonstrations() is not None:
                draws["demos"][key] = Draw("uniform", (sequences,))
        if self.cloning:
            windows = max(1, self.cloning.batch_size // self.sequence_length)
            draws["demos"]["cloning"] = Draw("uniform", (windows,))
        return draws

    def demonstrations(self) -> dict[str, Any]:
        """The datasets that `update` needs, by the name under which it looks for them."""
        wanted = {key: signal.demonstrations() for key, signal in self.streams.signals.items()}
        wanted["cloning"] = self.cloning and self.cloning.demos
        return {key: demos for key, demos in wanted.items() if demos is not None}

    def update(
        self,
        state: State,
        batch: Batch,
        demos: dict[str, Batch],
        noise: dict[str, Any],
        numbers: Numbers,
    ) -> tuple[State, Metrics]:
        """One step of the algorithm, then of each reward signal, then of cloning."""
        numbers = self.streams.with_stream_numbers(self._with_followers(numbers))
        if isinstance(self.algo, OffPolicy):
            rewarded = self.streams.with_rewards(state, batch, numbers)
        else:
            reward, terminated = batch.target("reward"), batch.target("terminated")
            rewarded = batch._replace(reward=reward, terminated=terminated)
        new, figures = self.algo.with_numbers(numbers).update(
            self.nets, self._own(state), rewarded, noise["algo"], numbers
        )
        state = new._replace(
            params=state.params | new.params, optimizer=state.optimizer | new.optimizer
        )
        metrics = {f"train/{name}": value for name, value in figures.items()}

        if self.streams.signals:
            means = masked_mean(rewarded.reward, batch.valid)
            metrics |= {f"reward/{name}": means[k] for k, name in enumerate(self.streams.names)}
        for key in self.streams.signals:
            if state.params[key]:
                state, figures = self.streams.update(key, state, batch, demos, noise, numbers)
                metrics |= figures
        if self.cloning:
            picks, lr = noise["demos"]["cloning"], numbers["lr"] * numbers["cloning"]
            sample = sample_windows(demos["cloning"], picks, self.sequence_length, self.burn_in)
            state, figures = self.cloning.update(self.nets, state, sample, lr)
            metrics |= figures
        return state._replace(updates=state.updates + 1), metrics

    def _with_followers(self, numbers: Numbers) -> Numbers:
        """Fill in the numbers that follow another, as `critic_lr` follows `lr` unless it is set."""
        return {k: numbers[lead] for k, lead in self._follows.items() if lead in numbers} | numbers

    def _own(self, state: State) -> State:
        """The state as the algorithm sees it: without the signals' parameters."""
        params = {k: v for k, v in state.params.items() if k not in self.streams.signals}
        return state._replace(params=params)

    def _track(self, state: State, rollout: Batch, numbers: Numbers) -> Tracked:
        fields = zip(state.tracked.observations, rollout.observation, strict=True)
        tracked = state.tracked._replace(
            observations=tuple(m and m.including(x.float(), rollout.valid) for m, x in fields),
            signals=self.streams.track(state, rollout, numbers),
        )
        if tracked.returns is None or tracked.running_return is None:
            return tracked
        running = running_returns(
            reward=rollout.reward,
            start=rollout.start,
            valid=rollout.valid,
            gamma=numbers["gammas"][0],
            before=tracked.running_return,
        )
        returns = tracked.returns.including(running, rollout.valid)
        return tracked._replace(returns=returns, running_return=running[-1])
