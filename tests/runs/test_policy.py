import numpy as np
import pytest
import torch
from gymnasium import spaces

import purerl
from purerl.core.spaces import from_data
from tests.helpers import SMALL_NET
from tests.tasks import Anything, Cue, box

SEEN = np.float32([1, 1, 0])
SAC = {"name": "sac", "warmup_steps": 8, "batch_size": 8}


@pytest.fixture
def policy_of(train):
    def policy_of(algo="a2c", env=Cue, net=SMALL_NET, **settings):
        return purerl.load(train(algo, env, net=net, total_steps=16, **settings).dir)

    return policy_of


class Branches(Anything):
    def __init__(self):
        super().__init__(box(3), spaces.MultiDiscrete([2, 3]))

    def action_masks(self):
        return np.ones(5, bool)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, r"trained with action masks.*action_masks\(\)"),
        ([0] * 5, "allows no action"),
        (([1, 1], [0, 0, 0]), "allows no action"),
        (np.array([np.nan, 0, 1, 1, 1]), "mask holds NaN"),
        (([1, 0], [1, np.nan, 0]), "mask holds NaN"),
    ],
)
def test_a_masked_policy_needs_a_usable_mask(policy_of, mask, message):
    policy = policy_of(env=Branches)
    assert policy.act(SEEN, mask=[0, 1, 0, 0, 1])[0].tolist() == [1, 2]
    with pytest.raises(purerl.PurerlError, match=message):
        policy.act(SEEN, mask=mask)


def test_a_value_needs_the_mask_only_if_it_depends_on_it(policy_of):
    policy = policy_of(env=Branches)
    assert policy.value(SEEN) == policy.value(SEEN, mask=[0] * 5)
    with pytest.raises(purerl.PurerlError, match="trained with action masks"):
        policy_of(SAC, Branches).value(SEEN)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_observation_or_memory_that_is_not_a_number_is_an_error(policy_of, dtype, bad):
    policy = policy_of(env=lambda: Anything(box(3, dtype=dtype)), net=SMALL_NET | {"memory": 4})
    _, memory = policy.act(SEEN)
    for call in (policy.act, policy.value):
        with pytest.raises(purerl.PurerlError, match="observation holds NaN"):
            call(np.array([0, bad, 0]))
        for wrong in (memory + bad, memory[1:]):
            with pytest.raises(purerl.PurerlError, match="memory must be 16 numbers"):
                call(SEEN, wrong)


@pytest.mark.parametrize("algo", ["a2c", SAC], ids=["a2c", "sac"])
@pytest.mark.parametrize("sight", ["dict", "image"])
def test_a_policy_ignores_the_default_dtype(policy_of, algo, sight):
    env = {"id": Cue, "kwargs": {"observation": sight, "action": "mixed"}}
    policy = policy_of(algo, env, SMALL_NET | {"memory": 4}, normalize={"observations": True})
    seen, _ = Cue(sight).reset(seed=0)

    def answers():
        policy.generator = np.random.default_rng(0)
        action, memory = policy.act(seen, deterministic=False)
        return action, memory, policy.act(seen, memory), policy.value(seen)

    usual = answers()
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_equal(answers(), usual)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_discrete_space_loads_where_gymnasium_takes_no_dtype(monkeypatch):
    build = spaces.Discrete.__init__
    monkeypatch.setattr(spaces.Discrete, "__init__", lambda s, n, start: build(s, n, start=start))
    space = from_data({"kind": "Discrete", "n": 3, "start": -1, "dtype": "int32"})
    assert (space.n, space.start, space.dtype) == (3, -1, np.int32)
