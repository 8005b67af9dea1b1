"""Where torch knows of a GPU, a process's first gradient leaves its forks unable to take any."""

import subprocess
import sys

import pytest

from tests.helpers import assert_same_bits

NOTEBOOK = """
import gymnasium, torch, purerl
from gymnasium.envs.classic_control import CartPoleEnv
from purerl.system.processes import can_fork

print("begun", flush=True)
torch.utils.backend_registration._setup_privateuseone_for_python_backend()  # Stands for a GPU.

class Pole(CartPoleEnv):
    pass

class Encoder(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 8)

gymnasium.register("Pole-v0", "__main__:Pole")
small = dict(algo="a2c", total_steps=200, eval={"episodes": 0}, log={"progress": False})

def take_a_gradient():
    assert can_fork()
    torch.ones((), requires_grad=True).backward()
    assert not can_fork()

def sweep(folder, env="Pole-v0"):
    own = dict(env=env, net={"encoder": Encoder}, compile=False, run_dir=folder)
    runs = purerl.train_many([{"seed": 0}, {"seed": 1}], **small, **own)
    assert [run.summary["status"] for run in runs] == ["finished"] * 2, runs[0].summary
"""


def run_script(folder, *lines):
    (folder / "script.py").write_text("\n".join([NOTEBOOK, *lines]))
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)


def test_a_sweep_gives_the_same_bits_and_does_not_run_the_script_again(tmp_path):
    result = run_script(tmp_path, "sweep('before')", "take_a_gradient()", "sweep('after')")
    assert (result.returncode, result.stdout) == (0, "begun\n"), result.stderr
    before, after = (
        sorted(tmp_path.glob(f"{name}/*/summary.json")) for name in ("before", "after")
    )
    assert len(before) == 2
    for first, second in zip(before, after, strict=True):
        assert_same_bits(first.parent, second.parent)


def test_trials_that_cannot_be_sent_get_a_clear_error(tmp_path):
    lines = ["import threading", "lock = threading.Lock()", "take_a_gradient()"]
    result = run_script(tmp_path, *lines, "sweep('after', lambda: lock and Pole())")
    assert "cannot be sent (TypeError: cannot pickle '_thread.lock'" in result.stderr
    assert "torch.cuda.is_available()" in result.stderr


@pytest.mark.slow
def test_a_run_still_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("PURERL_CACHE", str(tmp_path / "empty"))
    train = "assert purerl.train(**small, compile=True).summary['compiled']"
    result = run_script(tmp_path, "take_a_gradient()", train)
    assert result.returncode == 0, result.stderr
