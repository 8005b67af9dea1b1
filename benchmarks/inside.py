"""A run's parts, for timing them inside this process."""

import tempfile
import timeit
from contextlib import contextmanager

import torch
from timing import as_settings

from purerl.config import Experiment
from purerl.runs.folder import RunFolder
from purerl.system.processes import available_cores
from purerl.system.progress import Display
from purerl.training.plan import Plan
from purerl.training.population import Population


@contextmanager
def population(overrides, members=1, threads=None):
    """Not yet started."""
    settings = as_settings(f"eval.episodes=0 {overrides}")
    first = Plan(Experiment.parse(settings))
    plans = [
        Plan(Experiment.parse(settings | {"seed": seed}), first.task, first)
        for seed in range(members)
    ]
    threads = threads or first.threads(available_cores())
    torch.set_num_threads(first.torch_threads(members, threads))
    with tempfile.TemporaryDirectory() as scratch:
        seats = [(plan, RunFolder(tempfile.mkdtemp(dir=scratch))) for plan in plans]
        yield Population(seats, Display(0, quiet=True), threads)


def programs_of(started):
    return next(iter(started.learners.values())).programs


def flops(program):
    """Of one call, in matmuls and convolutions."""
    return 2 * sum(kernel.calls * kernel.multiplications for kernel in program.trace().kernels)


def seconds_per_call(call):
    call()
    calls, seconds = timeit.Timer(call).autorange()
    return seconds / calls
