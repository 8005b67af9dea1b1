"""Small tasks whose values and best returns are known."""

import itertools

import numpy as np
import onnxruntime
import pytest

import purerl
from purerl.core.spec import Spec
from tests.helpers import SMALL_NET, is_finite
from tests.tasks import Counter, Cue

ALGORITHMS = {
    "ppo": {"name": "ppo", "lr": 0.01, "rollout_steps": 8, "minibatch_size": 128},
    "a2c": {
        "name": "a2c",
        "lr": 0.01,
        "rollout_steps": 4,
        "optimizer": "adam",
        "standardize_advantages": True,
    },
    "sac": {
        "name": "sac",
        "lr": 0.01,
        "tau": 0.2,
        "alpha": 0.05,
        "warmup_steps": 256,
        "updates_per_step": 1 / 24,
        "batch_size": 128,
    },
}
MATRIX = [
    (algo, action, list(Cue.OBSERVATIONS)[(i + j) % 3], (i + j) % 2 * 16)
    for (i, algo), (j, action) in itertools.product(enumerate(ALGORITHMS), enumerate(Cue.ACTIONS))
]
SCORED = {"episodes": 100, "every": 10**9}


def test_the_matrix_covers_every_pair_of_values():
    values = [set(column) for column in zip(*MATRIX, strict=True)]
    assert list(map(len, values)) == [3, 5, 3, 2]
    for a, b in itertools.combinations(range(4), 2):
        assert {(case[a], case[b]) for case in MATRIX} == set(
            itertools.product(values[a], values[b])
        )


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "action", "observation", "memory"), MATRIX)
def test_each_pair_of_features_learns_and_plays_the_same_in_onnxruntime(
    train, algo, action, observation, memory
):
    kwargs = {"observation": observation, "action": action, "delay": 2 if memory else 0}
    net = {"hidden": [32], "cnn_features": 32, "memory": memory, "sequence_length": 4, "burn_in": 2}
    run = train(
        ALGORITHMS[algo] | ({"lr": 0.003} if observation == "image" else {}),
        {"id": Cue, "kwargs": kwargs, "num_envs": 32},
        net=net,
        normalize={"observations": True},
        # A2C takes one gradient step where the others take several.
        total_steps=(8_192 if memory else 3_072) * (3 if algo == "a2c" else 1),
        eval=SCORED,
    )
    assert run.score == 1

    policy, env = purerl.load(run.dir), Cue(**kwargs)
    session = onnxruntime.InferenceSession(purerl.export(run.dir).path)
    spec = Spec(env.observation_space, env.action_space)
    for episode in range(10):
        (seen, info), ours, theirs, ended = (
            env.reset(seed=episode),
            None,
            np.zeros((1, 2 * memory), np.float32),
            False,
        )
        while not ended:
            feed = {
                f.name("observation"): np.array([f.pick(seen)], f.space.dtype) for f in spec.fields
            }
            feed |= {"mask": info["action_mask"][None] > 0} if info else {}
            outputs = session.run(None, feed | ({"memory": theirs} if memory else {}))
            chosen, ours = policy.act(seen, ours, info.get("action_mask"))
            for part, output in zip(spec.parts, outputs, strict=False):
                np.testing.assert_allclose(output[0], part.pick(chosen), atol=1e-5, rtol=0)
            theirs = outputs[-1]
            seen, _, ended, _, info = env.step(chosen)


@pytest.mark.parametrize(("memory", "low", "high"), [(16, 1, 1), (0, 0.35, 0.65)])
def test_a_cue_four_steps_back_needs_memory(train, memory, low, high):
    env = {"id": Cue, "kwargs": {"delay": 4, "ragged": True}, "num_envs": 32}
    algo = ALGORITHMS["ppo"] | {"rollout_steps": 13, "minibatch_size": 256}
    run = train(
        algo,
        env,
        net={"hidden": [32], "memory": memory, "sequence_length": 8},
        total_steps=10_000,
        eval=SCORED,
    )
    assert low <= run.score <= high


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(
    ("task", "normalized", "values"),
    [
        ({"length": 5, "blind": True}, False, [10]),
        ({"length": 2, "terminates": True, "reward": 50.0}, True, [95, 50]),
    ],
)
def test_values_reach_what_is_known(train, algo, task, normalized, values):
    """Truncation bootstraps and termination does not. Values are in the task's own units."""
    own = {
        "ppo": {"rollout_steps": 5, "epochs": 6},
        "a2c": {"rollout_steps": 5},
        "sac": {
            "tau": 1.0,
            "alpha": 1e-6,
            "learn_alpha": False,
            "warmup_steps": 0,
            "updates_per_step": 0.2,
            "batch_size": 16,
        },
    }[algo]
    settings = {"name": algo, "gamma": 0.9, "lr": 0.05, "lr_schedule": "linear"} | own
    env = {"id": Counter, "kwargs": task, "num_envs": 2}
    run = train(
        settings,
        env,
        net={"hidden": [32]},
        normalize={"rewards": normalized},
        total_steps=600 if algo == "ppo" else 2_000,
    )
    policy = purerl.load(run.dir)
    assert [policy.value(np.float32([step])) for step in range(len(values))] == pytest.approx(
        values, rel=0.03
    )


def test_one_step_a2c_learns_and_acts_with_the_spaces_offset(train):
    run = train(
        {"name": "a2c", "rollout_steps": 1, "lr": 0.01}, Cue, net=SMALL_NET, total_steps=800
    )
    assert [purerl.load(run.dir).act(np.float32([sign, 1, 0]))[0] for sign in (-1, 1)] == [-1, 1]


@pytest.mark.parametrize(("steps", "size"), [(65, 64), (1, 64), (3, 1)])
def test_awkward_batches_and_equal_advantages_leave_the_weights_finite(train, steps, size):
    env = {"id": Counter, "kwargs": {"length": 1, "terminates": True}, "num_envs": 1}
    run = train(
        {"rollout_steps": steps, "minibatch_size": size, "value_clip": 0.2},
        env,
        total_steps=3 * steps,
    )
    assert is_finite(purerl.load(run.dir).params)


def test_the_actor_and_the_critic_can_have_their_own_rates_and_bounds(train):
    def params(**algo):
        return purerl.load(
            train({"name": "a2c", "optimizer": "sgd"} | algo, Cue, total_steps=1).dir
        ).params

    start, moved = (
        params(lr=0),
        params(lr=1, max_grad_norm=1e-3, critic_lr=2, critic_max_grad_norm=1e-2),
    )
    for network, distance in [("actor", 1e-3), ("critic", 2e-2)]:
        squares = sum(
            (moved[network][name] - value).square().sum() for name, value in start[network].items()
        )
        assert squares.sqrt() == pytest.approx(distance, rel=0.01)


@pytest.mark.slow
def test_the_defaults_solve_cartpole_compiled(tmp_path):
    run = purerl.train(run_dir=tmp_path / "run", eval={"episodes": 100})
    assert (run.summary["compiled"], run.summary["backend"]) == (True, "tensor")
    assert run.score >= 475
