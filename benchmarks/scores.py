"""Train each recipe on several seeds, and print its score beside the published ones.

    python benchmarks/scores.py [RECIPE ...] [--folder runs/scores] [--peers FOLDER]

Finished seeds are skipped, so the command can be stopped and given again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from timing import HERE, peers_python, timed

from purerl.runs.folder import RunFolder

FIRST_SEED = 101  # Recipes were tuned on seeds below 100.
STUDENT_T = {3: 4.303, 5: 2.776}
# Seeds, then CleanRL's return (training episodes) and the SB3 zoo's (deterministic).
RECIPES = {
    "ppo/cartpole": (5, None, 500),
    "a2c/cartpole": (5, None, 500),
    "sac/cartpole": (5, None, None),
    "ppo/acrobot": (5, -86, None),
    "a2c/acrobot": (5, None, -83),
    "ppo/pendulum": (5, None, -172),
    "sac/pendulum": (5, None, -157),
    "ppo/taxi": (5, None, None),
    "ppo/memory": (3, None, None),
    "sac/memory": (3, None, None),
    "ppo/lunarlander": (5, None, 242),
    "ppo/hopper": (5, 2_383, 2_410),
    "ppo/walker2d": (5, 2_288, 3_479),
    "ppo/halfcheetah": (5, 1_443, 5_819),
    "sac/halfcheetah": (3, None, None),
    "sac/redq": (3, None, None),
    "ppo/acrobot precision=bf16": (5, -86, None),
    "ppo/pendulum precision=bf16": (5, None, -172),
    "sac/pendulum precision=bf16": (5, None, -157),
}
BESIDE_SBX = "sac/halfcheetah"


def train(folder, seeds, *overrides):
    """Run a sweep over seeds, with 100 episodes at the end, and return its run folders."""
    arguments = [*overrides, f"seed=range({FIRST_SEED},{FIRST_SEED + seeds})", f"run_dir={folder}"]
    evaluation = ["eval.episodes=100", "eval.every=1e12"]
    command = [sys.executable, "-m", "purerl", "train", "-m", *evaluation, *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [RunFolder(path.parent) for path in sorted(folder.glob("*/summary.json"))]


def sbx_return(folder, peers, seed):
    result = folder / f"sbx-halfcheetah-{seed}.json"
    if not result.exists():
        _, output = timed([peers_python(peers), HERE / "peers.py", "sbx", "halfcheetah", str(seed)])
        result.write_text(output.splitlines()[-1])
    return json.loads(result.read_text())["eval_return"]


def interval(values):
    """The mean, and half the width of its 95% interval."""
    half = STUDENT_T[len(values)] * statistics.stdev(values) / len(values) ** 0.5
    return f"{figure(statistics.mean(values))} ± {figure(half)}"


def figure(value):
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2f}"


def plot(curves, path):
    from matplotlib.figure import Figure

    rows = max(1, -(-len(curves) // 4))
    sheet = Figure(figsize=(12, 2.3 * rows), layout="constrained")
    for index, (recipe, runs) in enumerate(curves.items(), 1):
        axes = sheet.add_subplot(rows, 4, index, title=recipe)
        for run in runs:
            logged = [row for row in run.read_metrics() if "episode/return" in row]
            width = max(1, len(logged) // 40)
            bins = [logged[first : first + width] for first in range(0, len(logged), width)]
            returns = [statistics.mean(row["episode/return"] for row in rows) for rows in bins]
            axes.plot([rows[-1]["env_steps"] / 1e3 for rows in bins], returns, linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    sheet.supxlabel("Thousands of environment steps")
    sheet.supylabel("Training return, one line a seed")
    sheet.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--folder", type=Path, default=Path("runs/scores"))
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers")
    options = parser.parse_args()
    curves = {
        r: train(
            options.folder / r.replace(" precision=", "-"),
            RECIPES[r][0],
            *f"experiment={r}".split(),
        )
        for r in options.recipes
    }
    print("| Recipe | Steps | Deterministic | Each seed | Zoo | Training | CleanRL |")
    print("|---|---|---|---|---|---|---|")
    for recipe, runs in curves.items():
        summaries = [run.read_summary() for run in runs]
        final, training = (
            [each[key] for each in summaries] for key in ("eval_return", "train_return")
        )
        _, cleanrl, zoo = RECIPES[recipe]
        steps = f"{runs[0].read_config()['total_steps']:,}"
        cells = [
            interval(final),
            "; ".join(map(figure, final)),
            figure(zoo),
            interval(training),
            figure(cleanrl),
        ]
        print(f"| `{recipe}` | {steps} | {' | '.join(cells)} |")
        if recipe == BESIDE_SBX:
            seeds = range(FIRST_SEED, FIRST_SEED + len(runs))
            theirs = [sbx_return(options.folder, options.peers, seed) for seed in seeds]
            each = "; ".join(map(figure, theirs))
            print(f"| SBX with the same settings | {steps} | {interval(theirs)} | {each} | | | |")
    plot({r: runs for r, runs in curves.items() if " " not in r}, options.folder / "curves.png")


if __name__ == "__main__":
    main()
