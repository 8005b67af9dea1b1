"""Gradients through `prepare` and several updates, against finite differences."""

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

import purerl
from purerl.core.optimizers import SGD, Adam, RMSprop, clip_by_global_norm
from purerl.core.settings import OptionalNumber
from purerl.core.statistics import standardize
from purerl.core.trees import named_leaves, ravel, tree_map, unravel
from tests.algos.batches import arguments_of

# A first step of Adam is nearly a sign function, so only a tiny step sees its slope.
STEP = 1e-7


def trained(agent, state, batch, noise, numbers, updates=3):
    prepared = agent.prepare(state, batch, numbers)
    batch = batch._replace(targets=prepared.targets, memory=state.tracked.memory)
    for _ in range(updates):
        state, metrics = agent.update(state, batch, {}, noise, numbers)
    return state._replace(tracked=prepared.tracked), metrics


def objective(name, action, memory, dtype):
    """A figure of the trained weights, by the offsets of lr, of gamma and of the first weights."""
    net = {"hidden": [6], "memory": memory}
    algo = {"name": name, "lr": 0.01, "gamma": 0.9, "max_grad_norm": 0.5}
    agent, given = arguments_of(algo, action, net=net, normalize={"observations": True})
    state, batch, noise, numbers = tree_map(
        lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf, given
    )
    flat = ravel(state.params)
    along, probe = torch.randn(2, len(flat), generator=torch.Generator().manual_seed(0)).to(dtype)

    def figure(offsets):
        moved = numbers | {"lr": numbers["lr"] + offsets[0], "gamma": numbers["gamma"] + offsets[1]}
        first = state._replace(params=unravel(flat + 0.1 * offsets[2] * along, state.params))
        return ravel(trained(agent, first, batch, noise, moved)[0].params) @ probe

    return figure


def differences(function):
    steps = STEP * torch.eye(3, dtype=torch.float64)
    return torch.stack([(function(step) - function(-step)) / (2 * STEP) for step in steps])


@pytest.mark.parametrize(("action", "memory"), [("masked", 0), ("mixed", 0), ("mixed", 3)])
@pytest.mark.parametrize("name", ["ppo", "a2c", "sac"])
def test_first_and_second_derivatives_equal_finite_differences(monkeypatch, name, action, memory):
    def derivatives(figure, at):
        return grad(figure)(at), grad(lambda offsets: grad(figure)(offsets).sum())(at)

    single = derivatives(objective(name, action, memory, torch.float32), torch.zeros(3))
    figure = objective(name, action, memory, torch.float64)
    # Finite differences need float64, and observations would be cast back.
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    first, second = derivatives(figure, torch.zeros(3, dtype=torch.float64))
    assert first.all()
    assert_close(first, differences(figure), rtol=1e-5, atol=1e-7)
    assert_close(second, differences(grad(figure)).sum(-1), rtol=1e-4, atol=1e-6)
    assert_close(single[0].double(), first, rtol=0.01, atol=1e-4)
    assert single[1].isfinite().all()


def direction_of(optimizer):
    return lambda gradient: optimizer.update(gradient, optimizer.init(gradient))[0]


AT_ZERO = {
    "adam": direction_of(Adam()),
    "rmsprop": direction_of(RMSprop()),
    "sgd": direction_of(SGD()),
    "clip": lambda gradient: clip_by_global_norm(gradient, 0.5),
    "constant": lambda values: standardize(values, torch.tensor([True, True])),
    "lone": lambda values: standardize(values, torch.tensor([True, False])),
}


@pytest.mark.parametrize("name", AT_ZERO)
def test_derivatives_are_finite_at_zero(name):
    first = grad(lambda values: AT_ZERO[name](values)[0])
    assert first(torch.zeros(2)).isfinite().all()
    assert grad(lambda values: first(values)[0])(torch.zeros(2)).isfinite().all()


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_replacing_lr_and_gamma_moves_the_numbers_that_follow_them(name):
    agent, (*given, numbers) = arguments_of(name, "mixed")
    assert not numbers.keys() & {"critic_lr", "alpha_lr", "rewards.extrinsic.gamma"}
    replaced = numbers | {"lr": torch.tensor(0.02), "gamma": torch.tensor(0.5)}
    rates = {"lr": 0.02, "critic_lr": 0.02} | ({"alpha_lr": 0.02} if name == "sac" else {})
    _, (*_, explicit) = arguments_of(
        {"name": name} | rates, "mixed", rewards={"extrinsic": {"gamma": 0.5}}
    )
    found, wanted = (named_leaves(trained(agent, *given, each)) for each in (replaced, explicit))
    assert_close(found, wanted, rtol=0, atol=0)


def test_a_users_algorithm_finds_the_rates_that_follow():
    class Reporting(purerl.PPO):
        own_lr: OptionalNumber = None

        def update(self, nets, state, batch, noise, numbers):
            return state, {"sum": numbers["critic_lr"] + numbers["own_lr"] + self.own_lr}

    agent, given = arguments_of(Reporting(lr=2), "mixed")
    assert trained(agent, *given)[1]["train/sum"] == 6


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_torchs_default_dtype_changes_nothing(name):
    def results():
        settings = {"net": {"memory": 3}, "normalize": {"observations": True, "rewards": True}}
        agent, given = arguments_of(name, "mixed", rewards={"rnd": {}}, **settings)
        return named_leaves(trained(agent, *given, updates=1))

    wanted = results()
    torch.set_default_dtype(torch.float64)
    try:
        found = results()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(found, wanted, rtol=0, atol=0)
