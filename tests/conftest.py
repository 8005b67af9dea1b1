import itertools
import os
from pathlib import Path

import pytest
import torch

import purerl
from purerl.compiler import plain, program

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True, scope="session")
def isolation(tmp_path_factory):
    """An empty compile cache that all test processes share, and nothing that goes online."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PURERL_CACHE", os.environ.get("PURERL_TEST_CACHE", str(shared / "cache")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("SDL_VIDEODRIVER", "dummy")
        patch.setenv("SDL_AUDIODRIVER", "dummy")
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


@pytest.fixture
def train(tmp_path):
    """`purerl.train`, eagerly and with no evaluation unless a test asks otherwise."""
    numbers = itertools.count()

    def train(*arguments, **settings):
        folder = tmp_path / f"run{next(numbers)}"
        quick = {"compile": False, "threads": 1, "eval": {"episodes": 0}, "run_dir": folder}
        return purerl.train(*arguments, **quick | settings)

    return train


@pytest.fixture
def taped(monkeypatch):
    """`jit` with no compiler: the tape runs the very schedule that the compilers are given."""
    monkeypatch.setattr(program, "_chain", lambda mode, _: ["torch"] if mode else [])
    monkeypatch.setattr(plain, "_compiled", plain.replayed)
    return lambda function: purerl.jit(function, compile=True)
