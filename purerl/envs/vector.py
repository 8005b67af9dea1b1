"""A user's own Gymnasium vector environment, in any autoreset mode."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation

from purerl.core.spaces import Array, nest
from purerl.core.spec import MASK_KEY, Spec
from purerl.envs.source import Board, Outcomes, Source, copy_seeds, read_mask


class Vector(Source):
    def __init__(
        self, env: VectorEnv, spec: Spec, board: Board, outcomes: Outcomes, *, borrowed: bool
    ) -> None:
        super().__init__(spec, board, outcomes)
        self.env, self.borrowed = env, borrowed
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resetting = np.zeros(env.num_envs, bool)
        inner = env.unwrapped
        if self.mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            # It resets before it copies the final observation, which an environment may then
            # overwrite.
            inner.envs = [TransformObservation(each, copy.deepcopy, None) for each in inner.envs]

    def reset(self, seed: int) -> None:
        observation, info = self.env.reset(seed=copy_seeds(seed, 1)[0])
        self._resetting[:] = False
        self._show(slice(None), observation, info)
        self.board.start[:] = True

    def step(self, t: int) -> None:
        board, outcomes = self.board, self.outcomes
        parts = (
            array.astype(part.space.dtype)
            for part, array in zip(self.spec.parts, board.action, strict=True)
        )
        observation, reward, terminated, truncated, info = self.env.step(
            nest(self.spec.action_space, parts)
        )
        self._show(slice(None), observation, info)
        self.write_next_observation(t, observation)
        outcomes.reward[t], outcomes.terminated[t], outcomes.truncated[t] = (
            reward,
            terminated,
            truncated,
        )
        if self.spec.masked:
            outcomes.next_mask[t] = board.mask
        ended = outcomes.terminated[t] | outcomes.truncated[t]
        for slot in np.flatnonzero(ended).tolist():
            self._finish(t, slot, info)

        if self.mode is AutoresetMode.NEXT_STEP:
            outcomes.valid[t], board.start[:] = ~self._resetting, self._resetting
            self._resetting = ended
            board.acting[:] = ~ended  # Its next action is ignored.
            return
        board.start[:] = ended
        if self.mode is AutoresetMode.DISABLED and ended.any():
            observation, info = self.env.reset(options={"reset_mask": ended.copy()})
            self._show(ended, observation, info)

    def state_dict(self) -> Any:
        if not hasattr(self.env, "state_dict"):
            return None
        return {"env": self.env.state_dict(), "resetting": self._resetting}

    def restore(self, state: Any) -> bool:
        if state is not None:
            self.env.reset(seed=0)
            self.env.load_state_dict(state["env"])  # type: ignore[attr-defined]
            self._resetting = state["resetting"]
        return state is not None

    def render(self) -> Any:
        frames = self.env.render()
        return frames and frames[0]

    def close(self) -> None:
        if not self.borrowed:
            self.env.close()

    def _show(self, slots: slice | Array, observation: Any, info: Mapping[str, Any]) -> None:
        for field, array in zip(self.spec.fields, self.board.observation, strict=True):
            array[slots] = np.asarray(field.pick(observation))[slots]
        self.board.acting[slots] = True
        if self.spec.masked:
            self.board.mask[slots] = self._masks(observation, info)[slots]

    def _masks(self, observation: Any, info: Mapping[str, Any]) -> Array:
        if self.spec.mask_source == "method":
            rows = method_masks(self.env)
        else:
            rows = (observation if self.spec.mask_source == "observation" else info).get(MASK_KEY)
        if rows is None:
            return np.ones(self.board.mask.shape, bool)
        if isinstance(rows, tuple) and self.spec.mask_source == "observation":
            return np.hstack(rows)
        everything = np.ones(self.spec.choices, bool)
        return np.stack(
            [everything if row is None else self.spec.flatten_mask(row) for row in rows]
        )

    def _finish(self, t: int, slot: int, info: Mapping[str, Any]) -> None:
        own = _info_of(info, slot)
        if self.mode is AutoresetMode.SAME_STEP:
            final, own = own["final_obs"], own.get("final_info", own)
            self.write_next_observation((t, slot), final)
            if self.spec.masked:
                known = (
                    self.spec.mask_source != "method"
                )  # The method already speaks of the next episode.
                self.outcomes.next_mask[t, slot] = (
                    read_mask(self.spec, None, final, own) if known else True
                )
        self.note_ending(own)


def method_masks(env: Any) -> Any:
    """Each copy's `action_masks()`, or `None` if there is no such method."""
    if hasattr(env, "action_masks"):
        return env.action_masks()
    if hasattr(env.unwrapped, "call") and all(
        env.unwrapped.call("has_wrapper_attr", "action_masks")
    ):
        return env.unwrapped.call("action_masks")
    return None


def _info_of(info: Mapping[str, Any], slot: int) -> dict[str, Any]:
    """One copy's part of a vector environment's info, in which `_key` tells who has `key`."""
    return {
        key: _info_of(value, slot) if isinstance(value, Mapping) else value[slot]
        for key, value in info.items()
        if not key.startswith("_")
        and (isinstance(value, Mapping) or np.ndim(value))
        and (f"_{key}" not in info or info[f"_{key}"][slot])
    }
