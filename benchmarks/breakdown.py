"""Where each workload's time goes, and how far that is from what the machine could do.

    python benchmarks/breakdown.py [WORKLOAD ...]

The limit is the environment's own time, plus the matmuls at the rate of one large matmul.
"""

import sys
import time
from collections import Counter

import torch
from inside import flops, population, programs_of, seconds_per_call
from purerl.compiler.matmuls import fastest
from workloads import WORKLOADS

from purerl.system.allocator import keep_freed_memory
from purerl.system.stopping import StopRequest

MATMULS = ("aten::mm", "aten::bmm", "aten::convolution", "aten::convolution_backward")
ONE_CORES_SHARE = {
    "F": ("env.backend=tensor total_steps=1e5", 8),
    "G-tensor": ("env.backend=tensor total_steps=5e4", 16),
    "G-gymnasium": ("env.backend=gymnasium total_steps=3e4", 16),
}


def peak_flops():
    square = torch.rand(1_024, 1_024)
    matmul = fastest(torch.mm, square, square)
    return 2 * 1_024**3 / seconds_per_call(lambda: matmul(square, square))


def share_in_matmuls(program, calls=20):
    with torch.profiler.profile() as profile:
        for _ in range(calls):
            program.run()
    inside = sum(event.cpu_time_total for event in profile.key_averages() if event.key in MATMULS)
    return min(1, inside / 1e6 / calls / seconds_per_call(program.run))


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

    plain = {program: program.run for program in programs_of(run)}
    for program in plain:
        program.run = timed(program, program.run)
    for member in run.live.values():
        if member.source:
            member.source.step = timed("environment", member.source.step)
    timed("all", run.loop)(StopRequest())
    for program, call in plain.items():
        program.run = call
    return seconds, calls


def row(name):
    overrides, members = ONE_CORES_SHARE.get(name, (WORKLOADS[name][0], 1))
    threads = 1 if members > 1 else None
    with population(f"{overrides} compile=true", members, threads) as run:
        run.start()
        seconds, calls = time_parts(run)
        steps = sum(journal.summary["env_steps"] for journal in run.journals.values())
        programs = programs_of(run)
        matmuls = sum(seconds[program] * share_in_matmuls(program) for program in programs)
        work = sum(calls[program] * flops(program) for program in programs)
    total, environment = seconds["all"], seconds["environment"]
    others = sum(seconds[program] for program in programs) - matmuls
    parts = (environment, matmuls, others, total - environment - matmuls - others)
    limit = environment + work / peak_flops()
    cells = [name, run.threads, f"{1e6 * total / steps:,.1f} µs"]
    cells += [*(f"{part / total:.0%}" for part in parts), f"{total / limit:.2f}x"]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    keep_freed_memory()
    print(
        "| | Threads | A step | Environment | Matmuls | Other kernels | Python | Over the limit |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or [name for name in WORKLOADS if name != "I"]:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
