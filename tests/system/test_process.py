"""The process is shared with the user."""

import contextlib
import os
import platform
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import purerl
from tests.helpers import assert_same_bits
from tests.tasks import Counter

SMALL = {"net": {"hidden": [8], "memory": 2}, "total_steps": 400, "eval": {"episodes": 1}}


class Drawing(Counter):
    def step(self, action):
        self.reward = np.random.normal() + random.random() + torch.rand(()).item()
        return super().step(action)


def test_every_call_gives_the_callers_generators_back(train):
    def draws(use_purerl):
        random.seed(1), np.random.seed(1), torch.manual_seed(1), np.random.normal()
        if use_purerl:
            run = train("a2c", Drawing, **SMALL)
            purerl.resume(run.dir, total_steps=440), purerl.evaluate(run.dir), purerl.load(run.dir)
            purerl.train_many([{}], algo="a2c", env=Drawing, compile=False, **SMALL)
        return random.random(), np.random.normal(size=2).tolist(), torch.rand(()).item()

    assert draws(True) == draws(False)


@contextlib.contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "habit",
    [float64, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
)
def test_the_callers_torch_defaults_change_no_bit(train, habit):
    usual = train("a2c", **SMALL)
    with habit():
        run = train("a2c", **SMALL)
        assert purerl.evaluate(run.dir, 1)["return_mean"] == usual.score
    assert_same_bits(run.dir, usual.dir)


def test_runs_in_threads_equal_those_run_alone(train):
    def one(name, seed):
        return train("a2c", Drawing, seed=seed, run_dir=name, **SMALL | {"total_steps": 4_000})

    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(one, "abc", range(3)))
    for seed, run in enumerate(together):
        assert_same_bits(run.dir, one(f"alone{seed}", seed).dir)


class Wandering(Counter):
    def reset(self, **arguments):
        Path("elsewhere").mkdir(exist_ok=True)
        os.chdir("elsewhere" if Path.cwd().name != "elsewhere" else ".")
        return super().reset(**arguments)


@pytest.mark.parametrize("run_dir", [None, "mine"])
def test_an_environment_that_changes_folder_moves_nothing(train, tmp_path, run_dir):
    run = train("a2c", Wandering, run_dir=run_dir, **SMALL)
    origin = str(run.dir.relative_to(tmp_path))
    settings = SMALL | {"compile": False, "init_from": origin, "run_dir": run_dir and "sweep"}
    (trial,) = purerl.train_many([{}], algo="a2c", env=Wandering, **settings)
    assert (trial.score, purerl.evaluate(origin)["return_mean"], Path.cwd()) == (3, 3, tmp_path)
    assert not [path for path in Path("elsewhere").rglob("*") if path.is_file()]


class Looking(Counter):
    def step(self, action):
        switches = torch.backends.cudnn.conv, torch.backends.cuda.matmul
        assert [switch.fp32_precision for switch in switches] == ["ieee", "ieee"]
        assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        return super().step(action)


def test_float32_turns_tf32_off_while_it_trains(train):
    torch.set_float32_matmul_precision("high")
    try:
        train("a2c", Looking, total_steps=40)
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


FAULTS = """
import resource, numpy, purerl
purerl.train("a2c", total_steps=40, compile=False, eval={"episodes": 0})
for round in range(2):  # By the second, glibc has learned to keep blocks of this size.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(200):
        numpy.ones(2**18)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's allocator.")
def test_freed_memory_is_still_reused_after_training():
    result = subprocess.run([sys.executable, "-c", FAULTS], capture_output=True, check=True)
    assert int(result.stdout) < 2_000
