"""Timing `purerl train` from outside, as a user runs it."""

import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
from omegaconf import OmegaConf

import purerl
from purerl.runs.folder import RunFolder

HERE = Path(__file__).parent
PEERS = [
    "stable-baselines3",
    "sb3-contrib",
    "sbx-rl",
    "rejax",
    "gymnax==0.0.9",
    "gymnasium[mujoco]",
    "rltools",
    "setuptools",
    "envpool",
]
SLOWING = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
"""Some machines set these, and they hold OpenBLAS to an older processor's kernels."""


class Timing(NamedTuple):
    seconds: float
    """Of the whole command."""
    steps_per_second: float
    """From the first logged row to the last. In a sweep, steps are summed over the trials."""


def timed(command, **environment):
    """The seconds that a command takes, and what it prints."""
    environment |= {k: v for k, v in os.environ.items() if k not in (*SLOWING, *environment)}
    began = time.perf_counter()
    result = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - began, result.stdout


@contextmanager
def on_cores(count):
    """Commands that start in here have only so many cores."""
    process = psutil.Process()
    before = process.cpu_affinity()
    process.cpu_affinity(before[:count])
    try:
        yield
    finally:
        process.cpu_affinity(before)


def time_training(overrides, **environment):
    with tempfile.TemporaryDirectory() as scratch:
        fixed = ["compile=true", "eval.episodes=0", f"run_dir={scratch}/run"]
        words = overrides.split()
        flags, settings = [w for w in words if w == "-m"], [w for w in words if w != "-m"]
        seconds, _ = timed(
            [sys.executable, "-m", "purerl", "train", *flags, *fixed, *settings], **environment
        )
        return Timing(seconds, steady_speed(Path(scratch)))


def steady_speed(folder):
    logs = [RunFolder(path.parent).read_metrics() for path in folder.rglob("metrics.jsonl")]
    steps = sum(rows[-1]["env_steps"] - rows[0]["env_steps"] for rows in logs)
    longest = max(rows[-1]["seconds"] - rows[0]["seconds"] for rows in logs)
    return steps / longest if longest else float("nan")


def warm_up(overrides):
    """Fill the compile cache."""
    time_training(f"{overrides} total_steps=1")


def as_settings(overrides):
    """Overrides of the command line as keyword arguments of `purerl.train`."""
    words = [re.sub("^algo=", "algo.name=", word.lstrip("+")) for word in overrides.split()]
    return OmegaConf.to_container(OmegaConf.from_dotlist(words))


@contextmanager
def demonstrations():
    """The id of a temporary dataset of CartPole."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MINARI_DATASETS_PATH"] = scratch
        teacher = purerl.train(total_steps=1, compile=False, run_dir=f"{scratch}/run")
        purerl.record(teacher.dir, "timing-v0", episodes=50)
        yield "timing-v0"


def peers_python(folder):
    """The peers are installed, the first time, in a virtual environment of their own."""
    python = folder.absolute() / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
        for packages in ([f"torch=={version('torch').partition('+')[0]}"], PEERS):
            subprocess.run([python, "-m", "pip", "install", *packages], check=True)
    return python


def install_openblas(folder):
    """Beside the peers, for RLtools, which links `-lblas`."""
    if not (blas := folder.absolute() / "blas").exists():
        create = ["micromamba", "create", "-y", "-c", "conda-forge", "-p", blas, "libopenblas"]
        subprocess.run(create, check=True)
        (blas / "lib" / "libblas.so").symlink_to("libopenblas.so.0")
