"""RLtools' side of its workloads. `peers.py` calls this, in the peers' environment."""

import os
import sys
import tempfile
import time
from pathlib import Path

NATIVE_PENDULUM = """\
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = rl_tools::rl::environments::Pendulum<
    rl_tools::rl::environments::pendulum::Specification<T, TI>>;
"""


def ppo(copies, rollout_steps, epochs, minibatch, iterations):
    """A call of `step` is an iteration."""
    settings = {
        "N_ENVIRONMENTS": copies,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": rollout_steps,
        "N_EPOCHS": epochs,
        "BATCH_SIZE": minibatch,
        "STEP_LIMIT": iterations,
        "ACTOR_ACTIVATION_FUNCTION": "TANH",
        "CRITIC_ACTIVATION_FUNCTION": "TANH",
    }
    return "PPO", 64, settings, 1, copies * rollout_steps


def sac(width, batch, warm_up, steps):
    """A call of `step` is one step of one environment, and one update."""
    settings = {
        "ACTOR_BATCH_SIZE": batch,
        "CRITIC_BATCH_SIZE": batch,
        "N_WARMUP_STEPS": warm_up,
        "STEP_LIMIT": steps,
    }
    return "SAC", width, settings, warm_up + 100, 1


# The task (None is RLtools' own Pendulum), the algorithm, the width, its other settings, the calls
# that are not timed, and the environment steps in a call.
WORK = {
    "C": ("Hopper-v5", *ppo(1, 2_048, 10, 64, 10)),
    "D": ("Hopper-v5", *sac(256, 256, 300, 1_200)),
    "D-walker": ("Walker2d-v5", *sac(256, 256, 300, 1_200)),
    "J": (None, *ppo(8, 128, 4, 256, 500)),
    "K": (None, *sac(64, 100, 100, 20_000)),
    "L": ("Hopper-v5", *ppo(8, 128, 4, 256, 40)),
}


def steady_speed(workload):
    task, algorithm, width, settings, untimed, steps_per_call = WORK[workload]
    # It reads these as it is imported. It is faster with OpenBLAS than with MKL.
    blas = f"{sys.prefix}/blas/lib"
    os.environ.update(
        RL_TOOLS_DISABLE_MKL="1", OPENBLAS_NUM_THREADS="1", LIBRARY_PATH=blas, LD_RUN_PATH=blas
    )
    tempfile.tempdir = sys.prefix  # Where it keeps what it compiles.
    import gymnasium
    import rltools

    Path(sys.prefix, "environment.h").write_text(NATIVE_PENDULUM)
    native = {"path": sys.prefix, "observation_dim": 3, "action_dim": 1}
    module = getattr(rltools, algorithm)(
        (lambda: gymnasium.make(task, disable_env_checker=True)) if task else native,
        interface_name=workload.replace("-", "_"),
        enable_evaluation=False,
        force_blas=True,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        EPISODE_STEP_LIMIT=1_000 if task else 200,
        **settings,
    )
    state, calls = module.State(0), settings["STEP_LIMIT"] - untimed
    for _ in range(untimed):
        state.step()
    began = time.perf_counter()
    for _ in range(calls):
        state.step()
    return {"steps_per_second": calls * steps_per_call / (time.perf_counter() - began)}
