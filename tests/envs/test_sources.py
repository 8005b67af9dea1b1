import dataclasses
import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import purerl
from tests import tasks
from tests.helpers import EAGER, SMALL_NET, assert_same_bits, collected, command, metrics
from tests.tasks import TAXI, Counter, Cue, Faulty

SHORT = {"rollout_steps": 12, "epochs": 1}


def vector(mode, make=Counter, count=2):
    return SyncVectorEnv([make] * count, autoreset_mode=mode)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_only_real_transitions_count_in_each_autoreset_mode(tmp_path, train, mode, in_place):
    env = functools.partial(vector, mode, functools.partial(Counter, in_place=in_place))
    rollout = collected(tmp_path, algo=SHORT, env={"id": env}).rollouts[0]
    pairs = np.stack([rollout.observation[0], rollout.next_observation[0]], -1)[
        rollout.valid
    ].reshape(-1, 2)
    assert set(map(tuple, pairs)) == {(0, 1), (1, 2), (2, 3)}
    assert (rollout.start[rollout.valid] == (pairs[:, 0] == 0)).all()

    run = train(SHORT, env, normalize={"observations": True}, total_steps=1, eval={"episodes": 3})
    moments = purerl.load(run.dir).state.tracked.observations[0]
    assert (
        run.summary["env_steps"] == moments.seen == (18 if mode is AutoresetMode.NEXT_STEP else 24)
    )
    assert (moments.mean, run.score) == (pytest.approx(1), 3)
    assert metrics(run.dir)[0]["info/success"] == 1


class MaskMethod(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Cue(action="masked", delay=1))

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return self.env.mask


def mask_in_observation():
    env = Cue(action="masked", delay=1)
    space = gymnasium.spaces.Dict(
        observation=env.observation_space, action_mask=gymnasium.spaces.MultiBinary(4)
    )
    return gymnasium.wrappers.TransformObservation(
        env, lambda seen: {"observation": seen, "action_mask": env.mask}, space
    )


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize(
    ("source", "make"),
    [
        ("method", MaskMethod),
        ("observation", mask_in_observation),
        ("info", lambda: Cue(action="masked", delay=1)),
    ],
)
def test_masks_are_found_wherever_they_are_kept(train, source, make, mode):
    """The task itself raises on a forbidden action."""
    env = make if mode is None else functools.partial(vector, mode, make)
    run = train(
        {"name": "sac", "warmup_steps": 100, "updates_per_step": 0.1},
        env,
        net=SMALL_NET,
        total_steps=160,
        eval={"episodes": 4, "deterministic": False},
    )
    assert purerl.load(run.dir).spec.mask_source == source


def test_a_ready_environment_is_used_and_left_open(train):
    env = gymnasium.make_vec("CartPole-v1", 4)
    assert train(SHORT, env, total_steps=100, eval={"episodes": 6}).score > 5
    assert not env.closed
    assert train(SHORT, Counter(), total_steps=24, eval={"episodes": 2}).score == 3


def test_an_environment_that_reuses_its_array_gives_the_same_weights(train):
    runs = [
        train(SHORT, {"id": Counter, "kwargs": {"in_place": flag}}, total_steps=200)
        for flag in (False, True)
    ]
    assert_same_bits(*(run.dir for run in runs))


def test_logged_episodes_are_raw_and_carry_their_final_info(train):
    run = train(SHORT, {"id": Counter, "num_envs": 2}, normalize={"rewards": True}, total_steps=24)
    (row,) = metrics(run.dir)
    assert [row[f"episode/{key}"] for key in ("count", "return", "length")] == [8, 3, 3]
    assert {key: row[key] for key in row if key.startswith("info/")} == {
        "info/success": 1,
        "info/distance": 2.5,
    }


def test_wrappers_apply_in_order_and_come_back_from_the_folder(train):
    wrappers = [
        {"name": "TimeLimit", "kwargs": {"max_episode_steps": 2}},
        "gymnasium.wrappers:TimeAwareObservation",
    ]
    run = train(SHORT, {"id": "tests.tasks:Counter", "wrappers": wrappers}, total_steps=1)
    assert purerl.load(run.dir).spec.observation_space.shape == (2,)
    assert purerl.evaluate(run.dir)["return_mean"] == 2


