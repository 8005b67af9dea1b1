import errno
import logging
import os
import random
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import purerl
from purerl.runs.checkpoints import Checkpoints
from purerl.runs.folder import RunFolder
from tests.algos.test_purity import EVERYTHING
from tests.helpers import (
    EAGER,
    SMALL_NET,
    assert_same_bits,
    assert_trees_close,
    checkpoint,
    command,
    metrics,
    start,
    wait_until,
)
from tests.tasks import TAXI, Counter, Cue, Faulty, SavedWalk
from tests.wandb_files import read_offline_run

PPO = {"rollout_steps": 16, "epochs": 2, "minibatch_size": 48}
SAC = {
    "name": "sac",
    "warmup_steps": 64,
    "updates_per_step": 0.1,
    "batch_size": 16,
    "replay_size": 200,
}
NORMALIZED = {"normalize": {"observations": True, "rewards": True}, "net": SMALL_NET}
MEMORY = {"net": {"hidden": [8], "memory": 4, "sequence_length": 4, "burn_in": 2}}
LONG_RUN = [
    "train",
    "env.backend=gymnasium",
    "algo.rollout_steps=16",
    "algo.lr_schedule=linear",
    "total_steps=10240",
    "log.every=128",
    *EAGER,
]


def learned(rows):
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        (PPO, {"id": "CartPole-v1", "backend": "gymnasium"}, NORMALIZED),
        (PPO, "CartPole-v1", MEMORY),
        (PPO, TAXI, {"rewards": {"rnd": {}, "curiosity": {}}}),
        (
            {"name": "a2c", "rollout_steps": 8},
            {
                "id": SavedWalk,
                "wrappers": [{"name": "TimeLimit", "kwargs": {"max_episode_steps": 7}}],
            },
            {},
        ),
        (SAC, {"id": "Pendulum-v1", "backend": "gymnasium"}, NORMALIZED),
        (SAC, "CartPole-v1", MEMORY),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one(train, capsys, algo, env, settings):
    unbroken, broken = (
        train(algo, env, total_steps=steps, log={"every": 128}, **settings) for steps in (640, 256)
    )
    purerl.resume(broken.dir, total_steps=384)
    assert purerl.resume(broken.dir, total_steps=640).summary["status"] == "finished"
    assert_same_bits(unbroken.dir, broken.dir)
    assert learned(metrics(unbroken.dir)) == learned(metrics(broken.dir))
    assert "restart" not in capsys.readouterr().err


class SavedCue(Cue):
    def state_dict(self):
        return {"cue": self.cue, "age": self.age, "length": self.length}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("algo", [{"rollout_steps": 6}, SAC | {"rollout_steps": 6}])
def test_signals_and_cloning_resume_exactly_once_their_arrays_are_given_again(train, algo):
    settings = EVERYTHING | {"env": EVERYTHING["env"] | {"id": SavedCue}}
    unbroken, broken = (train(algo, total_steps=steps, **settings) for steps in (144, 90))
    with pytest.raises(purerl.PurerlError, match="demonstrations were arrays"):
        purerl.resume(broken.dir, total_steps=144, env=SavedCue)
    purerl.resume(
        broken.dir,
        total_steps=144,
        env=SavedCue,
        rewards=settings["rewards"],
        cloning=settings["cloning"],
    )
    assert_same_bits(unbroken.dir, broken.dir)


def test_intervals_change_no_weight_and_another_seed_does(train):
    plain = train(PPO, total_steps=512)
    busy = train(
        PPO,
        total_steps=512,
        eval={"episodes": 2, "every": 128, "deterministic": False},
        log={"every": 1},
        checkpoint={"every": 128},
    )
    assert_same_bits(plain.dir, busy.dir)
    with pytest.raises(AssertionError):
        assert_same_bits(plain.dir, train(PPO, total_steps=512, seed=1).dir)


def test_an_unknown_simulator_restarts_its_episode_and_says_so(train, capsys):
    run = train(PPO, {"id": Counter, "kwargs": {"length": 20}}, total_steps=128)
    purerl.resume(run.dir, total_steps=384)
    assert "open episodes restart" in capsys.readouterr().err
    assert metrics(run.dir)[-1]["episode/length"] == 20


