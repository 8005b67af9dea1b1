"""Finding an environment's faults by playing it at random."""

import contextlib
import itertools
import re
import time
import warnings
from collections.abc import Generator, Iterator

import numpy as np
from gymnasium.utils.env_checker import check_env

from purerl.core.generators import seeded
from purerl.core.noise import seeded_rng
from purerl.core.trees import tree_leaves
from purerl.envs.making import make
from purerl.envs.source import Source, require_legal_actions
from purerl.envs.task import Task
from purerl.training.evaluation import open_with_players

PROBE_SECONDS = 5.0
PROBE_STEPS = 2_000
ENDLESS_STEPS = 10_000
COMPARED_STEPS = 50


def gymnasium_findings(task: Task) -> list[str]:
    env = make(task.config, 0)
    with (
        seeded(0),
        contextlib.nullcontext() if task.borrowed else contextlib.closing(env),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        errors = []
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # No verdict, as it also sends actions that a mask forbids.
            errors.append(str(error))
    found = [*(str(warning.message) for warning in caught), *errors]
    texts = dict.fromkeys(re.sub(r"\x1b\[\d+m|WARN: ", "", text) for text in found)
    return [text for text in texts if "unwrapped version" not in text and "infinity" not in text]


def _random_ticks(task: Task, team: str, seed: int) -> Generator[Source, None, None]:
    """The source after its reset, and after each random step."""
    copies = task.copies if task.kind == "vector" else 1
    rng = seeded_rng(0, "check")
    with open_with_players(task, team, copies, None, None, False, rng) as (source, player):
        timestep = source.timestep
        source.reset(seed)
        source.outcomes.valid[:] = False
        for step in itertools.count(1):
            yield source
            if source.spec.masked:
                require_legal_actions(source.spec, timestep.mask, timestep.acting, step)
            player.act()
            source.outcomes.clear()
            source.step(0)


def environment_faults(task: Task, team: str, max_steps: int | None) -> list[str]:
    will_end = max_steps is None and task.time_limit > 0
    max_steps = max_steps or ENDLESS_STEPS
    faults: dict[str, str] = {}
    deadline, ended, step = time.monotonic() + PROBE_SECONDS, will_end, 0
    with contextlib.closing(_random_ticks(task, team, 1)) as ticks:
        for step, source in enumerate(ticks):
            outcomes, valid = source.outcomes, source.outcomes.valid[0]
            for key, fault in _value_faults(source):
                faults.setdefault(key, f"{fault} at step {step}.")
            ended |= bool(((outcomes.terminated[0] | outcomes.truncated[0]) & valid).any())
            if step >= (PROBE_STEPS if ended else max_steps) or time.monotonic() > deadline:
                break
    if not ended and step >= max_steps:
        faults["endless"] = (
            f"No episode ended in {step:,} steps. Truncate episodes, for example with the "
            "TimeLimit wrapper. If they do end later, raise eval.max_steps."
        )
    elif not ended:
        print(
            f"note     no episode ended in the {step:,} steps that there was time for; they may "
            "be endless"
        )
    if _trace(task, team) != _trace(task, team):
        faults["seed"] = (
            "The seed is ignored: the same seed and actions gave different episodes. Call "
            "super().reset(seed=seed), and draw from self.np_random."
        )
    return list(faults.values())


def _trace(task: Task, team: str) -> list[bytes]:
    with contextlib.closing(_random_ticks(task, team, 2)) as ticks:
        return [
            array.tobytes()
            for source in itertools.islice(ticks, COMPARED_STEPS)
            for array in tree_leaves((source.timestep.observation, source.outcomes.reward))
        ]


def _value_faults(source: Source) -> Iterator[tuple[str, str]]:
    timestep, outcomes, valid = source.timestep, source.outcomes, source.outcomes.valid[0]
    if not np.isfinite(outcomes.reward[0, valid]).all():
        yield "reward", "The reward is NaN or infinite"
    now = [array[timestep.acting] for array in timestep.observation]
    after = [array[0, valid] for array in outcomes.next_observation]
    for field, values in zip([*source.spec.fields] * 2, now + after, strict=True):
        name, space = field.name("observation"), field.space
        if field.choices:
            low, high = field.start, field.start + np.reshape(field.choices, field.shape) - 1
        else:
            low, high = space.low.astype(values.dtype), space.high.astype(values.dtype)
        if not np.isfinite(values).all():
            yield f"{name} NaN", f"{name} holds NaN or infinity"
        elif (outside := (values < low) | (values > high)).any():
            yield name, f"{name} is outside its space: {values[outside][0]} is not in {space}"
