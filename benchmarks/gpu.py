"""Steps a second on a GPU, beside peers on the same one.

    python benchmarks/gpu.py [CASE ...]

It needs rejax and Stable-Baselines3, with JAX's and torch's CUDA builds, in this environment.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from timing import HERE, time_training, timed, warm_up

PENDULUM = "env.id=Pendulum-v1 env.num_envs=1 algo=sac algo.warmup_steps=300 log.every=400"
WIDE = "env.num_envs=4096 algo.rollout_steps=32 algo.minibatch_size=32768 net.hidden=[256,256]"
CASES = {
    "A": ("env.backend=gymnasium total_steps=1e5", "sb3"),
    "E": ("env.backend=tensor total_steps=3e5", "rejax"),
    "F": ("-m env.backend=tensor seed=range(16) total_steps=3e5", "rejax"),
    "F-128": ("-m env.backend=tensor seed=range(128) total_steps=1e5", "rejax"),
    "wide": (f"env.backend=tensor {WIDE} total_steps=1e7", None),
    "sac": (f"{PENDULUM} env.backend=gymnasium total_steps=4000", "sb3"),
    "H-memory": (
        "env.backend=gymnasium net.memory=64 net.sequence_length=64 total_steps=30720",
        None,
    ),
    "H-images": (
        "env.id=tasks:Pixels net.cnn=nature net.cnn_features=512 net.hidden=[] log.every=1024 "
        "total_steps=20480",
        "sb3",
    ),
}


def main(names):
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: warm_up(f"{CASES[name][0]} device=cuda"), names))
    print("| Case | purerl | Peer | Ratio | Whole command |\n|---|---|---|---|---|")
    for name in names:
        overrides, peer = CASES[name]
        own, cells = time_training(f"{overrides} device=cuda"), ["", ""]
        if peer:
            _, out = timed([sys.executable, HERE / "peers.py", peer, name])
            theirs = json.loads(out.splitlines()[-1])["steps_per_second"]
            cells = [f"{peer} {theirs:,.0f}", f"{own.steps_per_second / theirs:.2f}x"]
        cells = [name, f"{own.steps_per_second:,.0f}", *cells]
        print(f"| {' | '.join(cells)} | {own.seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
