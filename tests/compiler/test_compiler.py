import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import purerl
from purerl.compiler import cache, precision, program
from purerl.compiler.native import building, rewrites
from purerl.compiler.program import Program, compile_programs
from purerl.core.trees import tree_leaves
from purerl.training.plan import Plan
from tests.algos.test_purity import DEMOS, EVERYTHING
from tests.helpers import assert_same_bits, assert_trees_close, command, started

SGD = {"optimizer": "sgd", "lr": 1.0, "max_grad_norm": None, "epochs": 1}
"""A step that is the gradient itself."""
ROUNDING = {"atol": 2e-5, "rtol": 1e-3}
IMAGES = {
    "id": "tests.tasks:Cue",
    "kwargs": {"observation": "image", "action": "masked", "delay": 1},
    "num_envs": 4,
}
CASES = {
    "ppo-population": (
        2,
        {"algo": SGD | {"rollout_steps": 8, "minibatch_size": 64}, "env": {"id": "Pendulum-v1"}},
    ),
    "a2c-memory-signals": (
        1,
        EVERYTHING
        | {
            "algo": {"name": "a2c", "rollout_steps": 6, "optimizer": "sgd", "lr": 1.0},
            "rewards": {"gail": {"demos": DEMOS, "vail": True}},
        },
    ),
    "sac-images-memory-population": (
        2,
        {
            "algo": {
                "name": "sac",
                "rollout_steps": 4,
                "warmup_steps": 0,
                "updates_per_step": 1 / 16,
                "batch_size": 8,
            },
            "env": IMAGES,
            "net": {
                "hidden": [8],
                "cnn_features": 8,
                "memory": 4,
                "sequence_length": 2,
                "burn_in": 1,
                "shared": False,
            },
        },
    ),
    "sac-default-widths": (
        1,
        {
            "algo": {
                "name": "sac",
                "rollout_steps": 8,
                "warmup_steps": 0,
                "updates_per_step": 1 / 64,
            },
            "env": {"id": "Pendulum-v1", "num_envs": 8},
            "net": {"hidden": [256, 256]},
        },
    ),
    "sac-redq": (
        1,
        {
            "algo": {
                "name": "sac",
                "rollout_steps": 4,
                "warmup_steps": 0,
                "updates_per_step": 1 / 12,
                "batch_size": 32,
                "num_critics": 3,
                "target_critics": 2,
                "critic_layer_norm": True,
            },
            "env": EVERYTHING["env"],
            "net": {"hidden": [32], "encoder": "tests.modules:Particular"},
        },
    ),
}


def after_learning(folder, members, settings, rounds=1):
    population, team, learner = started(folder, members, **settings)
    for _ in range(rounds):
        for member in population.live.values():
            member.before_rollout()
        population._iterate(team, learner)
    assert (learner.state.updates == rounds).all()
    return learner.rollouts, learner.state, learner.totals.device


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_compiled_equals_eager_in_rollout_gradients_and_state(tmp_path, case):
    """The optimiser's state is part of the state, and its first moment is the gradient."""
    members, settings = CASES[case]
    results = [
        after_learning(tmp_path / str(mode), members, settings | {"compile": mode})
        for mode in (False, True)
    ]
    assert_trees_close(*results, **ROUNDING)


@pytest.mark.parametrize("case", CASES)
def test_a_tape_repeats_what_the_python_does(tmp_path, monkeypatch, case):
    taped = after_learning(tmp_path / "taped", *CASES[case], rounds=3)
    monkeypatch.setattr(Plan, "description", lambda self: None)
    python = after_learning(tmp_path / "plain", *CASES[case], rounds=3)
    assert_trees_close(taped, python, **ROUNDING)


def test_a_users_python_runs_on_every_eager_update(train):
    calls = []

    class Counting(purerl.A2C):
        def value_loss(self, *arguments):
            calls.append(None)
            return super().value_loss(*arguments)

    train(Counting(), total_steps=200)
    assert len(calls) == 5


@pytest.mark.parametrize("mode", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("native", [False, True])
def test_bf16_rounds_wide_matmuls_and_their_gradients_and_nothing_else(monkeypatch, mode, native):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: native)

    def rounded(x):
        return x.bfloat16().float()

    def multiply(x, weight):
        with precision.BFloat16Matmuls():
            return (
                x @ weight,
                x @ weight[:, :8],
                torch.func.grad(lambda w: (x @ w * x).sum())(weight),
            )

    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(2, 32, 32, generator=generator) for _ in range(2))
    wide, narrow, gradient = purerl.jit(purerl.vmap(multiply), compile=mode)(x, weight)
    torch.testing.assert_close(narrow, x @ weight[..., :8])
    for result, left, right in ((wide, x, weight), (gradient, x.mT, x)):
        expected = rounded(left) @ rounded(right)
        torch.testing.assert_close(result, expected, rtol=2**-8, atol=1e-5)
        assert (result - expected).abs().mean() < (result - left @ right).abs().mean()


def test_bf16_trains_images_with_memory_and_keeps_float32_weights(tmp_path):
    members, settings = CASES["sac-images-memory-population"]
    low, exact = (
        after_learning(tmp_path / name, members, settings | {"precision": name})[1]
        for name in ("bf16", "float32")
    )
    assert {leaf.dtype for leaf in tree_leaves(low.params)} == {torch.float32}
    gradients = [state.optimizer["critic"].mean for state in (low, exact)]
    assert 0 < torch.dist(*gradients) < 0.1 * gradients[1].norm()


