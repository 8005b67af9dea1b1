"""The workloads, as overrides of `purerl train`. The peers' twins are in `peers.py`."""

SWEEP_RATES = (1e-4, 2e-4, 3e-4, 5e-4, 7e-4, 1e-3, 2e-3, 3e-3)
SWEEP_SEEDS = (0, 1, 2, 3)
SWEEP_STEPS = 100_000

GYMNASIUM = "env.backend=gymnasium"
SAC = "env.num_envs=1 algo=sac algo.warmup_steps=300 log.every=400 total_steps=2000"
PENDULUM = "env.id=Pendulum-v1 env.backend=tensor"
SWEEP = (
    f"-m algo.lr={','.join(map(str, SWEEP_RATES))} seed={','.join(map(str, SWEEP_SEEDS))} "
    f"total_steps={SWEEP_STEPS}"
)

# purerl's overrides, and the peers that have the workload. They run in this order, after purerl.
WORKLOADS = {
    "A": (f"{GYMNASIUM} total_steps=2e5", ["sbx", "sb3"]),
    "B": (f"{GYMNASIUM} algo=a2c total_steps=2e5", ["sb3"]),
    "C": (
        "env.id=Hopper-v5 env.num_envs=1 algo.lr=3e-4 algo.rollout_steps=2048 algo.epochs=10 "
        "algo.minibatch_size=64 total_steps=20480",
        ["rltools", "sbx", "sb3"],
    ),
    "D": (f"env.id=Hopper-v5 {SAC}", ["rltools", "sbx", "sb3"]),
    "D-walker": (f"env.id=Walker2d-v5 {SAC}", ["rltools", "sbx", "sb3"]),
    "E": ("env.backend=tensor total_steps=5e5", ["rejax"]),
    "F": ("-m env.backend=tensor seed=range(16) total_steps=1e5", ["rejax"]),
    "G-tensor": (f"{SWEEP} env.backend=tensor", ["sb3"]),
    "G-gymnasium": (f"{SWEEP} {GYMNASIUM}", ["sb3"]),
    "H-memory": (
        f"{GYMNASIUM} net.memory=64 net.sequence_length=64 total_steps=20480",
        ["sb3-contrib"],
    ),
    "H-images": (
        "env.id=tasks:Pixels net.cnn=nature net.cnn_features=512 net.hidden=[] log.every=1024 "
        "total_steps=4096",
        ["sb3"],
    ),
    "I": (f"{GYMNASIUM} total_steps=1024", ["sb3", "rejax"]),
    "J": (f"{PENDULUM} total_steps=512000", ["rltools"]),
    "K": (
        f"{PENDULUM} env.num_envs=1 algo=sac net.hidden=[64,64] algo.batch_size=100 "
        "algo.warmup_steps=100 total_steps=20000",
        ["rltools"],
    ),
    "L": ("env.id=Hopper-v5 total_steps=40960", ["rltools", "sb3-envpool", "sb3"]),
}
