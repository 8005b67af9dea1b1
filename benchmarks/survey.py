"""Time every feature, small and large, through the command line and the Python API.

    python benchmarks/survey.py [CASE ...] [--peers FOLDER]

These are not the tasks and sizes that purerl was tuned on, so a slow spot should show here.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from timing import (
    HERE,
    as_settings,
    demonstrations,
    peers_python,
    steady_speed,
    time_training,
    timed,
)

import purerl
from purerl.runs.folder import RunFolder

GYMNASIUM = "env.backend=gymnasium"
CAR, PENDULUM = f"{GYMNASIUM} env.id=MountainCar-v0", f"{GYMNASIUM} env.id=Pendulum-v1"
SAC = "algo=sac env.num_envs=1 algo.warmup_steps=20 algo.replay_size=1e4 log.every=25"
PIXELS = "env.id=tasks:Pixels"
GAME = "env.id=classic/tictactoe-v3 net.image_layout=flat"
BRIEFLY = "total_steps=1e9 max_seconds=3 log.progress=false"

# The overrides, and whether Stable-Baselines3 can do the same.
CASES = {
    "PPO, 1 environment": (f"{CAR} env.num_envs=1 algo.rollout_steps=1024", True),
    "PPO, 64 environments": (f"{CAR} env.num_envs=64", True),
    "PPO, 1,024 environments": (f"{CAR} env.num_envs=1024 algo.rollout_steps=16", True),
    "PPO, 1 tensor environment": (
        "env.id=Acrobot-v1 env.num_envs=1 algo.rollout_steps=1024",
        False,
    ),
    "PPO, 1,024 tensor environments": (
        "env.id=Acrobot-v1 env.num_envs=1024 algo.rollout_steps=16",
        False,
    ),
    "PPO, width 32": (f"{PENDULUM} net.hidden=[32,32]", True),
    "PPO, width 256": (f"{PENDULUM} net.hidden=[256,256]", True),
    "PPO, width 1,024": (f"{PENDULUM} net.hidden=[1024,1024] log.every=1", True),
    "A2C, 1 environment": (f"{CAR} algo=a2c env.num_envs=1", True),
    "A2C, 256 environments": (f"{CAR} algo=a2c env.num_envs=256", True),
    "SAC, width 32": (f"{PENDULUM} {SAC} net.hidden=[32,32]", True),
    "SAC, width 1,024": (f"{PENDULUM} {SAC} net.hidden=[1024,1024] log.every=21", True),
    "SAC, discrete": (f"{CAR} {SAC}", False),
    "SAC, memory of 64": (f"{PENDULUM} {SAC} net.hidden=[64] net.memory=64", False),
    "SAC, images": (f"{SAC} {PIXELS} algo.batch_size=32", False),
    "PPO, images, ResNet": (
        f"{PIXELS} net.cnn=resnet algo.rollout_steps=8 algo.minibatch_size=64 log.every=1",
        False,
    ),
    "PPO, memory of 256": (f"{PENDULUM} net.memory=256 log.every=1", False),
    "PPO, masks": ("env.id=Taxi-v4", False),
    "PPO, Dict observations": ("env.id=tasks:Rover", True),
    "PPO, curiosity": ("++rewards.curiosity.strength=0.02", False),
    "PPO, RND": ("++rewards.rnd.strength=0.02", False),
    "PPO, GAIL": ("++rewards.gail.demos={demos}", False),
    "PPO, cloning": ("cloning.demos={demos}", False),
    "PPO, self-play": (f"{GAME} ++self_play.window=10", False),
    "Workload A": (GYMNASIUM, True),
    "A, evaluated every 20,000 steps": (f"{GYMNASIUM} eval.episodes=10 eval.every=2e4", False),
    "A, W&B offline": (f"{GYMNASIUM} wandb.mode=offline", False),
    "A, `compile=false`": (f"{GYMNASIUM} compile=false", True),
    "E, `compile=false`": ("env.backend=tensor compile=false", True),
    "A2C, `compile=false`": (f"{CAR} algo=a2c compile=false", True),
    "PPO, 1 environment, `compile=false`": (
        f"{PENDULUM} env.num_envs=1 algo.rollout_steps=1024 log.every=1 compile=false",
        True,
    ),
    "SAC, `compile=false`": (f"{PENDULUM} {SAC} compile=false", True),
    "SAC": (f"{PENDULUM} {SAC}", True),
    "SAC, `precision=bf16`": (f"{PENDULUM} {SAC} precision=bf16", False),
}


def through_python(overrides):
    """The steady speed, and the settings in full."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = as_settings(f"compile=true eval.episodes=0 {overrides}")
        run = purerl.train(**settings, run_dir=f"{scratch}/run")
        return steady_speed(run.dir), json.dumps(RunFolder(run.dir).read_config())


def through_sb3(python, config):
    """With the better of one thread and all."""
    output = timed([python, HERE / "peers.py", "sb3", "twin", config])[1]
    return json.loads(output.splitlines()[-1])["steps_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers")
    options = parser.parse_args()
    python = peers_python(options.peers)
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    print("| Case | Command line | Python | SB3 | Ratio |\n|---|---|---|---|---|")
    with demonstrations() as demos:
        for name in options.cases:
            overrides, has_twin = CASES[name]
            overrides = f"{BRIEFLY} {overrides.format(demos=demos)}"
            from_python, config = through_python(overrides)
            ours = time_training(overrides).steps_per_second
            theirs = through_sb3(python, config) if has_twin else None
            peer = f"{theirs:,.0f} | {ours / theirs:.1f}x" if theirs else "|"
            print(f"| {name} | {ours:,.0f} | {from_python:,.0f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