@pytest.mark.slow
def test_an_index_out_of_range_in_compiled_code_is_an_exception():
    pick = purerl.jit(lambda x, index: x[index], compile=True)
    assert pick(torch.arange(4.0), torch.tensor([1])) == 1
    with pytest.raises(RuntimeError, match="out of bounds"):
        pick(torch.arange(4.0), torch.tensor([4]))


@pytest.mark.slow
def test_numbers_never_recompile_and_a_compiled_run_resumes_exactly(train, monkeypatch):
    first = train(compile=True, total_steps=4_096)
    monkeypatch.setattr(building, "_inductor", None)
    monkeypatch.setattr(program, "lower", None)
    for trial in range(1, 13):
        algo = {
            "lr": trial * 1e-4,
            "gamma": 1 - trial / 100,
            "lr_schedule": "linear",
            "clip_schedule": "cosine",
        }
        run = train(algo, compile=True, seed=trial, total_steps=2_048)
        assert run.summary["compiler"] == "native"
    assert_same_bits(
        first.dir, purerl.resume(train(compile=True, total_steps=2_048).dir, total_steps=4_096).dir
    )


@pytest.mark.slow
def test_an_edit_is_compiled_anew_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    folder = tmp_path / "José's cache"
    monkeypatch.setenv("PURERL_CACHE", folder.name)

    def result(closed_over, shift=0):
        scale = Program(lambda x: [x * closed_over + shift], [torch.ones(2)])
        assert compile_programs([scale], True, 1) == ("native", None)
        scale.run()
        return scale.results[0].tolist()

    assert result(torch.tensor([2.0, 3])) == [2, 3]
    (library,) = folder.glob("kernels/*/loops.so")
    assert folder.stat().st_mode & 0o077 == 0
    damaged = library.read_bytes()[:1000]
    library.unlink()
    library.write_bytes(damaged)
    assert result(torch.tensor([2.0, 3])) == [2, 3]
    assert library.stat().st_size > 1000
    (header,) = folder.glob("kernels/*/header.h.*")
    header.write_bytes(header.read_bytes()[:1000])
    assert result(torch.tensor([2.0, 4])) == [2, 4]
    assert result(torch.tensor([2.0, 4]), shift=1) == [3, 5]


def test_a_users_module_or_loss_is_keyed_on_its_graph(train, monkeypatch):
    keys, scale = [], [1.0]
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(building, "Entry", lambda key: keys[-1].add(key) or cache.Entry(key))

    class Scaled(purerl.A2C):
        def value_loss(self, *arguments):
            return scale[0] * super().value_loss(*arguments)

    for scale[0] in (1.0, 1.0, 2.0):
        keys.append(set())
        train(Scaled(), compile="auto", total_steps=1)
    first, same, edited = keys
    assert first == same != edited


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PURERL_CACHE", str(tmp_path / "file/cache"))
    entry = cache.Entry("key")
    entry.store([Path(__file__)])
    assert cache.Entry("key").is_whole


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "no C++ compiler"),
        pytest.param("false", "compiling failed", marks=[pytest.mark.slow, pytest.mark.thorough]),
    ],
)
def test_without_a_working_compiler_one_line_and_then_eager(tmp_path, compiler, reason):
    options = {"env": os.environ | {"CXX": compiler, "PURERL_CACHE": str(tmp_path / "empty")}}
    arguments = ["train", "algo=a2c", "total_steps=40", "eval.episodes=0"]
    out, err = command(*arguments, **options)
    (line,) = [line for line in err.splitlines() if "eagerly" in line]
    assert reason in line
    assert '"compiled": false' in Path(out.strip(), "summary.json").read_text()
    _, err = command(*arguments, "compile=true", status=1, **options)
    assert "compile=true, but" in err and "Traceback" not in err


def test_the_rewritten_tanh_is_exact_to_rounding():
    x = torch.cat([torch.linspace(-12, 12, 200_001), torch.logspace(-30, 30, 200)])
    torch.testing.assert_close(rewrites.tanh(x).double(), x.double().tanh(), rtol=5e-7, atol=0)
    assert rewrites.tanh(x).abs().max() <= 1


def test_a_result_that_is_a_view_keeps_its_values():
    tail = Program(lambda x: [(x + 1)[1:], x[:1]], [torch.arange(3.0)], description="tail")
    compile_programs([tail], False, 1)
    tail.run()
    assert [x.tolist() for x in tail.results] == [[2, 3], [0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "compiler"),
    [
        ("torch.__version__ = type(torch.__version__)('9.0.0')", "torch"),
        # Inductor's own lowering needs the name too, so it goes first.
        ("import torch._inductor.lowering as x; del x.inductor_prims.force_stride_order", "torch"),
        ("sys.modules['purerl.compiler.tape'] = None", "eager"),
    ],
)
def test_a_missing_private_name_moves_down_the_chain(tmp_path, missing, compiler):
    train = "purerl.train('a2c', total_steps=80, net={'hidden': []}, eval={'episodes': 0}).summary"
    script = f"import sys, torch; {missing}; import purerl; s = {train}; print(s['compiler'])"
    environment = os.environ | {"PURERL_CACHE": str(tmp_path / "empty")}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == compiler


@pytest.mark.slow
@pytest.mark.thorough
def test_plain_torch_compile_equals_eager_and_resumes_exactly(tmp_path, train):
    members, settings = CASES["sac-default-widths"]
    results = [
        after_learning(tmp_path / str(mode), members, settings | {"compile": mode})
        for mode in (False, "torch")
    ]
    assert_trees_close(*results, **ROUNDING)
    whole, half = (train(compile="torch", total_steps=steps) for steps in (2_048, 1_024))
    assert purerl.resume(half.dir, total_steps=2_048).summary["compiler"] == "torch"
    assert_same_bits(whole.dir, half.dir)
