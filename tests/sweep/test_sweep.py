import itertools
import json
import math
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

import purerl
from purerl.cli import main
from purerl.runs.folder import RunFolder
from purerl.sweep import pool
from purerl.sweep.plugin import PopulationLauncher
from purerl.sweep.trials import most_trials
from tests.algos.test_purity import EVERYTHING
from tests.helpers import (
    EAGER,
    SMALL_NET,
    assert_same_bits,
    checkpoint,
    command,
    metrics,
    saved_state,
    start,
    wait_until,
)
from tests.wandb_files import read_offline_run

QUICK = {"compile": False, "eval": {"episodes": 0}}
ALGORITHMS = {
    "ppo": {"rollout_steps": 6, "epochs": 1},
    "a2c": {"name": "a2c", "rollout_steps": 6},
    "sac": {
        "name": "sac",
        "rollout_steps": 6,
        "warmup_steps": 0,
        "updates_per_step": 1 / 18,
        "batch_size": 12,
    },
}
FAULTY = [
    "train",
    "-m",
    "env.id=tests.tasks:Faulty",
    "algo.rollout_steps=8",
    "env.num_envs=2",
    "total_steps=96",
    "checkpoint.every=16",
    "compile=false",
    "eval.episodes=1",
]


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """So that trials of one shape make one population."""
    monkeypatch.setattr(pool, "available_cores", lambda: 1)


def summaries(sweep):
    return {
        path.parent.name.rpartition("-")[0]: json.loads(path.read_text())
        for path in Path(sweep).glob("*/summary.json")
    }


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_members_first_update_equals_that_of_the_trial_alone(train, name):
    own = [
        {"lr": 1e-3},
        {"lr": 3e-3, "gamma": 0.5, "alpha" if name == "sac" else "initial_log_std": 0.3},
    ]
    trials = [
        {"algo": ALGORITHMS[name] | numbers, "seed": seed} for seed, numbers in enumerate(own)
    ]
    runs = purerl.train_many(trials, total_steps=1, **EVERYTHING | QUICK)
    assert runs[1].summary["population"] == 2
    together, alone = (
        saved_state(runs[1].dir),
        saved_state(train(total_steps=1, **EVERYTHING | trials[1]).dir),
    )
    assert together["all/updates"] == 1
    for key in alone:
        # Adam's first step is the sign of the gradient, which rounding can turn where that is
        # nearly 0.
        assert np.isclose(together[key], alone[key], rtol=1e-3, atol=1e-5).mean() >= (
            0.97 if "/params/" in key else 1
        ), key


@pytest.mark.parametrize("name", ALGORITHMS)
def test_changing_or_breaking_a_member_changes_no_bit_of_another(name):
    def first_member(*others):
        trials = [
            {},
            *({"env": {"kwargs": {"fault": fault}}, "algo": {"lr": lr}} for fault, lr in others),
        ]
        shared = {
            "algo": ALGORITHMS[name],
            "env": {"id": "tests.tasks:Faulty", "num_envs": 3},
            "net": SMALL_NET | {"memory": 4, "sequence_length": 3},
        }
        runs = purerl.train_many(
            trials, total_steps=108, checkpoint={"every": 36}, **shared | QUICK
        )
        assert runs[0].summary["population"] == 4
        return runs[0].dir, [run.summary["status"] for run in runs]

    calm, _ = first_member(("none", 0.1), ("none", 0.2), ("none", 0.3))
    stormy, statuses = first_member(("raise", 0.01), ("none", 1e38), ("die", 0.01))
    assert statuses == ["finished", "failed", "failed", "failed"]
    assert_same_bits(calm, stormy)


def test_trials_are_grouped_by_shape_and_a_member_stands_alone(capsys):
    trials = [{"seed": 0}, {"seed": 1}, {"seed": 0, "net": {"hidden": [4]}}, {"seed": 1}]
    runs = purerl.train_many(
        trials, algo=ALGORITHMS["ppo"], total_steps=48, run_dir="sweep", **QUICK
    )
    assert [run.summary["population"] for run in runs] == [2, 2, 1, 2]
    assert runs[1].dir == runs[3].dir
    assert purerl.resume(runs[1].dir, total_steps=96).summary["env_steps"] == 96
    assert "population was 2, now 1" in capsys.readouterr().err
    assert purerl.export(runs[0].dir).path.is_file()


def test_failures_are_listed_and_the_same_command_retries_only_them():
    arguments = [
        *FAULTY,
        "+env.kwargs.fault=none,raise,nan_sight,unseeded,die,outside",
        "run_dir=sweep",
    ]
    _, err = command(*arguments, status=1)
    found = {name.rpartition("=")[2]: summary for name, summary in summaries("sweep").items()}
    assert sorted(fault for fault in found if found[fault]["status"] == "finished") == [
        "none",
        "outside",
        "unseeded",
    ]
    assert all(
        reason in err
        for reason in ("3 of 6 trials failed", "the simulator broke", "NaN", "process died")
    )
    assert "tasks.py" in next(Path("sweep").glob("*raise*/error.txt")).read_text()
    command("report", "sweep")
    ranking = Path("sweep/report/ranking.csv").read_text().splitlines()[1:]
    assert all(any(fault in row for row in ranking[3:]) for fault in ("raise", "nan", "die"))

    Path("mended").touch()
    stamps = {path: path.stat().st_mtime_ns for path in Path("sweep").glob("*none*/**/*")}
    _, err = command(
        *FAULTY, "+env.kwargs.fault=outside,die,unseeded,nan_sight,raise,none", "run_dir=sweep"
    )
    assert "Skipping 3 finished" in err
    assert [summary["status"] for summary in summaries("sweep").values()] == ["finished"] * 6
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