def test_a_falling_rate_goes_on_from_where_it_was_in_a_new_process(tmp_path, train):
    def stopped_at(at, folder):
        env = {
            "id": "tests.tasks:Faulty",
            "kwargs": {"fault": "interrupt", "at": at},
            "num_envs": 1,
        }
        train(
            {"lr": 1e-3, "lr_schedule": "linear", "rollout_steps": 1024, "epochs": 1},
            env,
            total_steps=10_240,
            run_dir=tmp_path / folder,
        )

    with pytest.raises(KeyboardInterrupt):
        stopped_at(5_000, "broken")
    saved = checkpoint(tmp_path / "broken")
    assert (saved["env_steps"], saved["numbers"]["lr"]) == (5_120, 5e-4)
    command("resume", "broken")
    stopped_at(-1, "unbroken")
    assert (metrics("broken")[-1]["env_steps"], metrics("broken")[-1]["train/lr"]) == (10_240, 0)
    assert_same_bits("broken", "unbroken")


def test_a_longer_run_follows_the_schedule_of_its_new_length(train):
    run = train(PPO | {"lr": 1e-3, "lr_schedule": "linear"}, total_steps=256, log={"every": 128})
    before = purerl.load(run.dir).params["actor"]["head.weight"]
    purerl.resume(run.dir, total_steps=512)
    assert [row["train/lr"] for row in metrics(run.dir)] == [5e-4, 0, 2.5e-4, 0]
    assert not torch.equal(purerl.load(run.dir).params["actor"]["head.weight"], before)


@pytest.mark.slow
def test_signals_and_kills_lose_nothing(tmp_path):
    command(*LONG_RUN, "run_dir=unbroken")
    folder = RunFolder("broken")
    arguments = [*LONG_RUN, "run_dir=broken", "checkpoint.every=128"]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        rows, process = len(folder.read_metrics()), start(*arguments)
        wait_until(lambda rows=rows: len(folder.read_metrics()) > rows + 3)
        with pytest.raises(purerl.PurerlError, match="Another process is training"):
            process.send_signal(signal.SIGSTOP)
            purerl.resume("broken")
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        _, err = process.communicate()
        if number != signal.SIGKILL:
            assert (process.returncode, f"purerl resume {tmp_path}/broken" in err) == (
                128 + number,
                True,
            )
        assert folder.read_summary()["status"] == "interrupted"
        arguments = ["resume", "broken"]
    command(*arguments)
    assert_same_bits("broken", "unbroken")
    assert learned(metrics("broken")) == learned(metrics("unbroken"))


def test_no_environment_worker_outlives_a_kill():
    process = start(*LONG_RUN, "total_steps=1e9", "env.workers=2", "run_dir=run")
    wait_until(lambda: RunFolder("run").read_metrics())
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=30)  # Its pipes close when the workers have gone too.
    assert len(workers) == 2


def test_a_crash_after_a_checkpoint_logs_each_step_once_and_continues_one_wandb_run(
    tmp_path, train
):
    env = {"id": Faulty, "kwargs": {"fault": "raise", "at": 261}, "num_envs": 1}
    settings = {
        "log": {"every": 20},
        "checkpoint": {"every": 200},
        "wandb": {"mode": "offline"},
        "run_dir": "run",
    }
    with pytest.raises(ZeroDivisionError):
        train({"rollout_steps": 20, "lr": 0.002}, env, total_steps=400, **settings)
    assert metrics("run")[-1]["env_steps"] == 260
    Path("mended").touch()
    purerl.resume("run", eval={"episodes": 1})
    steps = list(range(20, 401, 20))
    assert [row["env_steps"] for row in metrics("run")] == steps
    mirrored = read_offline_run(tmp_path / "run")
    assert sorted({row["env_steps"] for row in mirrored.history}) == steps
    assert (mirrored.config["algo"]["lr"], mirrored.summary["status"], len(mirrored.artifacts)) == (
        0.002,
        "finished",
        1,
    )


def test_a_full_disk_keeps_the_last_checkpoint_and_names_the_way_on(train, monkeypatch):
    run, write = train(PPO, total_steps=128), Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(purerl.PurerlError, match=r"disk is full.*purerl resume"),
    ):
        patch.setattr(Path, "write_bytes", write_half)
        purerl.resume(run.dir, total_steps=256)
    assert os.listdir(run.dir / "checkpoints") == ["step-000000000128.safetensors"]  # noqa: PTH208
    assert_same_bits(purerl.resume(run.dir).dir, train(PPO, total_steps=256).dir)


