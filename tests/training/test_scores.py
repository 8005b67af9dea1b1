"""Scores, and the checkpoints that runs go on from."""

import csv
from pathlib import Path

import pytest

import purerl
from purerl.cli import main
from tests.helpers import EAGER, assert_same_bits, assert_trees_close, metrics
from tests.tasks import Counter

SAC = {"name": "sac", "warmup_steps": 16, "batch_size": 8, "updates_per_step": 0.1}


class PaysAtTheEnd(Counter):
    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, 100.0 * truncated, terminated, truncated, info


def test_a_long_episode_is_played_to_its_end(train):
    env = {"id": PaysAtTheEnd, "kwargs": {"length": 12_000}}
    run = train("a2c", env, total_steps=1, eval={"episodes": 1})
    assert (run.score, run.summary["eval_cut_off"]) == (100, 0)


def test_a_score_that_was_cut_says_so_everywhere(train, capsys):
    env = {"id": Counter, "kwargs": {"length": 50}}
    run = train("a2c", env, total_steps=1, eval={"episodes": 2, "max_steps": 9})
    assert "cut off" in capsys.readouterr().err
    assert (run.summary["eval_cut_off"], run.summary["best_eval_cut_off"]) == (2, 2)
    main(["report", str(run.dir)])
    assert "final eval (cut off)" in capsys.readouterr().out
    for name in ("runs.csv", "ranking.csv"):
        with (run.dir / "report" / name).open() as file:
            assert [row["episodes_cut_off"] for row in csv.DictReader(file)] == ["2"]


@pytest.mark.parametrize("total_steps", [40, 80])
def test_scores_are_taken_again_when_the_evaluation_changes(train, total_steps):
    env = {"id": Counter, "kwargs": {"length": 500, "reward": -1.0}}
    run = train("a2c", env, total_steps=40, eval={"episodes": 1, "max_steps": 50})
    assert run.summary["best_eval_return"] == -50
    run = purerl.resume(run.dir, total_steps=total_steps, eval={"max_steps": 1_000})
    assert run.summary["best_eval_return"] == run.score == -500
    assert purerl.evaluate(run.dir, 1, which="best")["return_mean"] == -500
    assert (metrics(run.dir)[-1]["eval/return"], metrics(run.dir)[-1]["eval/cut_off"]) == (-500, 0)


@pytest.mark.parametrize("damaged", ["step-*", "replay/*", "best*"])
def test_a_damaged_checkpoint_gives_way_to_an_older_one(train, capsys, damaged):
    settings = {"net": {"hidden": [4]}, "checkpoint": {"every": 64}, "eval": {"episodes": 1}}
    unbroken, broken = (train(SAC, total_steps=steps, **settings) for steps in (256, 128))
    newest = max(broken.dir.glob(f"checkpoints/{damaged}"))
    newest.write_bytes(newest.read_bytes()[:-100])
    assert purerl.load(broken.dir).act([0, 0, 0, 0])[0] in (0, 1)
    purerl.resume(broken.dir, total_steps=256)
    assert f"{newest.name} is cut short" in capsys.readouterr().err
    assert_same_bits(unbroken.dir, broken.dir)


def test_init_from_brings_the_origins_network(train):
    origin = train("a2c", total_steps=40, net={"hidden": [64, 64, 64], "activation": "relu"})
    main(["train", "algo.lr=0", f"init_from={origin.dir}", "total_steps=1", "run_dir=b", *EAGER])
    theirs, ours = purerl.load(origin.dir), purerl.load("b")
    assert_trees_close(ours.params, theirs.params, rtol=0, atol=0)
    assert ours.value([1, 1, 1, 1]) != 0 and ours.agent.nets.net == theirs.agent.nets.net
    with pytest.raises(purerl.PurerlError, match="have no place"):
        train(init_from=origin.dir, net={"hidden": [64, 64]})


def test_init_from_refuses_to_drop_memory(train):
    origin = train("a2c", total_steps=40, net={"memory": 64})
    with pytest.raises(purerl.PurerlError, match=r"net\.memory=64"):
        train("a2c", init_from=origin.dir)
    assert not Path("run1").exists()


@pytest.mark.parametrize(
    ("algo", "key", "value", "read"),
    [
        ("sac", "alpha", 1.0, lambda params: params["log_alpha"].exp()),
        ("ppo", "initial_log_std", 0.0, lambda params: params["actor"]["log_std"]),
    ],
)
def test_a_setting_given_beside_init_from_is_used(train, algo, key, value, read):
    origin = train({"name": algo, key: 0.25}, "Pendulum-v1", total_steps=1, net={"hidden": [4]})
    inherited = float(read(purerl.load(origin.dir).params))
    start = ["train", f"algo={algo}", "env.id=Pendulum-v1", f"init_from={origin.dir}", *EAGER]
    for folder, given, expected in (("a", [], inherited), ("b", [f"algo.{key}={value}"], value)):
        main([*start, "algo.lr=0", "total_steps=1", f"run_dir={folder}", *given])
        assert float(read(purerl.load(folder).params)) == expected