def test_one_bad_trial_stops_the_sweep_before_any_starts():
    _, err = command("train", "-m", "algo.gamma=0.9,1.5", "run_dir=sweep", status=1)
    assert "algo.gamma=1.5" in err and "Traceback" not in err
    assert summaries("sweep") == {}


@pytest.mark.parametrize(
    ("sweeper", "status"), [("a.BasicSweeper", "COMPLETED"), ("a.Other", "FAILED")]
)
def test_a_sweeper_gets_each_score_and_hears_of_failures(sweeper, status):
    launcher = PopulationLauncher()
    launcher.setup(
        hydra_context=Mock(),
        task_function=Mock(run_batch=lambda configs, sweep: [3.0, math.nan]),
        config=Mock(
            hydra=Mock(sweeper=Mock(_target_=sweeper, params=None), overrides=Mock(task=[]))
        ),
    )
    good, bad = launcher.launch([["seed=0"], ["seed=1"]], 0)
    assert (good.return_value, bad.status.name) == (3, status)


def test_each_trial_is_a_wandb_run_in_one_group():
    trials = [
        {"seed": seed, "env": {"kwargs": {"fault": "raise" if seed == 1 else "none"}}}
        for seed in range(3)
    ]
    runs = purerl.train_many(
        trials,
        algo=ALGORITHMS["ppo"],
        env="tests.tasks:Faulty",
        total_steps=200,
        wandb={"mode": "offline"},
        run_dir="seeds",
        **QUICK,
    )
    mirrored = [read_offline_run(run.dir) for run in runs]
    assert [(each.group, each.config["seed"], each.exit_code) for each in mirrored] == [
        ("seeds", 0, 0),
        ("seeds", 1, 1),
        ("seeds", 2, 0),
    ]


@pytest.mark.slow
def test_a_stopped_or_killed_sweep_continues_to_the_same_weights():
    arguments = [
        "train",
        "-m",
        "seed=range(4)",
        "algo.rollout_steps=16",
        "total_steps=7680",
        "log.every=128",
        "checkpoint.every=256",
        *EAGER,
    ]
    command(*arguments, "run_dir=unbroken")

    def rows():
        return sum(len(metrics(path.parent)) for path in Path("broken").glob("*/config.yaml"))

    for number in (signal.SIGINT, signal.SIGKILL):
        before, process = rows(), start(*arguments, "run_dir=broken")
        wait_until(lambda before=before: rows() > before + 20)
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        process.communicate(timeout=30)  # Its pipes close when the workers have gone too.
        assert workers and process.returncode in (130, -9)
        assert {summary["status"] for summary in summaries("broken").values()} == {"interrupted"}
    command(*arguments, "run_dir=broken")
    for folder in Path("unbroken").glob("seed=*"):
        assert_same_bits(folder, Path("broken", folder.name))


@pytest.mark.slow
def test_a_preempted_submitit_job_continues_from_its_checkpoint():
    arguments = ["algo.rollout_steps=16", "total_steps=7680", "log.every=128", "threads=1", *EAGER]
    command("train", *arguments, "run_dir=unbroken")
    process = start("train", "-m", "hydra/launcher=submitit_local", *arguments, "run_dir=sweep")
    wait_until(
        lambda: [path for path in Path("sweep").glob("*/metrics.jsonl") if path.stat().st_size]
    )
    (folder,) = [RunFolder(path.parent) for path in Path("sweep").glob("*/metrics.jsonl")]
    (job,) = [
        each
        for each in psutil.Process(process.pid).children(recursive=True)
        if "submitit.core._submit" in each.cmdline()
    ]
    # What Slurm sends to a job that it pre-empts.
    job.send_signal(signal.SIGTERM)
    wait_until(lambda: folder.read_summary()["env_steps"])
    job.send_signal(signal.SIGUSR2)
    _, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    log = "".join(path.read_text() for path in Path("sweep/.submitit").rglob("*.out"))
    assert "Requeued job" in log
    assert checkpoint(folder.path)["env_steps"] == 7_680
    assert_same_bits(folder.path, "unbroken")


class ReadsItsOwnField(purerl.A2C):
    def policy_loss(self, log_prob, advantage, batch, numbers):
        return -log_prob * advantage, {"seen": torch.ones_like(advantage) * self.entropy_coef}


def test_a_users_algorithm_sees_each_members_numbers_as_its_fields():
    trials = [{"algo": ReadsItsOwnField(entropy_coef=value)} for value in (0.25, 0.5)]
    runs = purerl.train_many(trials, total_steps=1, **QUICK)
    assert [(run.summary["population"], metrics(run.dir)[0]["train/seen"]) for run in runs] == [
        (2, 0.25),
        (2, 0.5),
    ]


@pytest.mark.parametrize(
    "grid", [["seed=range(1000000000000)"], ["seed=range(9000)", "algo.lr=range(0,1,0.0001)"]]
)
def test_too_many_trials_are_refused_before_they_are_listed(grid):
    with pytest.raises(SystemExit, match=f"Run up to {most_trials():,} at a time"):
        main(["train", "-m", *grid])
    with pytest.raises(purerl.PurerlError, match="would not fit"):
        purerl.train_many({"seed": seed} for seed in itertools.count())
    assert not [*Path().iterdir()]
