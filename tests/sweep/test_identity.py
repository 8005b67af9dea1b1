"""What makes two trials the same: their settings, their values and the user's code."""

import csv
import functools
import shutil
import socket
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import purerl
from purerl.cli import main
from purerl.envs.classic import CartPole
from purerl.runs.folder import RunFolder
from purerl.sweep import pool
from tests.helpers import checkpoint, metrics
from tests.tasks import Counter, box

QUICK = {"algo": "a2c", "total_steps": 40, "compile": False, "eval": {"episodes": 1}}
OWN_FILE = '''
import gymnasium, numpy as np, purerl

REWARD = 1
MADE = []
UNSEEDED = np.random.default_rng()

def bonus():
    return 0

class Own(gymnasium.Env):
    """One step."""
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    extra = 0

    def reset(self, *, seed=None, options=None):
        MADE.append(UNSEEDED.random())
        return 0, {}

    def step(self, action):
        from own_helper import late
        return 0, REWARD + bonus() + self.extra + late(), True, False, {}

class Mine(purerl.A2C):
    gamma: purerl.core.settings.Fraction = 0.9

gymnasium.register("Own-v0", Own)
'''


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(pool, "available_cores", lambda: 1)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the user's files with one edit, for a process that has not imported them yet."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        sys.modules.pop("own", None), sys.modules.pop("own_helper", None)
        sys.modules["gymnasium"].registry.pop("Own-v0", None)

    def edit(old="", new=""):
        Path("own.py").write_text(OWN_FILE.replace(old, new))
        Path("own_helper.py").write_text("def late():\n    return 0.0\n".replace(old, new))
        forget()

    edit()
    yield edit
    forget()


def sweep(seeds, env="own:Own", **settings):
    trials = [{"seed": seed} for seed in range(seeds)]
    return purerl.train_many(trials, env=env, run_dir="sweep", **QUICK | settings)


def ranking(folder="sweep"):
    main(["report", folder])
    with Path(folder, "report/ranking.csv").open() as file:
        return [(float(row["return_iqm"]), int(row["seeds"])) for row in csv.DictReader(file)]


class Goal(purerl.TensorEnv):
    observation_space, action_space, reset_noise = box(1), box(1), 1

    def __init__(self, pay):
        self.pay = pay

    def reset(self, noise):
        return noise

    def observe(self, state):
        return state

    def step(self, state, action, noise):
        return state, 0 * state[:, 0] + self.pay, state[:, 0] >= 0


def left():
    return Goal(-0.75)


def right():
    return Goal(0.75)


def test_factories_of_one_tensor_environment_each_train_their_own():
    trials = [{"env": env, "seed": seed} for env in (left, right) for seed in range(2)]
    runs = purerl.train_many(trials, **QUICK)
    assert [run.summary["train_return"] for run in runs] == [-0.75, -0.75, 0.75, 0.75]
    assert [run.summary["population"] for run in runs] == [2] * 4


@pytest.mark.slow
def test_a_built_in_environment_with_other_constants_gets_its_own_program(train):
    def fragile():
        env = CartPole()
        env.angle_limit = 0.0
        return env

    settings = {"total_steps": 400, "net": {"hidden": [3]}, "compile": True}
    assert train("a2c", lambda: CartPole(), **settings).summary["train_return"] > 5
    assert train("a2c", fragile, **settings).summary["train_return"] == 1


def test_numpy_numbers_are_saved_as_their_values():
    for values in (np.linspace(1, 3, 3), np.linspace(10, 30, 3)):
        trials = [{"env": {"id": Counter, "kwargs": {"reward": value}}} for value in values]
        runs = purerl.train_many(trials, run_dir="sweep", **QUICK)
        assert [run.score for run in runs] == list(3 * values)
        saved = [RunFolder(run.dir).read_config()["env"]["kwargs"]["reward"] for run in runs]
        assert saved == list(values)


class Paying(Counter):
    def __init__(self, pay):
        super().__init__(length=1, reward=float(pay() if callable(pay) else pay[-1]))


class Purse:
    def __init__(self, pay):
        self.pay = pay

    def __call__(self):
        return self.pay


