"""Replay on disk, as immutable chunks of rows that checkpoints share."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from purerl.runs.files import read_file, write_file
from purerl.trainer.replay import NONE, Replay

CHUNK_BYTES = 64 * 2**20
COUNTERS = ("written", "steps", "open_rows", "last_steps")


class ReplayFiles:
    """For a replay whose tensors stay the same ones as it fills."""

    def __init__(self, replay: Replay, prefix: str) -> None:
        self.replay, self.prefix, self.capacity = replay, prefix, replay.capacity
        self.columns = {k: v for k, v in replay.store.columns.items() if k != "step_rows"}
        self.chunks: list[tuple[str, int]] = []
        """The files that hold the saved rows, each with the row at which it ends."""
        self._unsaved_from = 0

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the rows that changed since the last save, and return the rest."""
        written, oldest = self._span()
        step = max(1, CHUNK_BYTES // sum(column[0].nbytes for column in self.columns.values()))
        chunks = [chunk for chunk in self.chunks if chunk[1] > oldest]
        for first in range(max(self._unsaved_from, oldest), written, step):
            end = min(first + step, written)
            name = f"{self.prefix}-{written:012d}-{first:012d}-{end:012d}.safetensors"
            if (name, end) not in chunks:
                at = torch.arange(first, end) % self.capacity
                rows = {key: column[at].cpu().numpy() for key, column in self.columns.items()}
                write_file(folder / name, {"first": first, "columns": rows})
                chunks.append((name, end))
        self._note_saved(chunks)
        return {"chunks": chunks} | {k: getattr(self.replay, k).cpu().numpy() for k in COUNTERS}

    def restore(self, saved: dict[str, Any], folder: Path) -> None:
        for name, end in saved["chunks"]:
            chunk = read_file(folder / Path(name).name)
            at = torch.arange(chunk["first"], end) % self.capacity
            for key, rows in chunk["columns"].items():
                self.columns[key][at] = torch.from_numpy(rows).to(self.columns[key].device)
        for key in saved.keys() & COUNTERS:
            getattr(self.replay, key).copy_(torch.as_tensor(saved[key]))
        self._note_saved(list(saved["chunks"]))

        written, oldest = self._span()
        rows = torch.arange(oldest, written, device=self.replay.steps.device)
        following = self.columns["following"][rows % self.capacity]
        steps, following = rows[following != NONE], following[following != NONE]
        if "steps" not in saved:  # Format 1 did not number the steps.
            before = torch.searchsorted(following.sort().values, rows)
            self.columns["steps_before"][rows % self.capacity] = before
            self.replay.steps.fill_(len(steps))
            self.chunks, self._unsaved_from = [], 0  # Its chunks lack those numbers.
        numbers = self.columns["steps_before"][following % self.capacity]
        self.replay.store.columns["step_rows"].fill_(NONE)[numbers % self.capacity] = steps

    def _span(self) -> tuple[int, int]:
        written = int(self.replay.written)
        return written, max(0, written - self.capacity)

    def _note_saved(self, chunks: list[tuple[str, int]]) -> None:
        """An open row has yet to get its step, and so is written again."""
        (written, oldest), open_rows = self._span(), self.replay.open_rows.cpu().numpy()
        self.chunks = chunks
        self._unsaved_from = int(np.min(open_rows, where=open_rows >= oldest, initial=written))
