"""What needs a real GPU. `test_device.py` has what a CPU can check in its place."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import purerl
from purerl.core.trees import tree_leaves, tree_map
from purerl.system.isolation import isolated
from tests.algos.test_purity import EVERYTHING
from tests.compiler.test_compiler import CASES, after_learning
from tests.helpers import assert_same_bits, assert_trees_close, command

# Unlike `is_available`, counting leaves CUDA able to start in a fork.
pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
GPU = {"device": "cuda", "compile": True}
CLOSE = {"atol": 1e-4, "rtol": 1e-2, "check_device": False}
SAC = {"name": "sac", "warmup_steps": 64, "updates_per_step": 0.25}


@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_three_iterations_equal_those_of_the_cpu(tmp_path, case, mode):
    members, settings = CASES[case]
    if "lr" in settings["algo"]:  # At a rate of 1, rounding would grow from step to step.
        settings = settings | {"algo": settings["algo"] | {"lr": 1e-3}}
    with isolated():
        own = settings | GPU | {"compile": mode}
        on_gpu = after_learning(tmp_path / "gpu", members, own, rounds=3)
    assert_trees_close(on_gpu, after_learning(tmp_path / "cpu", members, settings, 3), **CLOSE)


@pytest.mark.parametrize("backend", ["tensor", "gymnasium"])
def test_ppo_solves_cartpole(train, backend):
    run = train(env={"backend": backend}, eval={"episodes": 10}, **GPU)
    assert run.summary["compiler"] == "torch" and run.summary["eval_return"] > 450


def test_a_sweep_trains_as_one_population():
    settings = ["seed=range(32)", "device=cuda", "compile=true", "total_steps=2048"]
    command("train", "-m", *settings, "run_dir=sweep")
    summaries = [json.loads(path.read_text()) for path in Path("sweep").glob("*/summary.json")]
    assert [(each["status"], each["population"]) for each in summaries] == [("finished", 32)] * 32


def test_a_sweep_trains_after_the_script_has_used_the_gpu():
    script = (
        "import purerl, torch; torch.ones(1, device='cuda')\n"
        "runs = purerl.train_many([{'seed': 0}, {'seed': 1}], device='cuda', compile=False,"
        " total_steps=1024, run_dir='sweep')\n"
        "assert [run.summary['status'] for run in runs] == ['finished'] * 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("algo", ["ppo", SAC])
def test_a_run_resumes_to_the_bit_and_moves_between_gpu_and_cpu(train, algo):
    whole, half = (train(algo, "Pendulum-v1", total_steps=n, **GPU) for n in (2_048, 1_024))
    assert_same_bits(whole.dir, purerl.resume(half.dir, total_steps=2_048).dir)
    assert all(x.is_cpu and x.isfinite().all() for x in tree_leaves(purerl.load(half.dir).params))
    for steps, device in ((2_056, "cpu"), (3_080, "cuda")):
        run = purerl.resume(half.dir, device=device, compile=False, total_steps=steps)
        assert (run.summary["status"], run.summary["device"]) == ("finished", device)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "classic/tictactoe-v3", "self_play": {}, "net": {"image_layout": "flat"}},
        {"env": "Acrobot-v1", "precision": "bf16"},
        {"env": {"id": "CartPole-v1", "backend": "gymnasium", "workers": 2}, "compile": False},
        EVERYTHING | {"compile": False},
        EVERYTHING | {"compile": False, "algo": SAC},
    ],
    ids=["self-play", "bf16", "workers", "every signal", "every signal in sac"],
)
def test_features_train_and_are_scored(train, settings):
    run = train(total_steps=1_024, eval={"episodes": 2}, **GPU | settings)
    assert run.summary["status"] == "finished" and np.isfinite(run.summary["eval_return"])


@pytest.mark.parametrize("algo", ["ppo", SAC | {"warmup_steps": 0, "replay_size": 1_000}])
def test_jit_of_a_population_equals_the_cpu_and_is_saved(algo):
    def trained(device, transform):
        trainer = purerl.Trainer(algo, "Pendulum-v1", device=device, net={"hidden": [16]})
        states, rng = purerl.stack([*map(trainer.init, range(2))]), np.random.default_rng(0)
        step = transform(purerl.vmap(trainer.step))
        for _ in range(2):
            states, _ = step(states, purerl.stack([trainer.noise(rng) for _ in range(2)]))
        return trainer, purerl.unstack(states)[1]

    trainer, state = trained("cuda", lambda step: purerl.jit(step, compile=True))
    assert_trees_close(state.params, trained("cpu", lambda step: step)[1].params, **CLOSE)
    policies = trainer.policy(state), purerl.load(trainer.save(state, "saved"))
    np.testing.assert_allclose(*(policy.act([1.0, 0, 0])[0] for policy in policies), atol=1e-6)


def test_an_environment_stepped_by_hand_takes_arrays_of_the_host():
    trainer = purerl.Trainer("a2c", {"backend": "gymnasium", "num_envs": 2}, device="cuda")
    state, rng, rollout = trainer.init(), np.random.default_rng(0), []
    act, seen, no = purerl.jit(trainer.act, True), np.ones((2, 4), np.float32), np.zeros(2, bool)
    for t in range(trainer.rollout_steps):
        given = state, seen * t, no, trainer.act_noise(rng)
        state, _, decision = act(*given)
        assert_trees_close(decision, trainer.act(*given)[2])
        rollout.append(trainer.transition(decision, seen, np.ones(2), no, no))
    state, _ = trainer.learn(state, purerl.stack(rollout), trainer.learn_noise(rng))
    assert tree_map(lambda leaf: leaf.device.type, state) == tree_map(lambda _: "cuda", state)


def test_bench_times_each_kernel():
    figures = purerl.bench("a2c", device="cuda")
    assert all(own["torch"] and own["native"] is None for own in figures.values())
    assert all(own["largest_difference"] < 1e-4 for own in figures.values())


def test_input_too_large_for_the_gpu_is_refused_at_once(train):
    with pytest.raises(purerl.PurerlError, match="replay_size"):
        train({"name": "sac", "replay_size": 10**10}, "Pendulum-v1", **GPU)
