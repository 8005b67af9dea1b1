"""How much memory and arithmetic a run needs, estimated before anything large is allocated."""

import functools
import itertools
import math
import multiprocessing
from pathlib import Path

import psutil
import torch

from purerl.algos.base import OffPolicy, OnPolicy
from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.spec import Spec
from purerl.envs.task import Task
from purerl.nets.inputs import Inputs
from purerl.training.processes import fork
from purerl.training.replay import row_bytes

USABLE_SHARE = 0.85
BYTES_PER_WEIGHT = 40  # With its gradient, moments, target, temporaries and a checkpoint's copy.
BYTES_PER_COPY = 8_000  # The lightest of Gymnasium environments.


def usable_memory(device: str = "cpu") -> int:
    if device != "cpu":
        return int(USABLE_SHARE * _gpu_memory(device))
    limits = [psutil.virtual_memory().total]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return int(USABLE_SHARE * min(limits))


@functools.cache
def _gpu_memory(device: str) -> int:
    """Asked in a child, as a process that has started CUDA cannot fork a sweep's workers."""
    total = multiprocessing.RawValue("q", 0)

    def ask() -> None:
        total.value = torch.cuda.get_device_properties(device).total_memory

    if torch.cuda.is_initialized():
        ask()
    else:
        fork(ask).join()
    if not total.value:
        raise PurerlError(f"CUDA did not start on {device}. Check its driver, or use device=cpu.")
    return int(total.value)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


class Sizes:
    def __init__(self, experiment: Experiment, task: Task) -> None:
        self.experiment, self.task = experiment, task
        self.update_work = 0
        """Multiply-adds in one update's forward pass."""
        self.needs = {
            "algo.replay_size": 0,
            "env.num_envs": 0,
            "net.hidden": 0,
            "the batch size": 0,
        }
        """Bytes, by the setting that they grow with."""
        for team in task.teams.values():
            self._add(team.spec, task.copies * team.seats)

    @property
    def total(self) -> int:
        return sum(self.needs.values())

    def require_room(self) -> None:
        room = usable_memory(self.experiment.device)
        if self.total <= room:
            return
        key = max(self.needs, key=lambda name: self.needs[name])
        share = 0.9 * max(0.05 * room, room - (self.total - self.needs[key])) / self.needs[key]
        algo, net = self.experiment.algo, self.experiment.net
        replay, widest = getattr(algo, "replay_size", 0), max((*(net.hidden or ()), net.memory))
        copies = _rounded(self.task.copies * share)
        advice = {
            "algo.replay_size": f"algo.replay_size={_rounded(replay * share)}",
            "env.num_envs": f"env.num_envs={copies} or a smaller algo.rollout_steps",
            "net.hidden": f"widths of {_rounded(widest * math.sqrt(share))} or less",
            "the batch size": f"a batch of {_rounded(self._batch * share)}",
        }
        raise PurerlError(
            f"This run needs about {gigabytes(self.total)} of memory "
            f"({gigabytes(self.needs[key])} for {key}), "
            f"and {gigabytes(room)} can be used here. Try {advice[key]}."
        )

    def _add(self, spec: Spec, slots: int) -> None:
        algo, net = self.experiment.algo, self.experiment.net
        heads, inputs = algo.heads(spec), Inputs(spec, net.image_layout).each
        pixels = sum(each.field.size for each in inputs if each.layout)
        features = sum(net.cnn_features if each.layout else each.float_shape[0] for each in inputs)
        widths = [features, *(heads.hidden if net.hidden is None else net.hidden)]
        towers = 1 + (heads.q_critics or 1)
        weights = towers * (
            sum(a * b for a, b in itertools.pairwise(widths))
            + 4 * net.memory * (widths[-1] + net.memory)
        )
        activation_bytes = 4 * (towers * (2 * sum(widths) + 12 * net.memory) + 3 * pixels)

        rows = algo.rollout_steps * slots
        per_row = 2 * row_bytes(spec)
        if isinstance(algo, OffPolicy):
            self._batch = algo.batch_size
            self.needs["algo.replay_size"] += algo.replay_size * row_bytes(spec)
        else:
            assert isinstance(algo, OnPolicy)
            self._batch = min(rows, algo.passes()[1] or rows)
            per_row += activation_bytes // 2
        self.needs["env.num_envs"] += rows * per_row + slots * BYTES_PER_COPY * (
            self.task.tensor_env is None
        )
        self.needs["net.hidden"] += weights * BYTES_PER_WEIGHT
        self.needs["the batch size"] += self._batch * 2 * activation_bytes
        self.update_work = max(self.update_work, self._batch * (weights + 200 * pixels))


def _rounded(value: float) -> int:
    """Down, to two digits."""
    unit = 10 ** max(0, len(str(int(value))) - 2)
    return max(1, int(value) // unit * unit)
