import re
import subprocess
import sys

import pytest

import purerl
from tests.algos.test_purity import DEMOS, MIXED

MEMORY = {"memory": 8}
HUGE = {
    "algo.epochs": {"algo": {"epochs": 1e9}},
    "algo.updates_per_step": {"algo": {"name": "sac", "updates_per_step": 1e9}},
    "algo.rollout_steps": {"algo": {"rollout_steps": 1e12}},
    "algo.batch_size": {"algo": {"name": "sac", "batch_size": 1e12}},
    "algo.num_critics": {"algo": {"name": "sac", "num_critics": 1e9}},
    "net.sequence_length": {"algo": "sac", "net": MEMORY | {"sequence_length": 1e12}},
    "net.burn_in": {"algo": "sac", "net": MEMORY | {"burn_in": 1e12}},
    "net.memory": {"net": {"memory": 1e7}},
    "net.cnn_features": {
        "env": {"id": "tests.tasks:Cue", "kwargs": {"observation": "image"}},
        "net": {"cnn_features": 1e10, "hidden": []},
    },
    "cloning.batch_size": {"env": MIXED, "cloning": {"demos": DEMOS, "batch_size": 1e12}},
    "eval.episodes": {"eval": {"episodes": 1e9}},
    "rewards.rnd.hidden": {"rewards": {"rnd": {"hidden": [1e7, 1e7]}}},
    "rewards.curiosity.features": {"rewards": {"curiosity": {"features": 1e6}}},
}


@pytest.mark.parametrize("key", HUGE)
def test_a_size_that_cannot_fit_or_end_is_refused_by_name(train, tmp_path, key):
    with pytest.raises(purerl.PurerlError, match=re.escape(key)):
        train(total_steps=1, **HUGE[key])
    assert not (tmp_path / "run0").exists()


PEAK = """
import re, psutil, purerl
from gymnasium.spaces import Discrete, MultiDiscrete
from purerl.training import sizes
from tests.tasks import Anything, box

observation, action, copies, settings = {case}
given = dict(compile=False, eval=dict(episodes=0), threads=1, total_steps=1)
env = dict(id=lambda: Anything(observation, action), num_envs=copies)
purerl.train(**given)
before = psutil.Process().memory_info().rss
purerl.train(env=env, **given | settings)
# getrusage would report the parent's peak, if that is higher.
used = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 - before
sizes.usable_memory, sizes.gigabytes = lambda device: 1, str
try:
    purerl.train(env=env, **given | settings)
except purerl.PurerlError as refusal:
    print(used, re.search(r"about (\\d+)", str(refusal))[1])
"""
SAC = "name='sac', warmup_steps=0, replay_size=64, updates_per_step=0.25"
PEAKS = {
    "choices": "box(4), Discrete(10_000), 64, dict(algo=dict(epochs=1))",
    "branches": "box(4), MultiDiscrete([1_000, *[2] * 9]), 32, dict(algo=dict(epochs=1))",
    "categories": "Discrete(20_000), Discrete(2), 64, dict(algo=dict(epochs=1))",
    "images": "box(40, 40, 3), Discrete(2), 8, dict(algo=dict(epochs=1), net=dict(cnn='grid'))",
    "sac": f"box(4), Discrete(10_000), 8, dict(algo=dict({SAC}, batch_size=1_024))",
}


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux tells it")
@pytest.mark.parametrize("case", PEAKS)
def test_the_estimate_is_near_the_peak(case):
    script = PEAK.format(case=PEAKS[case])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    used, foretold = map(int, result.stdout.split())
    assert 0.8 * used < foretold < 2 * used
