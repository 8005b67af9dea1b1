"""The workers that a run takes by default, which must change nothing but its speed."""

import errno
import os
import sys

import gymnasium
import psutil
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

import purerl
from purerl.runs.folder import RunFolder
from purerl.system import processes
from purerl.training import population
from tests.helpers import EAGER, assert_same_bits, metrics, start, started, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has them by default.")
SHORT = {"rollout_steps": 20, "epochs": 1}
HOPPER = {"id": "Hopper-v5", "num_envs": 5}


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    def set_cores(count):
        monkeypatch.setattr(population, "available_cores", lambda: count)

    set_cores(3)
    return set_cores


def forks_of(folder, members=1, **settings):
    before = set(psutil.Process().children())
    run, *_ = started(folder, members, **settings)
    forks = set(psutil.Process().children()) - before
    run._close_members()
    assert set(psutil.Process().children()) <= before
    return len(forks)


def logged(run):
    timed = ("second", "time/")
    rows = metrics(run.dir)
    return [{k: v for k, v in row.items() if not any(t in k for t in timed)} for row in rows]


class OwnHopper(HopperEnv):
    pass


def with_wrapper(name, **kwargs):
    return {"env": HOPPER | {"wrappers": [{"name": name, "kwargs": kwargs}]}}


@pytest.mark.parametrize(
    ("settings", "forks"),
    [
        ({}, 2),
        ({"threads": 2}, 1),
        ({"env": HOPPER | {"num_envs": 4}}, 1),
        (with_wrapper("NormalizeReward"), 2),
        ({"threads": 1}, 0),
        ({"members": 2}, 0),
        ({"algo": "sac"}, 0),
        ({"env": HOPPER | {"workers": 0}}, 0),
        ({"env": HOPPER | {"num_envs": 1}}, 0),
        ({"env": HOPPER | {"kwargs": {"render_mode": "rgb_array"}}}, 0),
        ({"env": {"id": "CartPole-v1", "backend": "gymnasium"}}, 0),
        ({"env": {"id": OwnHopper}}, 0),
        ({"env": {"id": lambda: gymnasium.make("Hopper-v5")}}, 0),
        (with_wrapper("TransformReward", func=lambda reward: reward), 0),
    ],
)
def test_only_a_lone_run_on_gymnasiums_own_simulators_forks(tmp_path, settings, forks):
    assert forks_of(tmp_path, **{"env": HOPPER} | settings) == forks


@pytest.mark.parametrize(("ticks", "wrappers"), [(1, []), (20, ["NormalizeReward"])])
def test_a_run_has_the_same_bits_and_logs_on_any_cores_also_across_resumes(
    train, cores, ticks, wrappers
):
    algo, env = SHORT | {"rollout_steps": ticks}, HOPPER | {"wrappers": wrappers}
    settings = {"threads": None, "log": {"every": 100}, "eval": {"episodes": 4, "every": 100}}
    alone = train(algo, env | {"workers": 0}, total_steps=400, **settings)
    run = train(algo, env, total_steps=100, **settings)
    for count, steps in ((1, 200), (2, 300), (5, 400)):
        cores(count)
        run = purerl.resume(run.dir, total_steps=steps)
    assert_same_bits(run.dir, alone.dir)
    assert logged(run) == logged(alone)
    assert {"info/x_position", "eval/return"} <= logged(run)[-1].keys()


def test_a_sweep_takes_the_default_for_the_same_trial_as_no_workers(tmp_path):
    settings = {"total_steps": 20, "compile": False, "eval": {"episodes": 0}, "algo": SHORT}
    runs = [
        purerl.train_many([settings | {"env": HOPPER | own}], run_dir=tmp_path / "sweep")[0]
        for own in ({"workers": 0}, {})
    ]
    assert runs[0].dir == runs[1].dir
    assert RunFolder(runs[1].dir).read_config()["env"]["workers"] == 0


def test_a_run_that_cannot_fork_stays_in_one_process(tmp_path, monkeypatch):
    def refuse():
        raise OSError(errno.EAGAIN, "no more processes")

    monkeypatch.setattr(os, "fork", refuse)
    assert forks_of(tmp_path, env=HOPPER) == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "died with exit code 7")],
)
def test_a_forks_failure_ends_the_run_and_its_other_forks(train, monkeypatch, fault, message):
    parent, step = os.getpid(), HopperEnv.step
    monkeypatch.setattr(
        HopperEnv, "step", lambda *given: step(*given) if os.getpid() == parent else fault()
    )
    before = set(psutil.Process().children())
    with pytest.raises(Exception, match=message):
        train(SHORT, HOPPER, threads=None)
    assert set(psutil.Process().children()) <= before


@pytest.mark.skipif(processes.available_cores() < 2, reason="One core gets no fork.")
def test_no_fork_outlives_a_kill():
    process = start("train", "env.id=Hopper-v5", "total_steps=1e9", "run_dir=run", *EAGER)
    wait_until(lambda: RunFolder("run").read_metrics())
    forks = psutil.Process(process.pid).children()
    process.kill()
    process.communicate(timeout=30)  # Its pipes close when the forks have gone too.
    assert forks


@pytest.mark.parametrize(("quota", "most"), [("150000 100000", 1), ("max 100000", None)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, quota, most):
    monkeypatch.setattr(processes, "CPU_QUOTA", tmp_path / "cpu.max")
    processes.CPU_QUOTA.write_text(quota)
    assert processes.available_cores() == (most or len(os.sched_getaffinity(0)))
