"""A user's own Gymnasium vector environment, in any autoreset mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from purerl.core.errors import PurerlError
from purerl.core.spaces import Array, nest
from purerl.core.spec import MASK_KEY
from purerl.envs.adapters import VectorAdapter
from purerl.envs.autoreset import FINAL_KEYS, NOT_NEXT_STEP, SAME_STEP_NEEDS, declared_mode
from purerl.envs.fit import FitCheck
from purerl.envs.layers import layers
from purerl.envs.local import LocalSource
from purerl.envs.saving import has_state_dict, load_layers, save_layers
from purerl.envs.source import Arrays, copy_seeds, read_mask


class Vector(LocalSource):
    def __init__(self, env: VectorEnv, arrays: Arrays, seed: int) -> None:
        self.env, self._adapter = env, VectorAdapter(env)
        super().__init__([env], [self._adapter], arrays, seed, self._adapter.is_stock)
        self.mode = declared_mode(env)
        """With none declared, it is taken to be the next-step mode for as long as it behaves so."""
        self._resetting = np.zeros(env.num_envs, bool)
        self._final_fit = FitCheck(self.spec.observation_space)

    def reset(self, seed: int) -> None:
        self._activate(seed)
        observation, info = self._adapter.reset(seed=copy_seeds(seed, 1)[0])
        self._resetting[:] = False
        self._show(slice(None), observation, info)
        self.timestep.start[:] = True

    def step(self, t: int) -> None:
        timestep, outcomes = self.timestep, self.outcomes
        parts = zip(self.spec.parts, timestep.action, strict=True)
        actions = nest(self.spec.action_space, (a.astype(part.space.dtype) for part, a in parts))
        self._activate()
        observation, reward, terminated, truncated, info = self._adapter.step(actions)
        self._show(slice(None), observation, info)
        self.write_next_observation(t, observation)
        outcomes.reward[t] = reward
        outcomes.terminated[t], outcomes.truncated[t] = terminated, truncated
        if self.task_reward is not None:
            self.task_reward[t] = self._adapter.task_reward
        if self.spec.masked:
            outcomes.next_mask[t] = timestep.mask
        ended = outcomes.terminated[t] | outcomes.truncated[t]
        if self.mode is None and (self._resetting & (ended | (self.score[t] != 0))).any():
            raise PurerlError(NOT_NEXT_STEP)
        for slot in np.flatnonzero(ended).tolist():
            self._finish(t, slot, info)

        if self.mode in (None, AutoresetMode.NEXT_STEP):
            outcomes.valid[t], timestep.start[:] = ~self._resetting, self._resetting
            self._resetting = ended
            timestep.acting[:] = ~ended  # Its next action is ignored.
            return
        timestep.start[:] = ended
        if self.mode is AutoresetMode.DISABLED and ended.any():
            observation, info = self._adapter.reset(options={"reset_mask": ended.copy()})
            self._show(ended, observation, info)

    def state_dict(self) -> Any:
        if not has_state_dict(bare := self.env.unwrapped):
            return None
        generator = bare.np_random.bit_generator.state if bare._np_random else None
        return {"resetting": self._resetting, "generator": generator} | save_layers(self.env)

    def restore(self, state: Any) -> bool:
        if state is None:
            return False
        self._activate()
        self._adapter.reset(seed=0)
        self._resetting = state["resetting"]
        if state.get("generator"):
            self.env.unwrapped.np_random.bit_generator.state = state["generator"]
        if "env" in state:  # Version 0.3 saved the outermost layer only.
            state = {"layers": [state["env"], *(None for _ in layers(self.env)[1:])]}
        return load_layers(self.env, state)

    def render(self) -> Any:
        frames = super().render()
        return None if frames is None or not len(frames) else frames[0]

    def _show(self, slots: slice | Array, observation: Any, info: Mapping[str, Any]) -> None:
        for field, array in zip(self.spec.fields, self.timestep.observation, strict=True):
            array[slots] = np.asarray(field.pick(observation))[slots]
        self.timestep.acting[slots] = True
        if self.spec.masked:
            self.timestep.mask[slots] = self._masks(observation, info)[slots]

    def _masks(self, observation: Any, info: Any) -> Array:
        if self.spec.mask_source == "method":
            rows = method_masks(self.env)
        else:
            rows = masks_in(observation if self.spec.mask_source == "observation" else info)
        if rows is None:
            return np.ones(self.timestep.mask.shape, bool)
        if isinstance(rows, tuple) and self.spec.mask_source == "observation":
            rows = np.hstack(rows)
        everything = np.ones(self.spec.choices, bool)
        masks = [everything if row is None else self.spec.flatten_mask(row) for row in rows]
        return np.stack(masks)

    def _finish(self, t: int, slot: int, info: Mapping[str, Any]) -> None:
        own = _info_of(info, slot)
        final = next((own[key] for key in FINAL_KEYS if own.get(key) is not None), None)
        if self.mode is None and final is not None:
            self.mode = AutoresetMode.SAME_STEP
        if self.mode is AutoresetMode.SAME_STEP:
            if final is None:
                raise PurerlError(f"This vector environment gives no final_obs. {SAME_STEP_NEEDS}")
            own = own.get("final_info", own) or {}
            if not self._adapter.is_stock:
                self._final_fit.require(final)
            self.write_next_observation((t, slot), final)
            if self.spec.masked:
                # The method already speaks of the next episode.
                is_late = self.spec.mask_source == "method"
                mask = True if is_late else read_mask(self.spec, None, final, own)
                self.outcomes.next_mask[t, slot] = mask
        self.note_ending(own)


def method_masks(env: Any) -> Any:
    """Each copy's `action_masks()`, or `None` if there is no such method."""
    for layer in layers(env):
        if (masks := getattr(layer, "action_masks", None)) is not None:
            return masks() if callable(masks) else masks
    bare = env.unwrapped
    if hasattr(bare, "call") and all(bare.call("has_wrapper_attr", "action_masks")):
        return bare.call("action_masks")
    return None


def masks_in(batch: Any) -> Any:
    """Each copy's mask from observations or infos, or `None`. Infos may come as a list."""
    if isinstance(batch, Mapping):
        return batch.get(MASK_KEY)
    rows = [(info or {}).get(MASK_KEY) for info in batch]
    return rows if any(row is not None for row in rows) else None


def _info_of(info: Any, slot: int) -> dict[str, Any]:
    """One copy's part of a vector environment's info, in which `_key` tells who has `key`."""
    if not isinstance(info, Mapping):
        return info[slot] or {}
    return {
        key: _info_of(value, slot) if isinstance(value, Mapping) else value[slot]
        for key, value in info.items()
        if not str(key).startswith("_")
        and (isinstance(value, Mapping | list) or np.ndim(value))
        and (f"_{key}" not in info or info[f"_{key}"][slot])
    }