def test_resume_refuses_to_become_another_run(train):
    run = train(PPO, total_steps=256)
    with pytest.raises(purerl.PurerlError, match=r"keeps its algo\.lr"):
        purerl.resume(run.dir, algo={"lr": 0.5})
    with pytest.raises(purerl.PurerlError, match="already taken 256"):
        purerl.resume(run.dir, total_steps=10)
    assert purerl.resume(run.dir).summary["status"] == "finished"
    assert len(metrics(run.dir)) == 1


def test_a_function_as_a_schedule_is_used_and_must_be_given_again(train):
    algo = purerl.PPO(**PPO, lr=1e-3, lr_schedule=lambda progress: 1 + progress)
    run = train(algo, total_steps=128)
    assert metrics(run.dir)[-1]["train/lr"] == 2e-3
    with pytest.raises(purerl.PurerlError, match="lr_schedule is the function"):
        purerl.resume(run.dir, total_steps=256)
    assert purerl.resume(run.dir, total_steps=256, algo=algo).summary["env_steps"] == 256


def test_a_new_run_starts_from_anothers_weights(train):
    first = train(PPO, total_steps=256, **NORMALIZED)
    second = train(PPO | {"lr": 0}, total_steps=128, seed=5, init_from=first.dir, **NORMALIZED)
    assert_trees_close(
        purerl.load(second.dir).params, purerl.load(first.dir).params, rtol=0, atol=0
    )
    assert purerl.load(second.dir).state.tracked.observations[0].seen == 256 + 128
    with pytest.raises(purerl.PurerlError, match="expects normalised observations"):
        train(PPO, init_from=first.dir, net=SMALL_NET)
    with pytest.raises(purerl.PurerlError, match="does not fit"):
        train(PPO, "Acrobot-v1", init_from=first.dir, **NORMALIZED)


def test_runs_get_folders_of_their_own_and_a_used_one_is_refused(train):
    first, second = (train(PPO, total_steps=1, run_dir=None) for _ in range(2))
    assert first.dir != second.dir
    with pytest.raises(purerl.PurerlError, match="purerl resume"):
        train(PPO, run_dir=first.dir)


def test_max_seconds_stops_with_a_score_and_a_checkpoint(train):
    run = train(PPO, total_steps=10**9, max_seconds=0.2, eval={"episodes": 1})
    assert (run.summary["status"], run.score > 0) == ("interrupted", True)
    assert checkpoint(run.dir)["env_steps"] == run.summary["env_steps"] > 0


def test_the_best_policy_is_kept_beside_the_last(train):
    run = train(
        PPO | {"lr": 0.3},
        total_steps=1_280,
        eval={"episodes": 3, "every": 128},
        checkpoint={"every": 128},
    )
    scores = [row["eval/return"] for row in metrics(run.dir)]
    assert (
        purerl.evaluate(run.dir, 3, which="best")["return_mean"]
        == max(scores)
        == run.summary["best_eval_return"]
    )
    assert purerl.evaluate(run.dir, 3)["return_mean"] == scores[-1] == run.score
    assert len(Checkpoints(RunFolder(run.dir)).all()) == 2


def test_the_python_api_leaves_global_state_alone(train):
    def snapshot():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            Path.cwd(),
            generators,
            handlers,
            list(logging.root.handlers),
            torch.get_num_threads(),
            dict(os.environ),
        )

    before = snapshot()
    purerl.load(train(PPO, total_steps=128, threads=2, eval={"episodes": 1}).dir).act(
        np.zeros(4), deterministic=False
    )
    assert snapshot() == before


def test_a_finished_run_can_be_scored_later_without_losing_its_last_row(train):
    run = train(PPO, total_steps=128)
    (before,) = metrics(run.dir)
    score = purerl.resume(run.dir, eval={"episodes": 2}).score
    (after,) = metrics(run.dir)
    assert after.items() > (before | {"eval/return": score}).items()


def test_a_run_that_failed_before_its_first_step_does_not_use_up_its_folder(train, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(purerl.PurerlError, match="compile=true, but"):
        train(PPO, net={"hidden": [3]}, compile=True, run_dir="run")
    assert train(PPO, total_steps=1, run_dir="run").summary["status"] == "finished"
