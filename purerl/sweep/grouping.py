"""Sharing trials out among populations."""

import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from purerl.sweep.trials import Trial
from purerl.system.memory import usable_memory

LARGEST_ON_CPU = 16
"""More members only push one another out of the processor's cache."""
PROCESS_BYTES = 500_000_000


@dataclass
class Lineup:
    """One population: its trials by index, with `None` where there is none."""

    members: list[Trial | None]
    threads: int

    @property
    def trials(self) -> list[Trial]:
        return [trial for trial in self.members if trial]

    @property
    def memory(self) -> int:
        return PROCESS_BYTES + len(self.members) * self.trials[0].plan.sizes.total

    @property
    def runs_alone(self) -> bool:
        """It has the GPU, or a simulator of which there can be only one."""
        plan = self.trials[0].plan
        return plan.experiment.device != "cpu" or (plan.task.exclusive and not plan.task.borrowed)

    def record(self) -> None:
        """Queue the trials on disk, each with its index, so that they continue as they began."""
        # "table", "seat" and "seating" are the words of the run folder's format.
        shared = {"table": secrets.token_hex(4), "size": len(self.members), "threads": self.threads}
        for trial in self.trials:
            folder, place = trial.folder, shared | {"seat": self.members.index(trial)}
            queued = {"status": "interrupted", "eval_return": None, "seating": place}
            with folder.claimed():
                folder.write_summary({"env_steps": 0} | folder.read_summary() | queued)
                trial.plan.provenance.write(folder)
                folder.write_config(trial.plan.experiment.to_data() | {"run_dir": str(folder.path)})


def form_populations(trials: Sequence[Trial], cores: int) -> list[Lineup]:
    """Interrupted trials keep their places, as a population's size changes rounding."""
    kept: dict[tuple[str, str], Lineup] = {}
    groups: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        summary = trial.folder.read_summary()
        if summary.get("status") == "interrupted" and (place := summary.get("seating")):
            empty = Lineup([None] * place["size"], place["threads"])
            kept.setdefault((place["table"], trial.group), empty).members[place["seat"]] = trial
        else:
            groups[trial.group].append(trial)

    parts = math.ceil(cores / max(1, len(groups)))
    rows = [row for group in groups.values() for row in _split(group, parts, cores)]
    cores_each = max(1, cores // max(1, len(rows) + len(kept)))
    fresh = [Lineup(row, row[0].plan.threads(cores_each)) for row in rows if row[0]]
    return [*kept.values(), *fresh]


def _split(group: list[Trial], parts: int, cores: int) -> list[list[Trial | None]]:
    """Rows of one size, so that they share their compiled programs."""
    plan = group[0].plan
    if plan.experiment.device == "cpu":
        room = usable_memory() // cores - PROCESS_BYTES
        largest = min(LARGEST_ON_CPU, room // plan.sizes.total)
    else:
        parts, largest = 1, usable_memory(plan.experiment.device) // plan.sizes.total
    largest = 1 if plan.task.exclusive else largest
    rounds = math.ceil(len(group) / (parts * max(1, largest)))
    size = math.ceil(len(group) / (parts * rounds))
    padded: list[Trial | None] = [*group, *[None] * (-len(group) % size)]
    return [padded[first : first + size] for first in range(0, len(padded), size)]
