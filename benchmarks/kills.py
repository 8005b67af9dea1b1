"""Kill runs and sweeps at random moments, and check that each ends with the unbroken one's weights.

python benchmarks/kills.py [--kills 100]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from purerl.runs.files import read_file

# A save after every iteration, so that many kills fall inside one.
COMMON = "eval.episodes=0 log.progress=false checkpoint.every=1 compile=true threads=1"
SCENARIOS = {
    "PPO with workers": "env.backend=gymnasium env.workers=2 total_steps=2e5",
    "SAC": "experiment=sac/pendulum algo.replay_size=2000 total_steps=4000",
    "a sweep": "-m seed=range(4) total_steps=2e5",
}
COLD_KILLS = 3


def launch(overrides, folder, **environment):
    words = [*overrides.split(), *COMMON.split(), f"run_dir={folder}"]
    arguments = ["resume", folder] if (folder / "config.yaml").exists() else ["train", *words]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return psutil.Popen(
        [sys.executable, "-m", "purerl", *arguments], env=os.environ | environment, **quiet
    )


def kill_after(process, seconds):
    """Whether it was still running. Fails if it had failed, or leaves a process behind."""
    try:
        assert process.wait(seconds) == 0, "the run failed"
        return False
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        children = process.children(recursive=True)
        process.kill()
        process.wait()
    deadline = time.monotonic() + 15  # A C++ compiler finishes the file that it is on.
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline, f"left behind: {children}"
        time.sleep(0.05)
    return True


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def weights(folder):
    newest = (max(path.glob("step-*")) for path in sorted(folder.rglob("checkpoints")))
    return [
        {name: a.tobytes() for name, a in read_file(path)["teams"]["all"]["state"].items()}
        for path in newest
    ]


def newest_save(folder):
    return max((path.name for path in folder.rglob("step-*")), default="")


def break_again_and_again(overrides, scratch, wanted, generator):
    """Counts of the kills by their moment. The broken runs begin with an empty compile cache."""
    counts = Counter()
    while counts.total() < wanted:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        while True:
            cold, saved = counts["compiling"] < COLD_KILLS, newest_save(folder)
            process = launch(overrides, folder, PURERL_CACHE=str(scratch / "cache"))
            if counts.total() >= wanted:
                moment, delay = None, None
            elif cold:
                moment, delay = "compiling", generator.uniform(4, 12)
            elif generator.random() < 0.2:
                moment, delay = "starting", generator.uniform(1.5, 2.5)
            else:
                while newest_save(folder) == saved and process.poll() is None:
                    time.sleep(0.02)
                moment, delay = "training", generator.uniform(0, 0.3)
            if not kill_after(process, delay):
                break
            half_written = moment == "training" and any(folder.rglob("*.partial"))
            counts["saving" if half_written else moment] += 1
        assert weights(folder) == weights(scratch / "unbroken"), "it ended with other weights"
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    each, generator = -(-parser.parse_args().kills // len(SCENARIOS)), random.Random(0)
    for name, overrides in SCENARIOS.items():
        with tempfile.TemporaryDirectory() as scratch:
            assert launch(overrides, Path(scratch, "unbroken")).wait() == 0
            counts = break_again_and_again(overrides, Path(scratch), each, generator)
        print(f"{name}: the unbroken run's bits, after kills while {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
