"""The native runner: its matmuls, its threads, and its way back into Python."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import purerl
from purerl.compiler.native import steps
from purerl.compiler.program import Program, compile_programs
from purerl.system.processes import ask_fork
from tests.helpers import assert_same_bits, started

pytestmark = pytest.mark.slow


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def within(step):
    yield step
    for inner in step.arguments:
        if isinstance(inner, steps.Step):
            yield from within(inner)


def functions(program):
    return [step.function.__name__ for step in within(program.run)]


def check_random_matmuls(count):
    rng = np.random.default_rng(0)

    def laid_out(*shape, may_repeat=True):
        """By rows, by columns, with gaps, or as one row repeated."""
        kind = rng.integers(4 + may_repeat)
        *batch, rows, columns = shape
        if kind == 4:
            return torch.from_numpy(rng.standard_normal(columns, np.float32)).expand(shape)
        size = (*batch, 2 * columns, 2 * rows) if kind % 2 else (*batch, 2 * rows, 2 * columns)
        whole = torch.from_numpy(rng.standard_normal(size, np.float32))
        whole = whole.mT if kind % 2 else whole
        return whole[..., :rows, :columns] if kind < 2 else whole[..., ::2, ::2]

    for _ in range(count):
        rows, inner, columns = np.exp(rng.uniform(0, np.log(700), 3)).astype(int).tolist()
        batch = [[], [1], [2], [3]][rng.integers(4)]
        left, right = laid_out(*batch, rows, inner), laid_out(*batch, inner, columns)
        out = laid_out(*batch, rows, columns, may_repeat=False)
        steps.matmul(left, right, out=out, threads=int(rng.integers(1, 6)))()
        error = (out - left.double() @ right.double()).abs().max()
        assert error < 1e-5 * inner**0.5 + 3e-7 * inner, (left.shape, left.stride(), right.stride())


def test_matmuls_keep_the_digits_of_float32_at_random_shapes_and_strides():
    check_random_matmuls(600)


@pytest.mark.parametrize("instructions", ["AVX2", "SSE41"])
def test_matmuls_on_older_processors(instructions):
    script = "from tests.compiler.test_runner import *; check_random_matmuls(100)"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_fork_and_more_threads_than_cores_give_the_same_bits():
    left, right, out = random((512, 256), (256, 256), (512, 256))
    multiply = steps.matmul(left, right, out=out, threads=4 * os.cpu_count())

    def result():
        out.numpy().fill(0)
        multiply()
        return out.numpy().tobytes()

    assert len({*(result() for _ in range(200)), ask_fork(result)}) == 1


def test_an_error_on_another_thread_or_in_python_reaches_the_caller():
    x, index = torch.arange(4.0), torch.zeros(100_000, dtype=torch.int64)
    pick = Program(lambda x, index: [x[index]], [x, index])
    assert compile_programs([pick], True, 2) == ("native", None)
    index[-1] = 4
    for _ in range(20):
        with pytest.raises(RuntimeError, match="out of bounds"):
            pick.run()
    index[-1] = 3
    pick.run()
    assert pick.results[0].sum() == 3

    calls = []
    with pytest.raises(ZeroDivisionError):
        steps.repeated([lambda: calls.append(1 / (2 - len(calls)))], 5)()
    assert calls == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        steps.concurrent([pick.run, lambda: 1 / 0])()


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 2},
        {"algo": "sac", "env": {"id": "Pendulum-v1"}, "threads": 2},
    ],
    ids=["ppo", "sac"],
)
def test_an_iteration_never_returns_to_python(tmp_path, settings):
    _, _, learner = started(tmp_path, 1, compile=True, **settings)
    assert "matmul" in functions(learner.program) and "python" not in functions(learner.program)
    assert ("concurrent" in functions(learner.program)) == ("algo" not in settings)


def test_a_run_in_shards_resumes_to_the_bit(train):
    whole, half = (train(compile=True, threads=2, total_steps=n) for n in (8_192, 4_096))
    assert_same_bits(whole.dir, purerl.resume(half.dir, total_steps=8_192).dir)


def test_a_matmul_has_only_the_columns_that_are_used():
    def gradients(action, *layers):
        def value(action, layer):
            observation = torch.ones(len(action), layer.shape[1] - action.shape[1])
            return (torch.cat([observation, action], -1) @ layer.T).tanh().sum()

        return tuple(torch.vmap(torch.func.grad(value))(action, layer) for layer in layers)

    action, narrow, wide = (x / 4 for x in random((2, 64, 3), (2, 40, 20), (2, 40, 50)))
    columns = Program(gradients, [action, narrow, wide])
    assert compile_programs([columns], True, 1).compiler == "native"
    columns.run()
    torch.testing.assert_close(columns.results, gradients(action, narrow, wide))
    sizes = [s.arguments[1:4] for s in within(columns.run) if s.function.__name__ == "matmul"]
    assert sorted(map(sorted, sizes)) == [[3, 40, 64], [3, 40, 64], [20, 40, 64], [40, 50, 64]]


def test_large_loops_of_every_kind_equal_eager_on_three_threads():
    def everything(x, y, index):
        wide = x.reshape(2, -1)
        return [
            *(x.sum(), x.var(), x.amax(), x.argmax(), wide.sum(1), wide.var(1), x.sum(0)),
            *(x.softmax(1), x.log_softmax(0), torch.layer_norm(x, x.shape[1:]), x.T + 1),
            *(y.tanh() * y.mean(2, keepdim=True), y.permute(2, 0, 1).contiguous(), y.amin(1)),
            *(x[index], torch.zeros_like(x[:7]).index_add(0, index % 7, x)),
        ]

    x, y = random((1_002, 301), (2, 3, 20_011))
    index = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    shared = Program(everything, [x, y, index])
    assert compile_programs([shared], True, 3) == ("native", None)
    shared.run()
    first = [result.clone() for result in shared.results]
    exact = everything(x.double(), y.double(), index)
    torch.testing.assert_close(first, exact, rtol=1e-4, atol=5e-4, check_dtype=False)
    for _ in range(5):
        shared.run()
        assert all(map(torch.equal, first, shared.results))


def test_a_count_of_any_integer_type_is_read_at_each_call():
    def counted(count):
        return purerl.scan(lambda x, _: (x + 1, ()), torch.zeros(()), length=5, count=count)[0]

    counted = purerl.jit(counted, compile=True)
    assert [counted(torch.tensor(n, dtype=torch.int32)) for n in (2, 4, 0, 9)] == [2, 4, 0, 5]
