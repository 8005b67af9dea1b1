import ctypes
import json
import signal
import time
from pathlib import Path

import pytest

from tests.helpers import EAGER, checkpoint, start, wait_until
from tests.tasks import Counter


class Hanging(Counter):
    def __init__(self, how, at=50):
        super().__init__()
        self.how, self.at, self.steps = how, at, 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.at and not self.how.startswith("no"):
            Path("hung").touch()
            # Locking a mutex twice waits for ever, through any signal.
            library = {"native": ctypes.CDLL, "frozen": ctypes.PyDLL}.get(self.how)
            mutex = ctypes.create_string_buffer(64)
            while True:
                try:
                    library(None).pthread_mutex_lock(mutex) if library else time.sleep(1_000)
                except Exception:
                    continue
        return super().step(action)


def sweep(how, *settings):
    trials = f"+env.kwargs.how=no1,{how},no2,no3,no4,no5"
    env = "env.id=tests.sweep.test_hanging:Hanging"
    fixed = ["algo=a2c", "total_steps=1e9", "run_dir=sweep", *EAGER]
    return start("train", "-m", env, trials, *fixed, *settings)


def assert_only_it_failed(process, how):
    try:
        _, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert any(f"how={how}" in line and "hung" in line for line in err.splitlines())
    folders = [path.parent for path in Path("sweep").glob("*/summary.json")]
    assert len(folders) == 6
    for folder in folders:
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["status"] == ("failed" if how in folder.name else "interrupted")
        assert how in folder.name or checkpoint(folder)["env_steps"] == summary["env_steps"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["python", "native"])
def test_sigterm_ends_a_sweep_with_a_hung_trial_and_saves_the_rest(how):
    process = sweep(how)
    wait_until(lambda: Path("hung").exists())
    time.sleep(3)
    process.send_signal(signal.SIGTERM)
    assert_only_it_failed(process, how)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["python", "frozen"])
def test_max_seconds_ends_a_sweep_with_a_hung_trial(how):
    assert_only_it_failed(sweep(how, "max_seconds=3", "+env.kwargs.at=4"), how)
