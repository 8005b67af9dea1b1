"""Time each kernel as plain Python, from its tape, and compiled.

python benchmarks/kernels.py [--members N ...] [KEY=VALUE ...]
python benchmarks/kernels.py algo=sac env.id=Pendulum-v1 device=cuda --members 1 64 2048
"""

import argparse
import functools

from inside import flops, kernels_of, population, seconds_per_call

from purerl.training.allocator import reusing_memory


def rows(overrides, members):
    with (
        population(f"{overrides} compile=false", members) as eager,
        population(f"{overrides} compile=true", members) as compiled,
        reusing_memory(),
    ):
        eager.start()
        compiled.start()
        for slow, fast in zip(kernels_of(eager), kernels_of(compiled), strict=True):
            calls = (functools.partial(slow.call, *slow.tensors), lambda k=slow: k.run(), fast.run)
            seconds = [seconds_per_call(call) for call in calls]
            times = " | ".join(f"{1e6 * each:,.0f} µs" for each in seconds)
            rate = flops(slow) / seconds[-1] / 1e9
            yield f"| `{fast.name.partition('/')[2]}` | {members} | {times} | {rate:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--members", type=int, nargs="+", default=[1])
    options = parser.parse_args()
    print("| Kernel | Members | Python | Tape | Compiled | GFLOP/s |\n|---|---|---|---|---|---|")
    for members in options.members:
        print(*rows(" ".join(options.overrides), members), sep="\n", flush=True)


if __name__ == "__main__":
    main()
