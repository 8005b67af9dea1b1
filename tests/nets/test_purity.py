"""Modules and signals that write into their input, keep state, or leave torch."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import purerl
from purerl.algos.agent import Agent
from tests import modules
from tests.helpers import SMALL_NET, assert_same_bits
from tests.nets.test_user import PPO, SAC, SCORED
from tests.tasks import Cue

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
MIXED = {"id": Cue, "kwargs": {"action": "mixed"}}


@pytest.mark.parametrize(
    ("where", "algo", "mode"),
    [
        *itertools.product([["encoder"], ["actor", "critic"]], [PPO, SAC], [False]),
        pytest.param(["encoder"], PPO, True, marks=pytest.mark.slow),
        pytest.param(["actor", "critic"], SAC, True, marks=pytest.mark.slow),
    ],
)
def test_a_module_that_writes_into_its_input_trains_as_if_it_had_copied(train, where, algo, mode):
    kinds = [kind + "Whole" * (len(where) > 1) for kind in ("Copying", "Overwriting")]
    nets = [SMALL_NET | dict.fromkeys(where, getattr(modules, kind)) for kind in kinds]
    runs = [train(algo, MIXED, net=net, total_steps=256, compile=mode) for net in nets]
    assert_same_bits(*(run.dir for run in runs))
    observation = np.ones(3, np.float32)
    copying, overwriting = (purerl.load(run.dir) for run in runs)
    assert copying.value(observation) == overwriting.value(observation)
    overwriting.act(observation)
    assert (observation == 1).all()


def test_critics_may_write_their_own_weights_into_the_input_that_they_share(train):
    class Shifting(modules.Plain):
        def forward(self, observation):
            observation += self.layer.bias[:3]
            return super().forward(observation)

    assert train(SAC, Cue, net=SMALL_NET | {"encoder": Shifting}, **SCORED).score == 1


class Doubling(purerl.RewardSignal):
    in_place: bool = False

    def network(self, spec, inputs, net):
        return nn.Sequential(nn.ReLU(self.in_place), nn.Linear(3, 1))

    def reward(self, model, statistics, batch, numbers):
        double = torch.Tensor.mul_ if self.in_place else torch.mul
        seen = double(batch.observation[0], 2)
        return model(seen)[..., 0] + seen[..., 0] + double(batch.reward, 2)

    def loss(self, model, statistics, batch, demos, noise, numbers):
        return self.reward(model, statistics, batch, numbers).square().mean(), {}


@pytest.mark.parametrize("algo", [PPO, SAC], ids=["ppo", "sac"])
def test_a_signal_that_writes_into_its_batch_trains_as_if_it_had_copied(train, algo):
    signals = [{"own": Doubling(in_place=flag)} for flag in (False, True)]
    runs = [train(algo, Cue, net=SMALL_NET, rewards=own, total_steps=256) for own in signals]
    assert_same_bits(*(run.dir for run in runs))


def encoder(forward, prepare=lambda layer: None):
    class Encoder(modules.Plain):
        def __init__(self, space):
            super().__init__(space)
            self.calls, self.rng, self.torch_rng = 0, np.random.default_rng(0), torch.Generator()
            self.gain = nn.Parameter(torch.zeros(()))
            self.held = prepare(self.layer)

        def forward(self, observation):
            self.calls += 1
            return forward(self, observation)

    return Encoder


def overwrite_after_reading(self, x):
    first = self.layer(x)
    return first + self.layer(x.sub_(1))


def track_the_mean(self, x):
    self.held = 0.9 * self.held + 0.1 * x.mean(0)
    return self.layer(x - self.held)


COUNT = itertools.count()
FAULTS = {
    "numpy": (encoder(lambda m, x: m.layer(x + np.random.randn())), "draws random"),
    "random": (encoder(lambda m, x: m.layer(x * random.random())), "draws random"),
    "rarely": (encoder(lambda m, x: m.layer(x * (m.rng.random() > 1e-6))), "draws random"),
    "own": (encoder(lambda m, x: m.layer(x + torch.rand(3, generator=m.torch_rng))), "draws"),
    "fresh": (encoder(lambda m, x: m.layer(x * np.random.default_rng().random())), "draws"),
    "zero gain": (encoder(lambda m, x: m.layer(x + m.gain * next(COUNT))), "keeps state"),
    "counter": (encoder(lambda m, x: m.layer(x * m.calls)), "keeps state"),
    "warm-up": (encoder(lambda m, x: m.layer(x * (m.calls > 500))), "depends on calls"),
    "to numpy": (encoder(lambda m, x: m.layer(torch.from_numpy(x.numpy()))), r"not \.numpy"),
    "detached": (
        encoder(lambda m, x: torch.from_numpy(m.layer(x).detach().numpy())),
        r"not \.numpy",
    ),
    "to list": (encoder(lambda m, x: torch.tensor(m.layer(x).tolist())), "gradient"),
    "overwritten": (encoder(overwrite_after_reading), "do not overwrite"),
    "alias": (
        encoder(lambda m, x: x @ m.held[0].T, lambda layer: [layer.weight]),
        "reaches layer.weight",
    ),
    "loose draw": (
        encoder(lambda m, x: m.layer(x * m.held), lambda _: np.random.rand()),
        "outside its tensors",
    ),
    "running mean": (encoder(track_the_mean, lambda _: torch.zeros(3)), r"buffers \(held\)"),
    "spectral": (
        encoder(lambda m, x: m.layer(x), nn.utils.parametrizations.spectral_norm),
        "spectral_norm",
    ),
    "old spectral": (encoder(lambda m, x: m.layer(x), nn.utils.spectral_norm), "spectral_norm"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_module_that_cannot_train_rightly_is_refused_before_training(train, tmp_path, fault):
    module, message = FAULTS[fault]
    with pytest.raises(purerl.PurerlError, match=message):
        train(PPO, Cue, net={"encoder": module}, total_steps=1)
    assert not (tmp_path / "run0").exists()


@pytest.mark.parametrize("fault", ["numpy", "counter", "running mean", "loose draw", "to list"])
def test_a_run_that_was_trained_before_these_checks_still_loads(train, monkeypatch, fault):
    net = {"encoder": FAULTS[fault][0]}
    with monkeypatch.context() as patch:
        patch.setattr(Agent, "require_pure", lambda self: None)
        run = train(SAC, Cue, net=net, total_steps=1)
    assert purerl.load(run.dir, net=net).act(np.ones(3, np.float32))[0] in (-1, 0, 1)


def test_a_signal_that_draws_its_own_noise_is_refused(train):
    class Noisy(purerl.RewardSignal):
        def reward(self, model, statistics, batch, numbers):
            return batch.reward * np.random.rand()

    with pytest.raises(purerl.PurerlError, match="Noisy draws random numbers"):
        train(PPO, Cue, rewards={"own": Noisy()}, total_steps=1)


SOUND = ["WeightNorm", "OldWeightNorm", "Scripted", "traced", "WithClosure", "Bookkeeping"]


@pytest.mark.parametrize(
    ("algo", "mode"),
    [(PPO, False), (SAC, False), pytest.param(PPO, "auto", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", SOUND)
def test_an_unusual_module_trains_evaluates_and_loads(train, name, algo, mode):
    net = SMALL_NET | {"encoder": getattr(modules, name)}
    run = train(algo, Cue, net=net, compile=mode, **SCORED)
    policy = purerl.load(run.dir, net=net)
    untrained = purerl.load(train(algo | {"lr": 0}, Cue, net=net, total_steps=1).dir, net=net)
    after, before = policy.params["actor"], untrained.params["actor"]
    assert not any(torch.equal(before[key], after[key]) for key in before if "bias" in key)
    assert run.score == 1
    seen = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    chosen, _ = policy.agent.act(policy.state, (seen,), None, {}, None, policy.numbers)
    assert [policy.act(row)[0] + 1 for row in seen.numpy()] == chosen[:, 0].tolist()


def test_initial_weights_from_numpy_and_random_follow_the_seed(train):
    def drawn(seed, callers_seed):
        np.random.seed(callers_seed)
        random.seed(callers_seed)
        run = train(PPO | {"lr": 0}, Cue, net=net, total_steps=1, seed=seed)
        weights = purerl.load(run.dir).params["actor"]
        assert np.random.rand() == np.random.RandomState(callers_seed).rand()
        assert random.random() == random.Random(callers_seed).random()
        return [weights[f"encoder.module.{key}"].tolist() for key in ("shift", "scale")]

    net = {"encoder": modules.NumpyInit}
    first, same, other = drawn(0, 1), drawn(0, 2), drawn(1, 1)
    assert first == same
    assert first[0] != other[0] and first[1] != other[1]


def test_a_users_module_passes_through_torch_compile(train):
    policy = purerl.load(train(PPO, Cue, net={"encoder": modules.Overwriting}, total_steps=1).dir)

    def value(seen):
        return policy.agent.value(policy.state, (seen,), None, {})

    compiled = torch.compile(value, fullgraph=True, backend="eager")
    assert torch.equal(compiled(torch.ones(2, 3)), value(torch.ones(2, 3)))
