"""The peers' side of each workload. It runs in their own environment, and prints one JSON object.

python benchmarks/peers.py sb3 A
"""

import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import product

import rltools_side
from workloads import SWEEP_RATES, SWEEP_SEEDS, SWEEP_STEPS

MODULES = {"sb3-contrib": "sb3_contrib", "sbx": "sbx"}
PPO_A = {"n_steps": 128, "n_epochs": 4, "batch_size": 256}


def pooled(task, copies):
    """EnvPool's copies of a task, as Stable-Baselines3 takes them."""
    import envpool
    import numpy as np
    from stable_baselines3.common.vec_env import VecEnv

    pool = envpool.make_gymnasium(task, num_envs=copies)

    class Pooled(VecEnv):
        def reset(self):
            return pool.reset()[0]

        def step_async(self, actions):
            pool.send(actions)

        def step_wait(self):
            observations, rewards, terminated, truncated, _ = pool.recv()
            infos, ended = [{} for _ in range(copies)], np.flatnonzero(terminated | truncated)
            for copy in ended:
                infos[copy]["terminal_observation"] = observations[copy].copy()
                infos[copy]["TimeLimit.truncated"] = not terminated[copy]
            if len(ended):
                first, info = pool.reset(ended)
                observations[info["env_id"]] = first
            return observations, rewards, terminated | truncated, infos

        def get_attr(self, *_):
            return [None] * copies

        close = set_attr = env_method = env_is_wrapped = get_attr

    return Pooled(copies, pool.observation_space, pool.action_space)


def build(peer, workload, **settings):
    """The model, and how many steps warm it up and how many are timed."""
    from stable_baselines3.common.env_util import make_vec_env

    library = import_module(MODULES.get(peer, "stable_baselines3"))
    match workload:
        case "A":
            env = make_vec_env("CartPole-v1", 8)
            return library.PPO("MlpPolicy", env, **PPO_A, **settings), 4_096, 40_960
        case "B":
            return library.A2C("MlpPolicy", make_vec_env("CartPole-v1", 8)), 2_000, 30_000
        case "C":
            return library.PPO("MlpPolicy", "Hopper-v5"), 2_048, 6_144
        case "D" | "D-walker":
            steps = 1_600 if peer == "sbx" else 400  # About as long a time for both.
            task = "Hopper-v5" if workload == "D" else "Walker2d-v5"
            return library.SAC("MlpPolicy", task, learning_starts=300), 400, steps
        case "sac":
            return library.SAC("MlpPolicy", "Pendulum-v1", learning_starts=300), 400, 400
        case "H-memory":
            shapes = {"lstm_hidden_size": 64, "net_arch": [64, 64]}
            env = make_vec_env("CartPole-v1", 8)
            model = library.RecurrentPPO("MlpLstmPolicy", env, **PPO_A, policy_kwargs=shapes)
            return model, 1_024, 5_120
        case "H-images":
            from tasks import Pixels

            return library.PPO("CnnPolicy", make_vec_env(Pixels, 8), **PPO_A), 1_024, 3_072
        case "L":
            env = (pooled if peer == "sb3-envpool" else make_vec_env)("Hopper-v5", 8)
            return library.PPO("MlpPolicy", env, **PPO_A), 2_048, 16_384
    raise ValueError(workload)


def steady_speed(peer, workload, threads):
    import torch

    torch.set_num_threads(int(threads))
    model, warm_up, steps = build(peer, workload)
    model.learn(warm_up)
    began = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return {"steps_per_second": steps / (time.perf_counter() - began)}


def twin_speed(config):
    """Stable-Baselines3 with the settings of one of purerl's runs, on its better thread count."""
    import stable_baselines3
    import tasks
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    algo, env, copies = config["algo"], config["env"]["id"], config["env"]["num_envs"]
    envs = make_vec_env(getattr(tasks, env[6:]) if env.startswith("tasks:") else env, copies)
    names = {
        "ppo": {"n_steps": "rollout_steps", "n_epochs": "epochs", "batch_size": "minibatch_size"},
        "a2c": {"n_steps": "rollout_steps"},
        "sac": {"batch_size": "batch_size", "learning_starts": "warmup_steps"},
    }[algo["name"]]
    model = getattr(stable_baselines3, algo["name"].upper())(
        "MlpPolicy" if envs.observation_space.shape else "MultiInputPolicy",
        envs,
        policy_kwargs={"net_arch": config["net"]["hidden"]},
        **{theirs: algo[ours] for theirs, ours in names.items()},
    )
    model.learn(algo.get("warmup_steps", 0) + 2)
    speeds = []
    for threads in {1, os.cpu_count()}:
        torch.set_num_threads(threads)
        began, before = time.perf_counter(), model.num_timesteps
        while time.perf_counter() - began < 2:
            model.learn(10 * copies, reset_num_timesteps=False)
        speeds.append((model.num_timesteps - before) / (time.perf_counter() - began))
    return {"steps_per_second": max(speeds)}


def rejax_speed(seeds, steps=204_800):
    import jax
    import rejax

    ppo = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=8,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=1e-3,
        max_grad_norm=0.5,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: 0)
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    train, key = (jax.vmap(ppo.train), keys) if seeds > 1 else (ppo.train, keys[0])
    compiled = jax.jit(train).lower(key).compile()
    began = time.perf_counter()
    jax.block_until_ready(compiled(key))
    return {"steps_per_second": seeds * steps / (time.perf_counter() - began)}


def sweep_trial(trial):
    import torch

    torch.set_num_threads(1)
    build("sb3", "A", learning_rate=trial[0], seed=trial[1])[0].learn(SWEEP_STEPS)


def half_cheetah_score(seed):
    """SBX's SAC with the settings of `experiment=sac/halfcheetah`, scored on 100 episodes."""
    import sbx
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model = sbx.SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=10_000, seed=seed).learn(100_000)
    mean, _ = evaluate_policy(model, make_vec_env("HalfCheetah-v5", 20, seed=1_000 + seed), 100)
    return {"seed": seed, "eval_return": float(mean)}


def main(peer, workload, argument="1"):
    if peer == "rltools":
        return rltools_side.steady_speed(workload)
    if peer == "rejax":
        seeds = {"F": 16, "F-128": 128}.get(workload, 1)
        return rejax_speed(seeds, {"I": 1_024, "E": 409_600}.get(workload, 102_400))
    if workload == "G":
        with ProcessPoolExecutor(2) as pool:
            return {"trials": len(list(pool.map(sweep_trial, product(SWEEP_RATES, SWEEP_SEEDS))))}
    if workload == "I":
        return {"steps": build(peer, "A")[0].learn(1_024).num_timesteps}
    if workload == "twin":
        return twin_speed(json.loads(argument))
    if workload == "halfcheetah":
        return half_cheetah_score(int(argument))
    return steady_speed(peer, workload, threads=argument)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
