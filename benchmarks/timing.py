"""Timing `purerl train` from outside, as a user runs it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from purerl.runs.folder import RunFolder

HERE = Path(__file__).parent


class Timing(NamedTuple):
    seconds: float
    """Of the whole command."""
    steps_per_second: float
    """From the first logged row to the last. In a sweep, steps are summed over the trials."""


def timed(command, **environment):
    """The seconds that a command takes, and what it prints."""
    began = time.perf_counter()
    result = subprocess.run(
        command, cwd=HERE, env=os.environ | environment, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - began, result.stdout


def time_training(overrides, **environment):
    with tempfile.TemporaryDirectory() as scratch:
        fixed = ["compile=true", "eval.episodes=0", f"run_dir={scratch}/run"]
        words = overrides.split()
        flags, settings = [w for w in words if w == "-m"], [w for w in words if w != "-m"]
        seconds, _ = timed(
            [sys.executable, "-m", "purerl", "train", *flags, *fixed, *settings], **environment
        )
        logs = [
            RunFolder(path.parent).read_metrics() for path in Path(scratch).rglob("metrics.jsonl")
        ]
    steps = sum(rows[-1]["env_steps"] - rows[0]["env_steps"] for rows in logs)
    longest = max(rows[-1]["seconds"] - rows[0]["seconds"] for rows in logs)
    return Timing(seconds, steps / longest if longest else float("nan"))


def warm_up(overrides):
    """Fill the compile cache."""
    time_training(f"{overrides} total_steps=1")
