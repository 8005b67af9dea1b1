import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import purerl
from purerl.compiler import cuda
from purerl.compiler.program import Program, compile_programs
from purerl.core.trees import tree_leaves, tree_map
from purerl.envs.classic import TWINS
from purerl.system import memory, processes
from purerl.training.members import HostCopy
from tests.algos.test_purity import EVERYTHING
from tests.compiler.test_compiler import CASES
from tests.helpers import assert_same_bits, metrics, started


@pytest.mark.slow
def test_the_warm_up_of_torch_compile_leaves_the_tensors_as_they_were():
    count = torch.zeros(2)
    program = Program(lambda x: x.add_(1) is None or None, [count])
    assert compile_programs([program], "torch", 1).compiler == "torch"
    assert count.tolist() == [0, 0]
    program.run()
    assert count.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("times", "graphs"), [(3, [5]), (torch.tensor(3), [1, 1, 1]), (cuda.MOST_CALLS + 1, [1, 1, 1])]
)
def test_a_loop_joins_the_graph_around_it_unless_it_is_counted_or_long(monkeypatch, times, graphs):
    captured, calls = [], []
    monkeypatch.setattr(cuda.Launches, "captured", lambda x: captured.append(x.calls) or x.launch)
    first, body, last = (cuda.Launches(lambda x=x: calls.append(x), 1, None) for x in "abc")
    run = cuda.repeated([cuda.repeated([first, cuda.repeated([body], times), last], 1)])
    assert (captured, calls) == (graphs, [])
    run()
    assert calls == ["a", *"b" * int(times), "c"]


@pytest.mark.parametrize("case", [*CASES, *TWINS, "every signal"])
def test_no_kernel_reads_a_value_or_mixes_in_a_tensor_of_the_host(tmp_path, case):
    """Either would break a CUDA graph. Tensors on the meta device have no values to read."""
    usual = EVERYTHING if case == "every signal" else {"env": {"id": case}}
    members, settings = CASES.get(case, (1, usual | {"algo": {"rollout_steps": 4}}))
    seen = set()

    class Devices(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            seen.update(x.device.type for x in tensors if x.dim())
            return op(*args, **(kwargs or {}))

    learner = started(tmp_path, members, **settings)[2]
    learner.trainer.demos = tree_map(lambda leaf: leaf.to("meta"), learner.trainer.demos)
    for program in learner.programs:
        elsewhere = [tensor.to("meta") for tensor in program.tensors]
        with Devices():
            Program(program.procedure, elsewhere).trace()
    assert seen == {"meta"}


@pytest.mark.parametrize(
    "algo", [{"rollout_steps": 8}, {"name": "sac", "warmup_steps": 64, "updates_per_step": 0.1}]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"backend": "gymnasium"}},
        {"env": {"backend": "tensor"}},
        {"env": "classic/tictactoe-v3", "self_play": {}},
    ],
)
def test_a_device_with_memory_of_its_own_gets_every_copy_that_it_needs(
    train, monkeypatch, algo, settings
):
    """As on a GPU, the kernels' tensors are not the host's arrays."""
    settings = settings | {"net": {"hidden": [8], "image_layout": "flat"}}
    shared = train(algo, total_steps=192, **settings)
    monkeypatch.setattr(HostCopy, "place", staticmethod(lambda tensor, device: tensor.clone()))
    apart = purerl.resume(train(algo, total_steps=128, **settings).dir, total_steps=192)
    assert_same_bits(shared.dir, apart.dir)
    assert shared.summary["train_return"] == apart.summary["train_return"]


def test_a_paused_member_logs_no_metrics_of_discarded_updates(monkeypatch):
    """The members change teams at different times, so each sits out some of the other's updates."""

    def logged(folder):
        runs = purerl.train_many(
            [{"self_play": {"team_change": steps}} for steps in (64, 160)],
            algo={"rollout_steps": 8},
            env="tests.games:Quiz",
            net={"hidden": [8]},
            total_steps=512,
            compile=False,
            eval={"episodes": 0},
            log={"every": 1},
            run_dir=folder,
        )
        assert [run.summary["population"] for run in runs] == [2, 2]
        rows = (row for run in runs for row in metrics(run.dir))
        return [{key: value for key, value in row.items() if "train/" in key} for row in rows]

    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0], raising=False)  # One worker.
    shared = logged("shared")
    monkeypatch.setattr(HostCopy, "place", staticmethod(lambda tensor, device: tensor.clone()))
    assert any(shared) and logged("apart") == shared


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in for CUDA, which cannot start in a fork of a process that has touched it."""
    users = set()

    def is_available():
        users.add(os.getpid())
        return True

    def properties(device):
        if is_available() and len(users) > 1:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return SimpleNamespace(total_memory=10**10)

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.Tensor, "backward", lambda _: None)  # A real GPU's threads aside.
    memory._gpu_memory.cache_clear()
    yield
    memory._gpu_memory.cache_clear()


def test_a_gpu_is_usable_after_asking_whether_there_is_one(gpu, capfd):
    torch.cuda.is_available()
    assert memory.usable_memory("cuda") == 8.5e9
    assert not processes.can_fork()
    assert capfd.readouterr().err == ""


def test_looking_at_a_gpu_leaves_the_process_able_to_fork(gpu):
    assert processes.can_fork()
    assert memory.usable_memory("cuda") == 8.5e9
    assert processes.can_fork()
