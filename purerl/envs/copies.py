"""Copies of a Gymnasium environment, stepped one after another in this process."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.envs.source import Board, Outcomes, Source, copy_seeds, read_mask

LONGEST_REPLAY = 100_000
OLD_GYM = (
    "This environment follows the old Gym API. Gymnasium's `reset(seed=...)` returns "
    "(observation, info), and its `step` returns (observation, reward, terminated, truncated, "
    "info). Subclass gymnasium.Env and return those, or convert it with the shimmy package."
)


class Copies(Source):
    """An open episode is saved through `state_dict` where an environment has one. For Gymnasium's
    own, it is saved as the generator's state at its reset and the actions since.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        spec: Spec,
        board: Board,
        outcomes: Outcomes,
        first: int = 0,
    ) -> None:
        super().__init__(spec, board, outcomes)
        self.envs, self.first = list(envs), first
        self._masked = spec.masked
        inner = self.envs[0].unwrapped
        self._has_state = hasattr(inner, "state_dict") and hasattr(inner, "load_state_dict")
        self._replayable = type(inner).__module__.startswith("gymnasium.")
        self._origins: list[Any] = [None] * len(envs)
        self._first_ticks = [0] * len(envs)
        self._log: list[list[Any]] = []
        self._log_from = 0

    def reset(self, seed: int) -> None:
        for slot, own in enumerate(copy_seeds(seed, self.first + len(self.envs))[self.first :]):
            self._begin(slot, own)

    def step(self, t: int) -> None:
        board, outcomes, masked = self.board, self.outcomes, self._masked
        write, write_next = self.write_observation, self.write_next_observation
        actions = self.spec.split_actions(board.action)
        if self._replayable:
            self._remember(actions)
        board.start.fill(False)
        for slot, env in enumerate(self.envs):
            try:
                observation, reward, terminated, truncated, info = env.step(actions[slot])
            except ValueError as error:
                if "(expected 5, got 4)" in str(error):
                    raise PurerlError(OLD_GYM) from None
                raise
            index = t, slot
            write_next(index, observation)
            outcomes.reward[index] = reward
            if masked:
                board.mask[slot] = outcomes.next_mask[index] = read_mask(
                    self.spec, env, observation, info
                )
            if terminated or truncated:
                outcomes.terminated[index], outcomes.truncated[index] = terminated, truncated
                self.note_ending(info)
                self._begin(slot, None)
            else:
                write(slot, observation)

    def state_dict(self) -> list[Any]:
        return [self._state_of(slot) for slot in range(len(self.envs))]

    def restore(self, state: list[Any]) -> bool:
        if any(own is None for own in state):
            return False
        if self._has_state:
            for env, own in zip(self.envs, state, strict=True):
                _load_layers(env, own)
            return True
        longest = max(len(own["actions"]) for own in state)
        padded = [[None] * (longest - len(own["actions"])) + own["actions"] for own in state]
        self._log, self._log_from = [list(tick) for tick in zip(*padded, strict=True)], 0
        self._origins = [own["origin"] for own in state]
        self._first_ticks = [longest - len(own["actions"]) for own in state]
        return all(
            self.shows(slot, _replay(self.envs[slot], **own)) for slot, own in enumerate(state)
        )

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _begin(self, slot: int, seed: int | None) -> None:
        env = self.envs[slot]
        if self._replayable:
            self._origins[slot] = (
                env.unwrapped.np_random.bit_generator.state if seed is None else seed
            )
            self._first_ticks[slot] = self._log_from + len(self._log)
        observation, info = env.reset() if seed is None else env.reset(seed=seed)
        self.write_observation(slot, observation)
        self.board.start[slot] = True
        if self.spec.masked:
            self.board.mask[slot] = read_mask(self.spec, env, observation, info)

    def _remember(self, actions: list[Any]) -> None:
        self._log.append(actions)
        if not len(self._log) % 1024:
            unneeded = max(min(self._first_ticks) - self._log_from, len(self._log) - LONGEST_REPLAY)
            del self._log[: max(0, unneeded)]
            self._log_from += max(0, unneeded)

    def _state_of(self, slot: int) -> Any:
        if self._has_state:
            generator = self.envs[slot].unwrapped.np_random.bit_generator.state
            return {
                "layers": [_layer_state(layer) for layer in _layers(self.envs[slot])],
                "generator": generator,
            }
        since = self._first_ticks[slot] - self._log_from
        if not self._replayable or since < 0:
            return None
        return {
            "origin": self._origins[slot],
            "actions": [tick[slot] for tick in self._log[since:]],
        }


def _replay(env: gymnasium.Env[Any, Any], origin: Any, actions: list[Any]) -> Any:
    if isinstance(origin, int):
        observation, _ = env.reset(seed=origin)
    else:
        env.reset(seed=0)
        env.unwrapped.np_random.bit_generator.state = origin
        observation, _ = env.reset()
    for action in actions:
        observation, *_ = env.step(action)
    return observation


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _layer_state(layer: Any) -> Any:
    if isinstance(layer, TimeLimit):
        return layer._elapsed_steps
    return layer.state_dict() if hasattr(layer, "state_dict") else None


def _load_layers(env: gymnasium.Env[Any, Any], state: dict[str, Any]) -> None:
    env.reset(seed=0)
    env.unwrapped.np_random.bit_generator.state = state["generator"]
    for layer, own in zip(_layers(env), state["layers"], strict=True):
        if isinstance(layer, TimeLimit):
            layer._elapsed_steps = own
        elif hasattr(layer, "load_state_dict"):
            layer.load_state_dict(own)
