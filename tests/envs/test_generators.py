"""Environments that draw from the global generators."""

import functools
import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import purerl
from tests.games import Staggered
from tests.helpers import assert_same_bits, collected, metrics
from tests.tasks import Counter, box

SHORT = {"rollout_steps": 6, "epochs": 1}


def draws():
    return np.float32([np.random.normal(), random.random(), torch.rand(()).item()])


class Drawing(gymnasium.Env):
    observation_space, action_space = box(3, low=-9, high=9), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return draws(), {}

    def step(self, action):
        return draws(), float(action), random.random() < 0.3, False, {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class DrawingGame(Staggered):
    def observation_space(self, agent):
        return Drawing.observation_space

    def reset(self, seed=None, options=None):
        return {agent: draws() for agent in super().reset()[0]}, {}

    def step(self, actions):
        return {agent: draws() for agent in actions}, *super().step(actions)[1:]


class Layout(Counter):
    def __init__(self):
        super().__init__(length=1, reward=float(draws().sum()))


@pytest.mark.parametrize(
    "env",
    [
        {"id": Drawing},
        {"id": Drawing, "workers": 2},
        {"id": DrawingGame},
        {"id": functools.partial(SyncVectorEnv, [Drawing] * 2)},
        {"id": functools.partial(AsyncVectorEnv, [Drawing] * 2)},
    ],
)
def test_each_member_and_copy_has_its_own_draws_and_a_seed_repeats_them(tmp_path, env):
    def seen(members):
        settings = {"algo": SHORT, "env": env | {"num_envs": 2}}
        rollouts = collected(tmp_path / str(members), members, **settings).rollouts
        return np.stack([each.observation[0][0, :2] for each in rollouts])

    together = seen(2)
    assert len(np.unique(together)) == together.size
    assert np.array_equal(seen(1)[0], together[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluating_and_resuming_change_no_draw(train, workers):
    env = {"id": Drawing, "num_envs": 2, "workers": workers}
    broken = train(SHORT, env, total_steps=24, eval={"episodes": 1, "every": 12})
    purerl.resume(broken.dir, total_steps=48)
    assert_same_bits(broken.dir, train(SHORT, env, total_steps=48).dir)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_layout_drawn_in_the_constructor_is_the_same_in_evaluation(train, workers):
    env = {"id": Layout, "num_envs": 2, "workers": workers}
    run = train(SHORT, env, total_steps=12, seed=3, eval={"episodes": 2})
    later = purerl.evaluate(run.dir, 2, seed=9, env={"workers": 0})
    assert run.score == later["return_mean"] == pytest.approx(metrics(run.dir)[0]["episode/return"])
    assert later["return_std"] > 0
    assert (
        train(SHORT, env | {"workers": 0}, total_steps=12, eval={"episodes": 2}).score != run.score
    )
