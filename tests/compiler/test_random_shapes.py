"""Compiled and taped updates against eager ones, at random shapes and on every path."""

from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import purerl
from purerl.compiler.native import building, loading
from tests.helpers import saved_state
from tests.tasks import Anything, box

pytestmark = pytest.mark.slow

SMOOTH, KINKED = 5e-5, 1e-3
"""Relative errors. A ReLU whose input rounds to the other side of 0 changes a sample's gradient."""


class EagerPPO(purerl.PPO):
    """A user's class gets no tape."""


class EagerA2C(purerl.A2C):
    pass


class EagerSAC(purerl.SAC):
    pass


EAGER = {"ppo": EagerPPO, "a2c": EagerA2C, "sac": EagerSAC}


@pytest.fixture
def path(request, monkeypatch):
    """Forces a path in this process and its forks, and checks that it was taken."""
    name, taken = request.param, Path("taken").absolute()
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0], raising=False)  # One worker.
    if name == "shards":
        own = building.concurrent
        monkeypatch.setattr(building, "concurrent", lambda calls: taken.touch() or own(calls))
    elif name == "unbound":
        bind = loading._bound_steps
        monkeypatch.setattr(loading, "MOST_KEPT_BYTES", -1)
        monkeypatch.setattr(loading, "_bound_steps", lambda *given: bind(*given) or taken.touch())
    yield name
    assert name in ("usual", "large") or taken.exists()


def assert_equal_to_eager(name, algo, members, **settings):
    """The optimisers' moments hold the gradients, and a later one depends on the earlier step."""
    states = {}
    for mode, kind in {"eager": EAGER[name], "tape": name, "compiled": name}.items():
        runs = purerl.train_many(
            [{"seed": seed} for seed in range(members)],
            algo=kind(**algo) if mode == "eager" else {"name": name} | algo,
            compile=mode == "compiled",
            eval={"episodes": 0},
            run_dir=mode,
            **settings,
        )
        ends = [(run.summary["status"], run.summary.get("population")) for run in runs]
        assert ends == [("finished", members)] * members, runs[0].summary
        assert runs[0].summary["compiler"] == ("native" if mode == "compiled" else "eager")
        states[mode] = [saved_state(run.dir) for run in runs]
    tolerance = KINKED if settings["net"]["activation"] == "relu" else SMOOTH
    for mode in ("tape", "compiled"):
        for found, wanted in zip(states[mode], states["eager"], strict=True):
            assert wanted["all/updates"] >= 2
            errors = {
                key: np.linalg.norm(found[key] - value) / (np.linalg.norm(value) + 1e-12)
                for key, value in wanted.items()
                if "/optimizer/" in key or key.endswith("weight")
            }
            worst = max(errors, key=errors.get)
            assert np.max([*errors.values()]) < tolerance, (mode, worst, settings, algo)


@pytest.mark.parametrize(("path", "threads"), [("usual", 1), ("usual", 2)], indirect=["path"])
def test_sac_at_400_and_300(path, threads):
    assert_equal_to_eager(
        "sac",
        {"rollout_steps": 32, "warmup_steps": 0, "updates_per_step": 1 / 128, "lr": 1e-5},
        members=1,
        env={"id": "Pendulum-v1", "num_envs": 8},
        net={"hidden": [400, 300], "activation": "relu"},
        threads=threads,
        total_steps=256,
    )


CASES = [
    ("ppo", "usual", 1, True, "vector"),
    ("ppo", "shards", 2, False, "vector"),
    ("ppo", "unbound", 1, True, "vector"),
    ("a2c", "usual", 2, True, "vector"),
    ("a2c", "shards", 3, True, "vector"),
    ("a2c", "unbound", 2, False, "vector"),
    ("sac", "usual", 1, True, "vector"),
    ("sac", "large", 2, False, "vector"),
    ("sac", "unbound", 1, True, "vector"),
    ("sac", "large", 3, True, "vector"),
    ("ppo", "usual", 1, True, "memory"),
    ("ppo", "shards", 2, False, "memory"),
    ("sac", "usual", 2, False, "image"),
]
THOROUGH = {4, 5, 8, 9, 10}
"""The other cases still take each algorithm and each path."""


@pytest.mark.parametrize(
    ("name", "path", "threads", "population", "kind"),
    [pytest.param(*x, marks=[pytest.mark.thorough] * (k in THOROUGH)) for k, x in enumerate(CASES)],
    indirect=["path"],
)
def test_random_shapes(name, path, threads, population, kind):
    rng = np.random.default_rng(CASES.index((name, path, threads, population, kind)))

    def between(low, high):
        """Small sizes as often as large ones, as the rewrites have thresholds all the way up."""
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    large = path in ("large", "shards")  # Only large work is shared out.
    hidden = [between(128 if large else 3, 320) for _ in range(rng.integers(1 + large, 4))]
    # Some rewrites need a batch that the threads, or blocks of 16, divide.
    batch = 16 * between(9, 24) if large or threads > 1 else between(5, 300)
    push, pick = box(between(1, 30)), spaces.MultiDiscrete([between(2, 30), between(2, 5)])
    action = [push, pick, spaces.Dict(push=push, pick=pick)][rng.integers(3)]
    observation, net = box(between(1, 60)), {"hidden": hidden}
    if kind == "image":
        observation = box(between(4, 12), between(4, 12), between(1, 3))
        net |= {"cnn_features": between(3, 100), "image_layout": "hwc"}
    elif kind == "memory":
        net |= {"memory": between(2, 70), "sequence_length": between(2, 9)}
    algo = {
        "ppo": {"rollout_steps": batch, "minibatch_size": batch, "epochs": 1, "entropy_coef": 0.1},
        "a2c": {"rollout_steps": batch, "entropy_coef": 0.1},
        "sac": {
            "rollout_steps": batch,
            "batch_size": batch,
            "warmup_steps": 0,
            "updates_per_step": 1.25 / batch,
            "num_critics": between(1, 4),
        },
    }[name]
    assert_equal_to_eager(
        name,
        algo | {"lr": 1e-5},
        members=between(2, 5) if population else 1,
        env={"id": lambda: Anything(observation, action), "num_envs": 1 if name == "a2c" else 2},
        net=net | {"activation": str(rng.choice(["tanh", "relu", "swish"]))},
        threads=threads,
        total_steps=2 * batch,
    )
