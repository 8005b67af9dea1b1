"""Time each kernel eagerly and compiled, and its compilation from an empty cache.

python benchmarks/kernels.py [KEY=VALUE ...]     # for example: algo=sac env.id=Pendulum-v1
"""

import os
import sys
import tempfile
import time
import timeit

import torch
from omegaconf import OmegaConf

from purerl.config import Experiment
from purerl.runs.folder import RunFolder
from purerl.training.allocator import reusing_memory
from purerl.training.compiler import compile_kernels
from purerl.training.loop import Population
from purerl.training.plan import Plan
from purerl.training.processes import available_cores
from purerl.training.progress import Display


def eager_kernels(overrides, folder):
    settings = OmegaConf.to_container(OmegaConf.from_dotlist(overrides))
    plan = Plan(Experiment.parse(settings | {"compile": False}))
    torch.set_num_threads(threads := plan.threads(1, available_cores()))
    population = Population([(plan, RunFolder(folder))], Display(0, quiet=True), threads)
    population.start()
    return next(iter(population.learners.values())).kernels


def flops(kernel):
    """In matrix products and forward convolutions."""
    with torch.profiler.profile(with_flops=True) as profile:
        kernel.run()
    products = ("aten::mm", "aten::addmm", "aten::bmm", "aten::conv2d")
    return sum(event.flops for event in profile.key_averages() if event.key in products)


def microseconds(kernel):
    kernel.run()
    calls, seconds = timeit.Timer(kernel.run).autorange()
    return 1e6 * seconds / calls


def main():
    with tempfile.TemporaryDirectory() as scratch, reusing_memory():
        os.environ["PURERL_CACHE"] = f"{scratch}/cache"
        print(
            "| Kernel | Eager | Compiled | Gain | GFLOP/s | Compile time "
            "|\n|---|---|---|---|---|---|"
        )
        for kernel in eager_kernels(sys.argv[1:], scratch):
            work, eager, began = flops(kernel), microseconds(kernel), time.perf_counter()
            if reason := compile_kernels(
                [kernel], "benchmark", torch.get_num_threads(), lambda: None
            ):
                sys.exit(reason)
            seconds, compiled = time.perf_counter() - began, microseconds(kernel)
            print(
                f"| {kernel.name} | {eager:,.0f} µs | {compiled:,.0f} µs | {eager / compiled:.1f}x "
                f"| {work / compiled / 1e3:.0f} | {seconds:.0f} s |"
            )


if __name__ == "__main__":
    main()
