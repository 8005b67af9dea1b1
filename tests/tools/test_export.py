import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import purerl
from tests import modules
from tests.envs.test_sources import mask_in_observation
from tests.helpers import SMALL_NET
from tests.tasks import Anything, Cue, box

PICTURE = box(20, 24, 3, low=0, high=255, dtype=np.uint8)


def signature(values):
    return {value.name: (value.type.removeprefix("tensor"), value.shape) for value in values}


def test_the_default_layout_is_named_after_the_spaces_and_holds_no_path(train, tmp_path):
    seen = spaces.Dict(
        camera=PICTURE, joints=box(3, dtype=np.float64), memory=spaces.Discrete(4, start=1)
    )
    acts = spaces.Dict(grip=spaces.Discrete(3, start=-1), move=box(2, low=0, high=5))
    env = {"id": lambda: Anything(seen, acts), "wrappers": ["RecordEpisodeStatistics"]}
    run = train(
        {"name": "sac", "warmup_steps": 8, "batch_size": 16},
        env,
        net=SMALL_NET | {"memory": 4},
        normalize={"observations": True},
        total_steps=16,
    )
    exported = purerl.export(run.dir, tmp_path / "out/policy.onnx")
    session = onnxruntime.InferenceSession(exported.path)
    assert signature(session.get_inputs()) == {
        "camera": ("(uint8)", ["batch", 20, 24, 3]),
        "joints": ("(double)", ["batch", 3]),
        "observation.memory": ("(int64)", ["batch"]),
        "memory": ("(float)", ["batch", 8]),
    }
    assert signature(session.get_outputs()) == {
        "action.grip": ("(int64)", ["batch"]),
        "action.move": ("(float)", ["batch", 2]),
        "next_memory": ("(float)", ["batch", 8]),
    }
    assert "RecordEpisodeStatistics" in str(exported)
    assert b"purerl/" not in exported.path.read_bytes()
    assert list(exported.path.parent.iterdir()) == [exported.path]


class MaskedMixed(Anything):
    def __init__(self):
        super().__init__(
            spaces.Tuple([PICTURE, box(2, 2)]),
            spaces.Tuple([box(2, low=-30, high=30), spaces.MultiDiscrete([3, 2], start=[5, 5])]),
        )

    def action_masks(self):
        return np.ones(5, bool)


def test_the_unity_layout_matches_its_table_and_samples_from_the_policy(train):
    run = train(
        {"lr": 0.02, "rollout_steps": 4, "initial_log_std": -2},
        MaskedMixed,
        net=SMALL_NET | {"memory": 4, "shared": False},
        total_steps=64,
    )
    exported = purerl.export(run.dir, layout="unity", env=MaskedMixed)
    session = onnxruntime.InferenceSession(exported.path)
    assert onnx.load(exported.path).opset_import[0].version == exported.opset == 15
    assert signature(session.get_inputs()) == {
        "obs_0": ("(float)", ["batch", 3, 20, 24]),
        "obs_1": ("(float)", ["batch", 4]),
        "action_masks": ("(float)", ["batch", 5]),
        "recurrent_in": ("(float)", ["batch", 1, 8]),
    }
    assert signature(session.get_outputs()) == {
        "version_number": ("(float)", [1]),
        "memory_size": ("(float)", [1]),
        "continuous_actions": ("(float)", ["batch", 2]),
        "deterministic_continuous_actions": ("(float)", ["batch", 2]),
        "continuous_action_output_shape": ("(float)", [1]),
        "discrete_actions": ("(int64)", ["batch", 2]),
        "deterministic_discrete_actions": ("(int64)", ["batch", 2]),
        "discrete_action_output_shape": ("(float)", [1, 2]),
        "recurrent_out": ("(float)", ["batch", 1, 8]),
    }

    count, mask = 5_000, np.float32([[1, 0, 1, 1, 1]])
    feed = {
        "obs_0": np.ones((1, 3, 20, 24)),
        "obs_1": np.zeros((1, 4)),
        "action_masks": mask,
        "recurrent_in": np.zeros((1, 1, 8)),
    }
    results = session.run(
        None, {name: array.repeat(count, 0).astype(np.float32) for name, array in feed.items()}
    )
    out = dict(zip((each.name for each in session.get_outputs()), results, strict=True))
    constants = (
        "version_number",
        "memory_size",
        "continuous_action_output_shape",
        "discrete_action_output_shape",
    )
    assert [out[name].tolist() for name in constants] == [[3], [8], [2], [[3, 2]]]
    policy = purerl.load(run.dir)
    nets, state = policy.agent.nets, policy.state
    view = nets.look(
        state.params,
        state,
        (torch.full((1, 20, 24, 3), 255), torch.zeros(1, 2, 2)),
        torch.from_numpy(mask > 0),
        None,
    )
    continuous, discrete = nets.policy(state.params, view)
    shares = (
        np.concatenate(
            [np.bincount(out["discrete_actions"][:, k], minlength=n) for k, n in enumerate((3, 2))]
        )
        / count
    )
    assert shares[1] == 0
    np.testing.assert_allclose(shares, discrete.probabilities()[0], atol=0.035)
    np.testing.assert_allclose(
        np.median(out["continuous_actions"], 0), 30 * continuous.mean[0].clamp(-1, 1), atol=0.5
    )
    np.testing.assert_allclose(
        out["continuous_actions"].std(0), 30 * continuous.log_std.exp(), rtol=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "net"),
    [
        (Cue, {"encoder": modules.Particular}),
        (Cue, {"actor": modules.Whole}),
        (mask_in_observation, {"activation": "swish", "shared": True}),
        (lambda: Anything(box(16, 16, 1, low=0), spaces.MultiBinary(2)), {"cnn": "resnet"}),
        (
            lambda: Anything(box(2, 36, 36, 3, low=0), box(2, low=0, high=9, dtype=np.int32)),
            {"cnn": "nature"},
        ),
    ],
)
def test_other_networks_export_in_both_layouts(train, env, net):
    """`export` itself compares onnxruntime with the policy."""
    algo = {
        "name": "sac",
        "critic_layer_norm": True,
        "warmup_steps": 8,
        "batch_size": 4,
        "replay_size": 99,
    }
    run = train(algo, env, net=SMALL_NET | net, total_steps=16)
    assert [purerl.export(run.dir, layout=layout).opset for layout in ("default", "unity")] == [
        18,
        15,
    ]


def test_a_mismatch_is_an_error_and_writes_nothing(train):
    run = train("a2c", "Pendulum-v1", net={"encoder": modules.BatchDependent}, total_steps=400)
    with pytest.raises(purerl.PurerlError, match="differs from the Python policy"):
        purerl.export(run.dir)
    assert not list(run.dir.glob("*.onnx"))
