"""Replay: a preallocated ring that stores each observation once.

A row holds an observation and, once it is known, the step taken from it. `following` points to the
row of the next observation, and `previous` to the slot's last step before this one. So an episode's
final observation is a row with no step. Rows are numbered from the start of the run, and row `n`
lives at `n % capacity`.

The links are arrays on the host, so that choosing rows never waits for a GPU. What the rows hold
is arrays too, or tensors on a device with memory of its own.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from purerl.core.spaces import Array
from purerl.core.spec import Spec
from purerl.core.state import Batch
from purerl.runs.checkpoints import Checkpoints
from purerl.runs.files import write_file

NONE = -1
CHUNK_BYTES = 64 * 2**20
STEP_FIELDS = ("start", "action", "reward", "terminated", "truncated")
LINKS = ("following", "previous")


def _columns(spec: Spec, rows: int) -> dict[str, Array]:
    columns = {f"observation.{k}": array for k, array in enumerate(spec.observation_arrays(rows))}
    if spec.masked:
        columns["mask"] = np.zeros((rows, spec.choices), bool)
    columns |= {name: np.zeros(rows, bool) for name in ("start", "terminated", "truncated")}
    columns |= {name: np.zeros(rows, np.int64) for name in LINKS}
    return columns | {
        "action": np.zeros((rows, spec.action_size), np.float32),
        "reward": np.zeros(rows, np.float32),
    }


def row_bytes(spec: Spec) -> int:
    return sum(column.nbytes for column in _columns(spec, 1).values())


class Replay:
    def __init__(
        self, spec: Spec, capacity: int, slots: int, device: torch.device | None = None
    ) -> None:
        self.spec, self.capacity, self.device = spec, capacity, device
        self.columns: dict[str, Any] = {
            name: column
            if device is None or name in LINKS
            else torch.zeros_like(torch.from_numpy(column), device=device)
            for name, column in _columns(spec, capacity).items()
        }
        self._sights = [
            column
            for name, column in self.columns.items()
            if name.startswith(("observation", "mask"))
        ]
        self.written = 0
        self.open_rows = np.full(slots, NONE)
        """Each slot's row that has its observation and waits for its step."""
        self.last_steps = np.full(slots, NONE)
        self.chunks: list[tuple[str, int]] = []
        """The files that hold the saved rows, each with the row at which it ends."""
        self._unsaved_from = 0

    @property
    def oldest(self) -> int:
        return max(0, self.written - self.capacity)

    def add(self, rollout: Batch, on_device: Batch | None = None) -> None:
        """rollout: NumPy arrays, `[time, slot, ...]`; on_device: its twin, if rows are there."""
        flags: Any = rollout
        data: Any = on_device or rollout
        now, after = (
            _sights(data.observation, data.mask),
            _sights(data.next_observation, data.next_mask),
        )
        for t, valid in enumerate(flags.valid):
            slots = valid.nonzero()[0]
            # An open row is also given up if this tick's own rows could overwrite it.
            lost = self.open_rows[slots] < max(0, self.written + 2 * len(slots) - self.capacity)
            if len(fresh := slots[flags.start[t, slots] | lost]):
                self.open_rows[fresh] = self._append(now, t, fresh)
            rows, following = self.open_rows[slots], self._append(after, t, slots)
            at = rows % self.capacity
            for name in STEP_FIELDS:
                self.columns[name][at] = getattr(data, name)[t, slots]
            self.columns["following"][at], self.columns["previous"][at] = (
                following,
                self.last_steps[slots],
            )
            self.open_rows[slots], self.last_steps[slots] = following, rows

    def can_sample(self) -> bool:
        return bool(self.last_steps.max() >= self.oldest)

    def sample(self, generator: np.random.Generator, batch: Batch, burn_in: int = 0) -> None:
        """Fill a `[time, sequence]` batch with windows that end at uniformly drawn steps."""
        out: Any = batch
        time, sequences = out.valid.shape
        rows = np.empty((time, sequences), np.int64)
        rows[-1] = self._draw_steps(generator, sequences)
        for t in range(time - 1, 0, -1):
            rows[t - 1] = np.where(
                rows[t] >= self.oldest, self.columns["previous"][rows[t] % self.capacity], NONE
            )
        real = rows >= self.oldest
        at = np.where(real, rows, rows[-1]) % self.capacity
        at, following = map(self._placed, (at, self.columns["following"][at] % self.capacity))
        pairs = zip(
            self._sights,
            _sights(out.observation, out.mask),
            _sights(out.next_observation, out.next_mask),
            strict=True,
        )
        for column, now, after in pairs:
            _gather(column, at, now)
            _gather(column, following, after)
        for name in STEP_FIELDS:
            _gather(self.columns[name], at, getattr(out, name))
        out.valid[:] = self._placed(real)
        if burn_in:
            out.burn_in[:burn_in], out.valid[:burn_in] = out.valid[:burn_in], False

    def save(self, folder: Path, prefix: str) -> dict[str, Any]:
        """Write the rows that changed since the last save as chunks, and return the rest."""
        step = max(1, CHUNK_BYTES // row_bytes(self.spec))
        chunks = [chunk for chunk in self.chunks if chunk[1] > self.oldest]
        for first in range(max(self._unsaved_from, self.oldest), self.written, step):
            end = min(first + step, self.written)
            at = np.arange(first, end) % self.capacity
            name = f"{prefix}-{self.written:012d}-{first:012d}.safetensors"
            if (name, end) not in chunks:
                rows = {k: torch.as_tensor(c[at]).cpu().numpy() for k, c in self.columns.items()}
                write_file(folder / name, {"first": first, "columns": rows})
                chunks.append((name, end))
        state = {
            "chunks": chunks,
            "written": self.written,
            "open_rows": self.open_rows,
            "last_steps": self.last_steps,
        }
        self._restore_counters(state)
        return state

    def restore(self, state: dict[str, Any], checkpoints: Checkpoints) -> None:
        for name, end in state["chunks"]:
            chunk = checkpoints.read_chunk(name)
            at = np.arange(chunk["first"], end) % self.capacity
            for key, column in self.columns.items():
                rows = chunk["columns"][key]
                column[at] = rows if key in LINKS else self._placed(rows)
        self._restore_counters(state)

    def _restore_counters(self, state: dict[str, Any]) -> None:
        self.chunks, self.written = list(state["chunks"]), state["written"]
        self.open_rows, self.last_steps = state["open_rows"], state["last_steps"]
        self._unsaved_from = int(
            self.open_rows.min(where=self.open_rows >= self.oldest, initial=self.written)
        )

    def _placed(self, array: Array) -> Any:
        return array if self.device is None else torch.from_numpy(array).to(self.device)

    def _append(self, sights: tuple[Array, ...], t: int, slots: Array) -> Array:
        rows = np.arange(self.written, self.written + len(slots))
        at = rows % self.capacity
        for column, values in zip(self._sights, sights, strict=True):
            column[at] = values[t, slots]
        self.columns["following"][at] = NONE
        self.written += len(slots)
        return rows

    def _draw_steps(self, generator: np.random.Generator, count: int) -> Array:
        found = np.empty(0, np.int64)
        while len(found) < count:
            rows = generator.integers(self.oldest, self.written, 2 * count)
            found = np.concatenate(
                [found, rows[self.columns["following"][rows % self.capacity] != NONE]]
            )
        return found[:count]


def _gather(column: Any, rows: Any, out: Any) -> None:
    if isinstance(column, np.ndarray):
        column.take(rows, 0, out, "clip")
    else:
        out.copy_(column[rows])


def _sights(observation: tuple[Array, ...], mask: Array | None) -> tuple[Array, ...]:
    return observation if mask is None else (*observation, mask)