def test_workers_give_the_same_weights_also_across_a_resume(train):
    env = {"id": "CartPole-v1", "backend": "gymnasium", "num_envs": 5}
    run = train(SHORT, env | {"workers": 2}, total_steps=120)
    purerl.resume(run.dir, total_steps=240)
    assert_same_bits(run.dir, train(SHORT, env, total_steps=240).dir)


def test_workers_find_an_id_that_this_process_registered(train, monkeypatch):
    own = dataclasses.replace(gymnasium.spec("CartPole-v1"), id="OwnPole-v0")
    monkeypatch.setitem(gymnasium.registry, own.id, own)
    runs = [
        train(SHORT, {"id": own.id, "num_envs": 2, "workers": workers}, total_steps=120)
        for workers in (0, 2)
    ]
    assert_same_bits(*(run.dir for run in runs))


def test_workers_find_a_local_file_and_show_its_traceback():
    Path("my_envs.py").write_text(Path(tasks.__file__).read_text())
    _, err = command(
        "train",
        "env.id=my_envs:Faulty",
        "+env.kwargs.fault=raise",
        "env.workers=2",
        *EAGER,
        status=1,
    )
    assert 'my_envs.py", line' in err
    assert "ZeroDivisionError: the simulator broke" in err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan_sight", "Environment 0 returned NaN or infinity in observation at step 39"),
        ("nan_reward", "Environment 0 returned NaN or infinity in reward at step 39"),
        ("stuck", "Environment 0 allows no action at step 40"),
        ("huge_reward", "diverged at step 48: NaN or infinity in train/"),
    ],
)
def test_a_fault_stops_the_run_by_name_and_keeps_the_good_checkpoint(
    tmp_path, train, fault, message
):
    env = {"id": Faulty, "kwargs": {"fault": fault}, "num_envs": 2}
    with pytest.raises(purerl.PurerlError, match=message):
        train(SHORT, env, checkpoint={"every": 1, "keep": 1}, run_dir=tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [
        "step-000000000024.safetensors"
    ]
    assert '"status": "failed"' in (tmp_path / "run/summary.json").read_text()


def test_an_old_gym_environment_is_told_the_fix(train):
    with pytest.raises(purerl.PurerlError, match="old Gym API"):
        train(SHORT, tasks.OldGym)


@pytest.mark.parametrize(
    ("env", "backend"),
    [
        ({}, "tensor"),
        ({"kwargs": {"sutton_barto_reward": True}}, "gymnasium"),
        ({"wrappers": ["FlattenObservation"]}, "gymnasium"),
    ],
)
def test_auto_takes_a_tensor_environment_only_for_the_same_task(train, capsys, env, backend):
    assert train(SHORT, env, total_steps=1).summary["backend"] == backend
    assert ("as a tensor environment" in capsys.readouterr().err) == (backend == "tensor")


def test_a_users_tensor_environment_learns_within_its_mask(train):
    run = train(
        {"lr": 0.01, "rollout_steps": 32}, tasks.TensorCue, total_steps=2_000, eval={"episodes": 50}
    )
    assert run.summary["backend"] == "tensor"
    assert run.score > 0.9
    assert min(row["episode/return"] for row in metrics(run.dir)) > 0


def test_a_tensor_environment_truncates_and_keeps_the_true_next_observation(tmp_path):
    rollout = collected(
        tmp_path, algo={"rollout_steps": 202}, env={"id": "Pendulum-v1", "num_envs": 2}
    ).rollouts[0]
    follows = (rollout.next_observation[0][:-1] == rollout.observation[0][1:]).all((1, 2))
    assert [
        np.flatnonzero(x).tolist() for x in (~follows, rollout.truncated[:, 0], rollout.start[:, 0])
    ] == [[199], [199], [0, 200]]


class OnlyLegal(gymnasium.Wrapper):
    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return super().step(action)


@pytest.mark.parametrize("algo", ["ppo", {"name": "sac", "updates_per_step": 0.01}])
def test_taxi_is_never_sent_a_forbidden_action(train, algo):
    settings = {"total_steps": 4_096, "net": {"hidden": [8]}, "eval": {"episodes": 2}}
    env = {"id": TAXI, "wrappers": [OnlyLegal]}
    assert train(algo, env, **settings).summary["status"] == "finished"
    with pytest.raises(AssertionError):
        train(algo, env | {"use_masks": False}, **settings)
