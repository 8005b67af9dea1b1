"""Finding an environment's faults by playing it at random."""

import contextlib
import re
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import check_env

from purerl.core.generators import seeded
from purerl.core.noise import seeded_rng
from purerl.core.spec import Spec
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
    texts = [
        re.sub(r"\x1b\[\d+m|WARN: ", "", text)
        for text in (*(str(w.message) for w in caught), *errors)
    ]
    return [
        text
        for text in dict.fromkeys(texts)
        if "unwrapped version" not in text and "infinity" not in text
    ]


def _random_ticks(task: Task, team: str, seed: int) -> Iterator[Source]:
    """The source after its reset, and after each random step."""
    copies = task.copies if task.kind == "vector" else 1
    with open_with_players(task, team, copies, None, None, False, seeded_rng(0, "check")) as (
        source,
        player,
    ):
        source.reset(seed)
        source.outcomes.valid[:] = False
        for step in range(1, 2**62):
            yield source
            if source.spec.masked:
                require_legal_actions(
                    source.spec, source.timestep.mask, source.timestep.acting, step
                )
            player.act()
            source.outcomes.clear()
            source.step(0)


def environment_faults(task: Task, team: str, max_steps: int | None) -> list[str]:
    will_end = max_steps is None and task.time_limit > 0
    max_steps = max_steps or ENDLESS_STEPS
    faults: dict[str, str] = {}
    deadline, ended, step = time.monotonic() + PROBE_SECONDS, will_end, 0
    with contextlib.closing(_random_ticks(task, team, 1)) as ticks:  # type: ignore[type-var]
        for step, source in enumerate(ticks):
            outcomes, valid = source.outcomes, source.outcomes.valid[0]
            after = tuple(array[0, valid] for array in outcomes.next_observation)
            for observations in (
                tuple(a[source.timestep.acting] for a in source.timestep.observation),
                after,
            ):
                for key, fault in _value_faults(
                    source.spec, observations, outcomes.reward[0, valid]
                ):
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
    with contextlib.closing(_random_ticks(task, team, 2)) as ticks:  # type: ignore[type-var]
        return [
            array.tobytes()
            for _, source in zip(range(COMPARED_STEPS), ticks, strict=False)
            for array in tree_leaves((source.timestep.observation, source.outcomes.reward))
        ]


def _value_faults(
    spec: Spec, observations: tuple[Any, ...], rewards: Any
) -> Iterator[tuple[str, str]]:
    if not np.isfinite(rewards).all():
        yield "reward", "The reward is NaN or infinite"
    for field, values in zip(spec.fields, observations, strict=True):
        name, space = field.name("observation"), field.space
        if field.choices:
            low, high = field.start, field.start + np.reshape(field.choices, field.shape) - 1
        else:
            low, high = space.low.astype(values.dtype), space.high.astype(values.dtype)
        if not np.isfinite(values).all():
            yield f"{name} NaN", f"{name} holds NaN or infinity"
        elif (outside := (values < low) | (values > high)).any():
            yield name, f"{name} is outside its space: {values[outside][0]} is not in {space}"
