import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from purerl.core.returns import gae, n_step_returns, running_returns

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
cases = given(st.integers(0, 2**32), st.integers(1, 70), st.floats(0, 1), st.floats(0, 1))


def rollout(seed, time):
    generator = np.random.default_rng(seed)
    numbers = {name: generator.normal(size=(time, 3)) for name in ("reward", "value", "next_value")}
    odds = {"terminated": 0.1, "truncated": 0.1, "valid": 0.8}
    return numbers | {name: generator.random((time, 3)) < chance for name, chance in odds.items()}


def tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@seeded
@cases
def test_gae_equals_a_float64_loop(seed, time, gamma, trace):
    r = rollout(seed, time)
    expected, ahead = np.zeros((time, 3)), np.zeros(3)
    for t in reversed(range(time)):
        delta = r["reward"][t] + gamma * ~r["terminated"][t] * r["next_value"][t] - r["value"][t]
        own = delta + gamma * trace * ~(r["terminated"][t] | r["truncated"][t]) * ahead
        expected[t] = ahead = np.where(r["valid"][t], own, ahead)
    np.testing.assert_allclose(
        gae(**tensors(r), gamma=gamma, gae_lambda=trace), expected, atol=1e-9
    )


@seeded
@cases
def test_running_returns_equal_a_float64_loop(seed, time, gamma, first):
    r = rollout(seed, time)
    expected, behind = np.zeros((time, 3)), np.full(3, first)
    for t in range(time):
        own = r["reward"][t] + gamma * ~r["terminated"][t] * behind
        expected[t] = behind = np.where(r["valid"][t], own, behind)
    given = {
        "reward": r["reward"],
        "start": r["terminated"],
        "valid": r["valid"],
        "before": np.full(3, first),
    }
    np.testing.assert_allclose(running_returns(**tensors(given), gamma=gamma), expected, atol=1e-9)


def test_n_step_returns_bootstrap_from_the_final_value():
    never = torch.zeros(3, dtype=torch.bool)
    returns = n_step_returns(
        reward=torch.ones(3),
        next_value=torch.tensor([5.0, 6, 8]),
        terminated=never,
        truncated=never,
        gamma=0.5,
    )
    assert returns.tolist() == [2.75, 3.5, 5]


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_termination_stops_the_bootstrap_and_no_trace_crosses_an_ending(
    terminated, truncated, target
):
    given = {
        "reward": torch.tensor([1.0, 1000]),
        "next_value": torch.tensor([10.0, 0]),
        "terminated": torch.tensor([terminated, False]),
        "truncated": torch.tensor([truncated, False]),
        "gamma": 0.9,
    }
    assert gae(**given, value=torch.zeros(2), gae_lambda=0.95)[0] == pytest.approx(target)
    assert n_step_returns(**given)[0] == pytest.approx(target)
