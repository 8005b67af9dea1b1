"""Time `policy.act` on one observation beside Stable-Baselines3's `predict`, with no compiler.

python benchmarks/acting.py
"""

import functools
import tempfile
import time
import timeit

import gymnasium
import stable_baselines3
import torch

import purerl

CASES = [("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("sac", "Pendulum-v1")]


def microseconds(call):
    return 1e6 * min(timeit.repeat(call, timer=time.process_time, number=500, repeat=7)) / 500


def main():
    torch.set_num_threads(1)
    print("| Policy | `act` | SB3's `predict` | Ratio |\n|---|---|---|---|")
    for algo, task in CASES:
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"eval": {"episodes": 0}, "log": {"progress": False}, "compile": False}
            policy = purerl.load(
                purerl.train(algo, task, total_steps=1, run_dir=folder, **quiet).dir
            )
        model = getattr(stable_baselines3, algo.upper())("MlpPolicy", task, device="cpu")
        observation, _ = gymnasium.make(task).reset(seed=0)
        ours = microseconds(functools.partial(policy.act, observation))
        theirs = microseconds(functools.partial(model.predict, observation, deterministic=True))
        print(f"| {algo}, {task} | {ours:.0f} µs | {theirs:.0f} µs | {theirs / ours:.2f}x |")


if __name__ == "__main__":
    main()
