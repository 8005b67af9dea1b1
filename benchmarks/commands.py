"""Time the work around training: help, reports, evaluation, export, and saving a full replay.

python benchmarks/commands.py
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from timing import as_settings, timed

import purerl
from purerl.runs.folder import RunFolder

RUNS = 500
REPLAYS = {
    "a million steps of Pendulum": "env.id=Pendulum-v1 env.num_envs=1000 algo.replay_size=1e6",
    "40,000 images (1.1 GB)": "env.id=tasks:Pixels env.num_envs=40 algo.replay_size=4e4",
}


def compare(name, arguments, call=None):
    """Python's figure leaves out importing purerl and torch."""
    seconds, _ = timed([sys.executable, "-m", "purerl", *map(str, arguments)])
    print(
        f"| {name} | {seconds:.1f} s | {f'{seconds_of(call):.1f} s' if call else ''} |", flush=True
    )


def seconds_of(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def copies_of(run, sweep):
    for index in range(RUNS):
        copy = RunFolder(shutil.copytree(run, sweep / str(index)))
        config = copy.read_config() | {"seed": index % 5}
        config["algo"]["lr"] *= 1 + index // 5
        copy.write_config(config)
    return sweep


def full_replay(name, overrides, scratch):
    settings = as_settings(
        "algo=sac algo.warmup_steps=1e9 compile=false eval.episodes=0 log.progress=false "
        + overrides
    )
    steps = int(settings["algo"]["replay_size"])

    def fill(save):
        algo = settings["algo"] | {"save_replay": save}
        purerl.train(**settings | {"algo": algo}, total_steps=steps, run_dir=scratch / str(save))

    without, saving = (seconds_of(lambda save=save: fill(save)) for save in (False, True))
    print(f"| Fill a replay with {name}; and save it | | {without:.1f} s; {saving:.1f} s |")
    compare(
        "Resume it, take a step and save",
        ["resume", scratch / "True", f"total_steps={steps + 1}"],
        lambda: purerl.resume(scratch / "True", total_steps=steps + 1_001),
    )


def main():
    print("| Work | Command line | Python |\n|---|---|---|")
    compare("`--help`", ["--help"])
    compare("`train --help`", ["train", "--help"])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        run = purerl.train(run_dir=scratch / "run", log={"progress": False}).dir
        compare(
            "`train` with the defaults",
            ["train", f"run_dir={scratch}/second"],
            lambda: purerl.train(run_dir=scratch / "third", log={"progress": False}),
        )
        compare(
            "`eval`, 100 episodes",
            ["eval", run, "--episodes", 100],
            lambda: purerl.evaluate(run, 100),
        )
        compare("`export`", ["export", run], lambda: purerl.export(run))
        sweep = copies_of(run, scratch / "sweep")
        compare(f"`report` on {RUNS} runs", ["report", sweep])
    for name, overrides in REPLAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            full_replay(name, overrides, Path(folder))


if __name__ == "__main__":
    main()
