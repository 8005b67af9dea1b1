import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import purerl
from purerl.core.spec import Spec
from purerl.core.statistics import Moments
from purerl.nets.inputs import Inputs
from tests.helpers import SMALL_NET, is_finite
from tests.tasks import Anything, box

TINY = {"rollout_steps": 4, "epochs": 1}


def picture(*shape):
    return box(*shape, low=0, high=255, dtype=np.uint8)


def anything(observation_space=None, action_space=None):
    return {"id": lambda: Anything(observation_space, action_space), "num_envs": 2}


def floats(space, observation, layout="auto"):
    inputs = Inputs(Spec(space, box(1)), layout)
    return inputs.floats(inputs.scaled((torch.from_numpy(observation)[None],), (None,)))[0][0]


def test_one_picture_reads_the_same_in_either_layout_and_is_scaled_once():
    image = picture(64, 64, 3).sample()
    expected = torch.from_numpy(image).permute(2, 0, 1) / 255
    assert torch.equal(floats(picture(64, 64, 3), image), expected)
    assert torch.equal(floats(picture(3, 64, 64), image.transpose(2, 0, 1)), expected)
    assert torch.equal(floats(box(3, 64, 64, low=0), expected.numpy()), expected)
    assert floats(picture(64, 64, 3), image, "chw").shape == (64, 64, 3)
    assert floats(picture(64, 64, 3), image, "flat").shape == (64 * 64 * 3,)


@pytest.mark.parametrize(
    ("space", "cnn", "layout"),
    [
        (picture(64, 64, 3), "auto", "hwc"),
        (picture(3, 64, 64), "simple", "chw"),
        (picture(84, 84), "auto", "hw"),
        (picture(4, 84, 84), "nature", "chw"),
        (picture(2, 24, 30, 3), "auto", "nhwc"),
        (box(7, 7, 20, low=0), "auto", "hwc"),
        (box(15, 15, 3, low=0), "resnet", "hwc"),
        (box(1, 1, 4, low=0), "grid", "hwc"),
    ],
)
def test_each_image_trains_and_its_layout_is_printed_and_saved(train, capsys, space, cnn, layout):
    run = train(TINY, anything(space), net={"cnn": cnn, "cnn_features": 8}, total_steps=8)
    assert run.summary["image_layouts"] == {"observation": layout}
    assert f"in {layout} layout" in capsys.readouterr().err
    assert is_finite(purerl.load(run.dir).params)


@pytest.mark.parametrize(("cnn", "side"), [("simple", 20), ("nature", 36), ("resnet", 15)])
def test_an_encoder_takes_its_smallest_side_and_refuses_less(train, cnn, side):
    assert (
        train(TINY, anything(picture(side, side, 1)), net={"cnn": cnn}, total_steps=8).summary[
            "env_steps"
        ]
        == 8
    )
    with pytest.raises(purerl.PurerlError, match=f"sides of {side} or more"):
        train(TINY, anything(picture(side - 1, side, 1)), net={"cnn": cnn, "image_layout": "hwc"})


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8, bool])
def test_observations_of_any_type_normalise_as_floats(train, dtype):
    space = box(3, low=0, high=1, dtype=dtype)
    run = train(TINY, anything(space), normalize={"observations": True}, total_steps=16)
    assert purerl.load(run.dir).state.tracked.observations[0].seen == 16
    moments = Moments(torch.tensor(9), torch.full((3,), 0.5), torch.ones(3))
    (scaled,) = Inputs(Spec(space, box(1)), "auto").scaled(
        (torch.from_numpy(np.zeros((1, 3), dtype)),), (moments,)
    )
    assert scaled.tolist() == [[-0.5] * 3]


@pytest.mark.parametrize("algo", [TINY, {"name": "sac", "warmup_steps": 8, "batch_size": 8}])
def test_nested_spaces_of_every_kind_train_and_act(train, algo):
    common = [
        spaces.Discrete(3, start=2),
        spaces.MultiDiscrete([[2, 3]], start=[[-1, 0]]),
        spaces.MultiBinary(2),
    ]
    action = spaces.Dict(
        a=spaces.Tuple(common), b=box(2, 2, dtype=np.float64), c=box(low=0, high=4, dtype=np.int32)
    )
    observation = spaces.Dict(left=picture(20, 20, 3), right=picture(1, 6, 6), rest=action)
    policy = purerl.load(
        train(algo, anything(observation, action), net=SMALL_NET, total_steps=16).dir
    )
    for deterministic in (True, False):
        assert action.contains(policy.act(observation.sample(), deterministic=deterministic)[0])


@pytest.mark.parametrize("bound", [np.inf, 3.4e38])
def test_sac_names_an_unbounded_component_that_ppo_accepts(train, bound):
    env = anything(action_space=spaces.Box(np.float32([-1, -bound]), np.float32([1, bound])))
    with pytest.raises(purerl.PurerlError, match=r"action\[1\] runs from"):
        train("sac", env)
    assert is_finite(purerl.load(train(TINY, env, total_steps=16).dir).params)


@pytest.mark.parametrize("algo", [TINY, {"name": "sac", "warmup_steps": 8, "batch_size": 8}])
def test_a_component_with_equal_bounds_is_constant(train, algo):
    env = anything(action_space=spaces.Box(np.float32([-1, 3]), np.float32([1, 3])))
    policy = purerl.load(train(algo, env, net=SMALL_NET, total_steps=24).dir)
    assert policy.act(np.zeros(2), deterministic=False)[0][1] == 3
    assert is_finite(policy.params)


class Prices(gymnasium.Env):
    """Pays for telling whether the newest price is above 5,000."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(30, 20)):
        self.observation_space = box(*shape, low=-np.inf, high=np.inf)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.up = self.np_random.integers(2)
        self.window = 5_000 + self.np_random.normal(size=self.observation_space.shape)
        self.window[-1] += 20 * self.up - 10
        return self.window.astype(np.float32), {}

    def step(self, action):
        return self.window.astype(np.float32), float(action == self.up), True, False, {}


@pytest.mark.parametrize("shape", [(30, 20), (4, 4, 2)])
def test_values_with_an_images_shape_but_not_its_bounds_are_normalised(train, shape):
    env = {"id": Prices, "kwargs": {"shape": shape}}
    settings = {"normalize": {"observations": True}, "eval": {"episodes": 50, "every": 10**6}}
    assert train({"rollout_steps": 32}, env, total_steps=4_096, **settings).score > 0.95


def test_a_released_run_that_took_a_table_for_an_image_still_opens(train):
    settings = {"normalize": {"observations": True}, "net": {"images_by_shape": True}}
    run = train("a2c", Prices, total_steps=40, **settings)
    config = run.dir / "config.yaml"
    config.write_text(config.read_text().replace("  images_by_shape: true\n", ""))
    assert purerl.resume(run.dir, total_steps=80).summary["image_layouts"] == {"observation": "hw"}