@pytest.mark.parametrize(
    "env",
    [
        lambda x: {"id": Paying, "kwargs": {"pay": np.r_[np.zeros(2_000), x]}},
        lambda x: {"id": Paying, "kwargs": {"pay": lambda: x}},
        lambda x: {"id": Paying, "kwargs": {"pay": Purse(x)}},
        lambda x: functools.partial(Paying, [x]),
        lambda x: lambda: Paying([x]),
        lambda x: [lambda: Paying([1]), lambda: Paying([2]), lambda: Paying([3])][x - 1],
        Goal,
    ],
)
def test_arrays_functions_and_objects_tell_trials_apart(env):
    def scores(*values):
        trials = [{"env": env(value)} for value in values]
        return purerl.train_many(trials, run_dir="sweep", **QUICK)

    first, second = scores(1, 2), scores(3, 2)
    assert [run.score for run in first + second] == [1, 2, 3, 2]
    assert first[1].dir == second[1].dir
    assert ranking() == [(3, 1), (2, 1), (1, 1)]


def test_a_value_that_cannot_be_read_is_refused():
    with socket.socket() as handle, pytest.raises(purerl.PurerlError, match="cannot be read"):
        sweep(1, {"id": Counter, "kwargs": {"blind": handle}})


@pytest.mark.parametrize(
    ("old", "new", "named", "env"),
    [
        ("REWARD = 1", "REWARD = 100", "own:REWARD", "own:Own"),
        ("    return 0\n", "    return 99\n", "own:bonus", "own:Own"),
        ("extra = 0", "extra = 99", "own:Own.extra", "own:Own-v0"),
        ("REWARD +", "100 +", "own:Own.step", "own:Own-v0"),
        ("return 0.0", "return 99.0", "own_helper", "own:Own"),
    ],
)
def test_results_of_edited_code_are_kept_apart(edit, capsys, old, new, named, env):
    before = sweep(2, env)
    edit(old, new)
    assert [run.score for run in sweep(4, env)] == [100] * 4
    told = capsys.readouterr().err
    assert named in told and "accept_edits=true" in told
    assert [RunFolder(run.dir).read_summary()["eval_return"] for run in before] == [1, 1]
    assert ranking() == [(100, 4), (1, 2)]


def test_comments_and_a_programs_own_state_are_no_edit(edit, capsys):
    first = sweep(2)
    assert sweep(2) == first
    edit('"""One step."""', '"""Just one step."""\n\n    # A comment.')
    assert sweep(2) == first
    assert "change" not in capsys.readouterr().err


@pytest.mark.parametrize("begun_again", [False, True])
def test_the_user_can_vouch_for_an_edit(edit, begun_again):
    first = sweep(2)
    edit("REWARD +", "1 * REWARD +")
    if begun_again:
        sweep(2, max_seconds=1e-9)
    assert sweep(3, accept_edits=True)[:2] == first
    assert sweep(3)[:2] == first
    assert ranking() == [(1, 3)]


def test_a_changed_default_is_told_with_the_way_back(edit, capsys):
    first = sweep(2, algo="own:Mine")
    edit("= 0.9", "= 0.5")
    assert sweep(2, algo="own:Mine")[0].dir != first[0].dir
    assert "add: algo.gamma=0.9 accept_edits=true" in capsys.readouterr().err
    assert sweep(2, algo={"name": "own:Mine", "gamma": 0.9}, accept_edits=True) == first


def test_a_run_resumed_on_edited_code_is_not_pooled(edit, train, capsys):
    for seed in range(2):
        train(env="own:Own", seed=seed, run_dir=f"all/{seed}", **QUICK)
    edit("REWARD = 1", "REWARD = 100")
    purerl.resume("all/1", total_steps=80)
    told = capsys.readouterr().err
    assert "own:REWARD" in told and "changed since" in told
    train(env="own:Own", seed=2, run_dir="all/2", **QUICK | {"total_steps": 80})
    assert ranking("all") == [(100, 1), (100, 1), (1, 1)]


def test_a_resumed_run_keeps_its_arrays(train):
    run = train("a2c", {"id": Paying, "kwargs": {"pay": np.ones(1)}}, total_steps=40)
    with pytest.raises(purerl.PurerlError, match=r"keeps its env\.kwargs\.pay"):
        purerl.resume(run.dir, env={"kwargs": {"pay": np.zeros(1)}})


def test_an_origin_that_was_trained_further_is_another_origin(train):
    origin = train("a2c", total_steps=40)
    (first,) = sweep(1, "CartPole-v1", init_from=origin.dir)
    assert sweep(1, "CartPole-v1", init_from=origin.dir) == [first]
    purerl.resume(origin.dir, total_steps=80)
    assert sweep(1, "CartPole-v1", init_from=origin.dir)[0].dir != first.dir


