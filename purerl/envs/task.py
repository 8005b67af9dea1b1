"""What an environment is, found out by making one; and how to open copies of it."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gymnasium.vector import SyncVectorEnv, VectorEnv

from purerl.core.errors import PurerlError
from purerl.core.generators import seeded
from purerl.core.names import name_of
from purerl.envs.classic import TWINS
from purerl.envs.config import Env
from purerl.envs.copies import Copies
from purerl.envs.history import wrapper_with_history
from purerl.envs.layers import is_game, is_wholly_stock, layers, time_limit
from purerl.envs.local import LocalSource
from purerl.envs.making import DREW, is_instance, is_registered, make
from purerl.envs.matches import Matches, Rival
from purerl.envs.rewards import reward_wrappers
from purerl.envs.source import Outcomes, Source, TimeStep, copy_seeds
from purerl.envs.teams import find_teams
from purerl.envs.tensor import AsGymnasium, TensorEnv
from purerl.envs.vector import Vector
from purerl.envs.workers import Workers
from purerl.system.processes import has_fork

LONGEST_EPISODE = 100_000
"""Where evaluation cuts an episode, if neither the user nor the environment says otherwise."""
SIMULATORS = "gymnasium.envs.mujoco."
"""Their steps are worth another core, and their copies share no state and start no threads."""


class Task:
    def __init__(
        self,
        config: Env,
        *,
        self_play: bool = False,
        teams: Mapping[str, Sequence[str]] | None = None,
        evaluates: bool = True,
    ) -> None:
        """Unless it `evaluates`, no attempt is made to run more copies than training needs."""
        self.config, self.borrowed = config, is_instance(config.id)
        """Whether there is just one environment, which is the user's and so is left open."""
        self.exclusive = self.borrowed
        """Whether evaluation can have an environment only once training has closed its own."""
        self.kind: Literal["single", "vector", "game"] = "single"
        self.copies = 1 if self.borrowed else config.num_envs
        find_teams_of = functools.partial(find_teams, config, self_play, teams)
        with seeded(0), contextlib.ExitStack() as stack:
            env = make(config, 0)
            stack.callback(self._close, env)
            self.teams = find_teams_of(env)
            if is_game(env):
                self.kind = "game"
            elif isinstance(env, VectorEnv):
                self.kind, self.copies = "vector", env.num_envs
            self.time_limit = time_limit(env)
            """0 if the environment declares none."""
            self.wraps_rewards = bool(reward_wrappers(env))
            self._wrapper_with_history = wrapper_with_history(env)
            self._is_stock = (
                is_registered(config.id) and is_wholly_stock(env) and not getattr(env, DREW)
            )
            self.tensor_env = self._choose_tensor_env(env)
            is_alone = self.copies == 1 or self.kind == "vector"
            if evaluates and is_alone and not (self.borrowed or self._is_stock or self.tensor_env):
                self._try_a_second(env, find_teams_of)
        if config.workers and (self.kind != "single" or is_instance(config.id)):
            raise PurerlError(
                "env.workers serves Gymnasium environments given by id, class or factory. Set "
                "it to 0."
            )
        self.metadata: Mapping[str, Any] = getattr(env, "metadata", {})
        self.copies_differ = not self.tensor_env and getattr(env, DREW)
        """Whether each copy draws something of its own as it is built, such as a layout."""
        module = type(env.unwrapped).__module__
        self.is_light = not (self.exclusive or self.copies_differ) and module.startswith(
            ("gymnasium.", "pettingzoo.classic.", "purerl.")
        )
        """Whether making more copies than training uses is known to be harmless."""
        self._may_fork = (
            config.workers is None
            and self._is_stock
            and module.startswith(SIMULATORS)
            and env.render_mode is None
            and not config.has_python_objects
        )
        """Whether nobody could tell which process steps a copy."""

    def require_reproducible_observations(self) -> None:
        if name := self._wrapper_with_history:
            raise PurerlError(
                f"The wrapper {name} makes observations depend on earlier episodes. Evaluation, "
                "`load` and the export would lack its statistics, and so show the policy other "
                "inputs. Remove it, and set normalize.observations=true."
            )

    def max_steps(self, setting: int | None) -> int:
        """Where evaluation cuts an episode. An environment that keeps its time limit ends first."""
        return setting or max(LONGEST_EPISODE, 2 * self.time_limit)

    def shapes(self) -> Any:
        """All that a compiled program depends on, as plain data."""
        teams = {
            name: [team.spec.fingerprint(), self.copies * team.seats]
            for name, team in self.teams.items()
        }
        kwargs = self.config.model_dump()["kwargs"]
        return [teams, self.tensor_env and [name_of(type(self.tensor_env)), kwargs]]

    def open(
        self,
        team: str,
        timestep: TimeStep,
        outcomes: Outcomes,
        rival: Rival | None = None,
        *,
        run_seed: int = 0,
        cores: int = 1,
        **extra: Any,
    ) -> Source:
        """As many copies as the timestep has room for. `extra` is more arguments for each.

        A run's seed always builds the same copies, for training and for evaluation.
        """
        own = self.teams[team]
        copies = range(len(timestep.start) // own.seats)
        seeds: Sequence[int | None] = copy_seeds(run_seed, len(copies))
        if self._is_stock or self.tensor_env:  # The one in the kernel was built from 0.
            seeds = [None if self._is_stock else 0] * len(copies)
        config = self.config

        def build(copy: int) -> Any:
            return make(config, seeds[copy], **extra)

        arrays = own.spec, timestep, outcomes
        if config.workers and len(copies) > 1:
            return Workers(build, arrays, run_seed, config.workers, forks=False)
        # The fewest processes that make the largest share as small as it can be.
        shares = math.ceil(len(copies) / math.ceil(len(copies) / cores))
        if shares > 1 and self._may_fork and not extra and sys.platform == "linux" and has_fork():
            with contextlib.suppress(OSError):  # No more processes, or no semaphores.
                return Workers(build, arrays, run_seed, shares, forks=True)
        envs = [build(copy) for copy in ([0] if self.kind == "vector" else copies)]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise PurerlError(
                f"{name_of(self.config.id)} returns the same environment each time. Make a new "
                "one in it, or set env.num_envs=1."
            )
        if self.kind == "game":
            source: LocalSource = Matches(envs, arrays, run_seed, own.seatings, rival)
        elif self.kind == "vector":
            source = Vector(envs[0], arrays, run_seed)
        else:
            source = Copies(envs, arrays, run_seed)
        source.borrowed = self.borrowed
        return source

    def _close(self, env: Any) -> None:
        if not self.borrowed and hasattr(env, "close"):
            env.close()

    def _try_a_second(self, first: Any, find_teams_of: Callable[[Any], Any]) -> None:
        try:
            second = make(self.config, 0)
            self.exclusive = self.borrowed = bool(_bare_ids(first) & _bare_ids(second))
            with contextlib.ExitStack() as stack:
                stack.callback(self._close, second)
                find_teams_of(second)  # Some connect only as they reset.
        except Exception:  # The first was made in just this way, so it is what stands in the way.
            self.exclusive = True

    def _choose_tensor_env(self, env: Any) -> TensorEnv | None:
        config = self.config
        if config.backend == "gymnasium":
            return None
        if isinstance(env, AsGymnasium):
            return env.tensor_env
        changed = config.kwargs or config.wrappers or config.workers
        plain = isinstance(config.id, str) and not changed
        # Someone may have registered a task of their own under the same id.
        if plain and config.id in TWINS and type(env.unwrapped).__module__.startswith("gymnasium."):
            twin = TWINS[config.id]()
            if env.spec.max_episode_steps == twin.max_episode_steps and not env.spec.kwargs:
                return twin
        if config.backend == "tensor":
            raise PurerlError(
                f"env.backend=tensor needs a TensorEnv or one of {', '.join(TWINS)}, with no "
                "wrappers, workers or (for those ids) kwargs. Use env.backend=gymnasium."
            )
        return None


def _bare_ids(env: Any) -> set[int]:
    bare = layers(env)[-1]
    copies = bare.envs if isinstance(bare, SyncVectorEnv) else []
    return {id(bare), *(id(each.unwrapped) for each in copies)}
