"""When a vector environment resets its copies: as it declares, or else as it behaves."""

import copy
import itertools
import time
from typing import Any

import numpy as np
from gymnasium.spaces import flatten
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from purerl.core.errors import PurerlError
from purerl.core.generators import seeded
from purerl.envs.adapters import VectorAdapter

FINAL_KEYS = ("final_obs", "final_observation")
SAME_STEP_NEEDS = (
    "One that resets in the step that ends an episode must set metadata['autoreset_mode'] to "
    "AutoresetMode.SAME_STEP, and give the episode's last observation as info['final_obs']."
)
NOT_NEXT_STEP = (
    "This vector environment declares no autoreset mode, and does not spend the step after an "
    f"episode's end on the reset, as is Gymnasium's default. {SAME_STEP_NEEDS}"
)
TRIAL_STEPS, TRIAL_SECONDS = 2_000, 2.0


def declared_mode(env: VectorEnv) -> AutoresetMode | None:
    mode = env.metadata.get("autoreset_mode")
    # Gymnasium's own classes have shared their metadata with other instances.
    if type(env).__module__.startswith("gymnasium.vector."):
        mode = getattr(env, "autoreset_mode", mode)
    return None if mode is None else AutoresetMode(mode)


def require_evident_mode(adapter: VectorAdapter) -> None:
    """Play to an ending. Unless that gives a final observation, the next action must be ignored."""
    env, deadline = adapter.env, time.monotonic() + TRIAL_SECONDS
    space = batch_space(copy.deepcopy(env.single_action_space), env.num_envs)
    sights = batch_space(env.single_observation_space, env.num_envs)
    space.seed(0)
    actions: list[Any] = []
    ended = np.zeros(0, bool)
    with seeded(0):
        adapter.reset(seed=0)
        while not ended.any():
            if len(actions) == TRIAL_STEPS or time.monotonic() > deadline:
                return
            actions.append(space.sample())
            _, _, terminated, truncated, info = adapter.step(copy.deepcopy(actions[-1]))
            ended = np.logical_or(terminated, truncated)
    slot = int(ended.argmax())
    if any(key in (info[slot] if isinstance(info, list | tuple) else info) for key in FINAL_KEYS):
        return

    def own(batch: Any, single: Any, values: Any) -> bytes:
        return np.asarray(flatten(single, list(iterate(batch, values))[slot])).tobytes()

    def after(last: Any) -> bytes:
        with seeded(0):
            adapter.reset(seed=0)
            for action in copy.deepcopy([*actions, last]):
                observation = adapter.step(action)[0]
        return own(sights, env.single_observation_space, observation)

    samples = (space.sample() for _ in range(32))
    distinct = {own(space, env.single_action_space, each): each for each in samples}
    first, *others = itertools.islice(distinct.values(), 2)
    seen = after(first)
    # The repeats tell an action's effect from chance.
    if any(after(other) != seen for other in others) and all(
        after(first) == seen for _ in range(4)
    ):
        raise PurerlError(NOT_NEXT_STEP)
