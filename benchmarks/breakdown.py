"""Where each workload's time goes, and how far that is from what the machine could do.

    python benchmarks/breakdown.py [WORKLOAD ...]

The limit is the environment's own time, plus the matmuls at the rate of one large matmul.
"""

import sys
import time
from collections import Counter

import torch
from inside import flops, population, programs_of, seconds_per_call
from workloads import WORKLOADS

from purerl.compiler.native import steps
from purerl.system.allocator import keep_freed_memory
from purerl.system.stopping import StopRequest

ONE_CORES_SHARE = {
    "F": ("env.backend=tensor total_steps=1e5", 8),
    "G-tensor": ("env.backend=tensor total_steps=5e4", 16),
    "G-gymnasium": ("env.backend=gymnasium total_steps=3e4", 16),
}


def peak_flops(threads):
    square, out = torch.rand(2, 512, 512)
    return 2 * 512**3 / seconds_per_call(steps.matmul(square, square, out=out, threads=threads))


def time_parts(run):
    """Seconds and calls of the loop, the environments and each program."""
    seconds, calls = Counter(), Counter()

    def timed(name, function):
        def call(*arguments):
            began = time.perf_counter()
            function(*arguments)
            seconds[name] += time.perf_counter() - began
            calls[name] += 1

        return call

    for program in programs_of(run):
        program.run = timed(program, program.run)
    for member in run.live.values():
        if member.source:
            member.source.step = timed("environment", member.source.step)
    timed("all", run.loop)(StopRequest())
    return seconds, calls


def row(name):
    overrides, members = ONE_CORES_SHARE.get(name, (WORKLOADS[name][0], 1))
    threads = 1 if members > 1 else None
    with population(f"{overrides} compile=true", members, threads) as run:
        run.start()
        seconds, calls = time_parts(run)
        taken = sum(journal.summary["env_steps"] for journal in run.journals.values())
        programs = programs_of(run)
        work = sum(calls[program] * flops(program) for program in programs)
    total, environment = seconds["all"], seconds["environment"]
    native = sum(seconds[program] for program in programs)
    parts = (environment, native, total - environment - native)
    limit = environment + work / peak_flops(run.threads)
    cells = [name, run.threads, f"{1e6 * total / taken:,.1f} µs"]
    cells += [*(f"{part / total:.0%}" for part in parts), f"{total / limit:.2f}x"]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    keep_freed_memory()
    print("| | Threads | A step | Environment | Programs | Python | Over the limit |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or [name for name in WORKLOADS if name != "I"]:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
