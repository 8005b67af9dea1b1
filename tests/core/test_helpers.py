"""Trees, statistics, schedules and random streams."""

import numpy as np
import pytest
import torch

import purerl
from purerl.core.noise import seeded_rng
from purerl.core.statistics import Moments, masked_mean, standardize
from purerl.core.trees import flatten_time, hard_update, polyak


def test_target_updates_take_their_trees_by_name():
    old, new = {"w": torch.tensor(0.0)}, {"w": torch.tensor(10.0)}
    assert polyak(target=old, online=new, tau=0.1)["w"] == pytest.approx(1)
    assert [
        hard_update(target=old, online=new, when=torch.tensor(w))["w"] for w in (False, True)
    ] == [0, 10]
    with pytest.raises(TypeError):
        polyak(new, old, 0.1)


def test_flattening_puts_step_t_of_slot_n_at_t_times_slots_plus_n():
    grid = torch.randn(4, 3, 2)
    assert torch.equal(flatten_time(grid)[2 * 3 + 1], grid[2, 1])


def test_means_skip_holes_whatever_they_hold():
    values, valid = torch.tensor([1.0, np.nan, 3]), torch.tensor([True, False, True])
    assert masked_mean(values, valid) == 2
    assert masked_mean(values, valid & False) == 0


def test_equal_and_lone_advantages_stay_finite():
    assert standardize(torch.full((4,), 2.0), torch.ones(4, dtype=torch.bool)).tolist() == [0] * 4
    assert standardize(torch.tensor([2.0]), torch.tensor([True])) == 2


def test_running_moments_equal_those_of_all_the_data():
    generator, moments, kept = np.random.default_rng(0), Moments.empty((2,)), []
    for count in (0, 1, 7, 50):
        values, valid = (
            generator.normal(100, 3, (count, 2)).astype(np.float32),
            generator.random(count) < 0.8,
        )
        moments = moments.including(torch.from_numpy(values), torch.from_numpy(valid))
        kept.extend(values[valid])
    np.testing.assert_allclose(moments.mean, np.mean(kept, 0), rtol=1e-5)
    np.testing.assert_allclose(moments.variance, np.var(kept, 0), rtol=1e-4)


def test_schedules_scale_their_numbers_and_rates_follow_the_main_one():
    ppo = purerl.PPO(
        lr=1.0,
        lr_schedule="linear",
        clip_schedule="cosine",
        entropy_coef=2,
        entropy_coef_schedule=lambda p: p,
    )
    numbers = ppo.numbers(0.25)
    assert [numbers[key] for key in ("lr", "entropy_coef")] == [0.75, 0.5]
    assert "critic_lr" not in numbers
    assert purerl.PPO(lr=2, critic_lr_schedule="linear").numbers(0.25)["critic_lr"] == 1.5
    assert numbers["clip"] == pytest.approx(0.2 * 0.853553)
    assert (
        purerl.A2C(lr_schedule="linear", critic_lr=3, critic_lr_schedule="constant").numbers(0.5)[
            "critic_lr"
        ]
        == 3
    )
    assert purerl.SAC(lr=1, lr_schedule="linear", alpha_lr=4).numbers(0.5)["alpha_lr"] == 2


def test_no_two_seeds_or_purposes_share_a_stream():
    draws = [seeded_rng(seed, purpose).random(50) for seed in (0, 1) for purpose in ("a", "b")]
    assert len(np.unique(draws)) == 200
