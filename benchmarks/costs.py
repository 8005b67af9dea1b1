"""What each feature costs beside plain PPO: in time, and in the arithmetic of its extra networks.

python benchmarks/costs.py
"""

import os
import tempfile

from kernels import eager_kernels, flops
from timing import time_training, warm_up

import purerl

DEMOS = "costs-v0"
GAME = "env.id=classic/tictactoe-v3 net.image_layout=flat total_steps=20480"
FEATURES = {
    "plain PPO": "",
    "curiosity": "++rewards.curiosity.strength=0.02",
    "RND": "++rewards.rnd.strength=0.02",
    "GAIL": f"++rewards.gail.demos={DEMOS}",
    "cloning": f"cloning.demos={DEMOS}",
}
CALLS = {"update": 16, "prepare": 1, "act": 128}


def flops_per_iteration(overrides):
    with tempfile.TemporaryDirectory() as folder:
        kernels = eager_kernels([word.lstrip("+") for word in overrides.split()], folder)
        return sum(CALLS[kernel.name] * flops(kernel) for kernel in kernels)


def speed(overrides):
    warm_up(overrides)
    return time_training(overrides).steps_per_second


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MINARI_DATASETS_PATH"] = scratch
        teacher = purerl.train(total_steps=1, compile=False, run_dir=f"{scratch}/run")
        purerl.record(teacher.dir, DEMOS, episodes=50)
        print("| Feature | Steps a second | Time | Arithmetic |\n|---|---|---|---|")
        plain = None
        for name, overrides in FEATURES.items():
            own = speed(f"total_steps=2e5 {overrides}"), flops_per_iteration(overrides)
            plain = plain or own
            print(
                f"| {name} | {own[0]:,.0f} | {plain[0] / own[0]:.2f} | {own[1] / plain[1]:.2f} |",
                flush=True,
            )
    # Self-play counts only the learner's moves, so each of its steps is two moves of the game.
    shared, league = speed(GAME), 2 * speed(f"{GAME} +self_play=default")
    print(f"| tic-tac-toe, one shared policy | {shared:,.0f} moves | 1.00 | |")
    print(f"| tic-tac-toe, self-play | {league:,.0f} moves | {shared / league:.2f} | |")


if __name__ == "__main__":
    main()