@pytest.mark.parametrize("has_precision", [True, False])
def test_a_released_sweep_is_found_and_continued(has_precision):
    shutil.copytree(Path(__file__).parents[1] / "runs/format_1/sweep", "sweep")
    finished, unfinished = sorted(Path("sweep").absolute().glob("seed=*"))
    for path in () if has_precision else Path("sweep").glob("*/config.yaml"):
        path.write_text(path.read_text().replace("precision: float32\n", ""))
    rows, saved = metrics(unfinished), (finished / "summary.json").read_bytes()
    assert 0 < checkpoint(unfinished)["env_steps"] < 400
    settings = {"net": {"hidden": [2]}, "total_steps": 400}
    for _ in range(2):
        runs = sweep(3, {"id": "CartPole-v1", "num_envs": 2}, **settings)
        assert [run.dir for run in runs[:2]] == [finished, unfinished]
    assert [run.summary["status"] for run in runs] == ["finished"] * 3
    assert (finished / "summary.json").read_bytes() == saved
    assert metrics(unfinished)[: len(rows)] == rows
    assert [seeds for _, seeds in ranking()] == [3]


class OnlyOne(Counter):
    def __init__(self):
        Path("in use").touch(exist_ok=False)
        super().__init__()

    def close(self):
        Path("in use").unlink()


def test_trials_take_turns_with_a_simulator_of_which_there_can_be_one(monkeypatch):
    monkeypatch.setattr(pool, "available_cores", lambda: 2)
    assert [run.score for run in sweep(3, {"id": OnlyOne, "num_envs": 1})] == [3, 3, 3]


SCRIPT = """
import argparse, functools, importlib, os, sys, gymnasium, numpy, pydantic, purerl
args = argparse.Namespace(pay=0, seeds=int(sys.argv[1]))
RNG = numpy.random.default_rng()

class Settings(pydantic.BaseModel):
    pay: float = 1

@functools.singledispatch
def bonus(action):
    return 0

@bonus.register
def _(action: int):
    return 0.0

class Own(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        pay = args.pay + Settings().pay + bonus(action) + float(os.environ.get("OWN_PAY", 0))
        return 0, pay + importlib.import_module("own_helper").late(), True, False, {}

trials = [{"seed": seed} for seed in range(args.seeds)]
quick = dict(algo="a2c", total_steps=40, compile=False, eval={"episodes": 1}, run_dir="sweep")
runs = purerl.train_many(trials, env=Own, **quick)
"""


def run_script(monkeypatch, seeds, old="", new=""):
    monkeypatch.setattr(sys, "argv", ["script", str(seeds)])
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    exec(SCRIPT.replace(old, new), vars(script))
    return script.runs


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float = 1", "float = 7"),
        ("    return 0.0", "    return 6.0"),
        ("pay=0", "pay=6"),
        ("RNG = ", "os.environ['OWN_PAY'] = '6'; RNG = "),
    ],
)
def test_a_scripts_edits_count_and_its_list_of_seeds_does_not(edit, monkeypatch, old, new):
    monkeypatch.setenv("OWN_PAY", "0")
    (first,) = run_script(monkeypatch, 1)
    assert run_script(monkeypatch, 2)[0] == first
    assert (first.score, run_script(monkeypatch, 1, old, new)[0].score) == (1, 7)


def test_any_edit_to_a_module_that_is_reached_by_name_counts(edit, monkeypatch):
    assert run_script(monkeypatch, 1)[0].score == 1
    edit("return 0.0", "return 6.0")
    assert run_script(monkeypatch, 1)[0].score == 7


def test_forks_do_not_share_the_draws_of_a_modules_generator(edit, monkeypatch):
    monkeypatch.setattr(pool, "available_cores", lambda: 2)
    runs = run_script(monkeypatch, 4, "pay = args.pay", "pay = RNG.random()")
    assert len({run.score for run in runs}) == 4


def test_edits_can_be_accepted_for_trials_that_differ_in_a_lambda_or_a_value(edit):
    def scores(**settings):
        import own

        envs = [functools.partial(own.Own), lambda: own.Own(), lambda: (own.Own(), 1)[0]]
        trials = [{"env": env} for env in envs]
        return purerl.train_many(trials, run_dir="sweep", **QUICK | settings)

    first = scores()
    edit("REWARD +", "1 * REWARD +")
    assert scores(accept_edits=True) == first


def test_a_released_trial_under_a_reward_wrapper_is_scored_again():
    clip = {"name": "ClipReward", "kwargs": {"max_reward": 1}}
    env = {"id": "tests.tasks:Counter", "kwargs": {"reward": 5}, "wrappers": [clip]}
    (run,) = sweep(1, env)
    (run.dir / "provenance.json").unlink()
    old = {key: value for key, value in run.summary.items() if key != "eval_cut_off"}
    RunFolder(run.dir).write_summary(old | {"eval_return": 3.0})
    assert [(each.dir, each.score) for each in sweep(1, env)] == [(run.dir, 15)]
