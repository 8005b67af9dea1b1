"""Exploration, imitation and self-play on three seeds each.

    python benchmarks/features.py [exploration] [imitation] [self_play] [--folder runs/scores]

Self-play needs `pip install mpe2`. Finished runs are skipped.
"""

import argparse
import itertools
import os
from pathlib import Path

from scores import RECIPES, figure, train

import purerl
from purerl.runs.reading import read_experiment
from purerl.tools.playback import Playback
from purerl.training.evaluation import play_episodes

SEEDS = 3
EXPERTS = {
    "CartPole-v1": "ppo/cartpole",
    "Pendulum-v1": "ppo/pendulum",
    "Acrobot-v1": "ppo/acrobot",
}


def scores(runs):
    return [run.read_summary()["eval_return"] for run in runs]


def row(*cells):
    texts = ["; ".join(map(figure, cell)) if isinstance(cell, list) else cell for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def random_return(run, team=None, given_again=None):
    changes = given_again or {}
    playback = Playback(read_experiment(run, changes, with_env=True), changes, team=team)
    evaluation = play_episodes(playback.task, playback.team, None, 100, seed=0, max_steps=10_000)
    return evaluation.summary()["return_mean"]


def exploration(folder):
    print("| Recipe | With the signal | The same without it |\n|---|---|---|")
    for algo, signal in itertools.product(("ppo", "sac"), ("curiosity", "rnd")):
        recipe = f"{algo}/{signal}"
        runs = train(folder / recipe, SEEDS, f"experiment={recipe}")
        plain = train(folder / f"{recipe}-off", SEEDS, f"experiment={recipe}", f"~rewards.{signal}")
        row(f"`{recipe}`", scores(runs), scores(plain))


def imitation(folder):
    os.environ["MINARI_DATASETS_PATH"] = str(folder.absolute() / "datasets")
    print(
        "| Task | Random | Expert | Method | Return | Share of the way |\n|---|---|---|---|---|---|"
    )
    for task, recipe in EXPERTS.items():
        expert = train(folder / recipe, RECIPES[recipe][0], f"experiment={recipe}")[0]
        dataset = f"{task.partition('-')[0].lower()}-v0"
        if not (folder / "datasets" / dataset).exists():
            purerl.record(expert.path, dataset, episodes=200 if task == "Pendulum-v1" else 50)
        low = random_return(expert)
        for method, key in (("cloning", "cloning.demos"), ("gail", "rewards.gail.demos")):
            overrides = [f"experiment=ppo/{method}", f"env.id={task}", f"{key}={dataset}"]
            runs = train(folder / method / task, SEEDS, *overrides)
            # All play the same episodes, as Pendulum's returns depend much on where one starts.
            high, *own = (purerl.evaluate(run.path, 100)["return_mean"] for run in (expert, *runs))
            row(task, [low], [high], method, own, [(each - low) / (high - low) for each in own])


def self_play(folder):
    print("| Tic-tac-toe | Lost of 1,000 as first player | As second | Elo |\n|---|---|---|---|")
    for run in train(folder / "ppo/tictactoe", SEEDS, "experiment=ppo/tictactoe"):
        seats = purerl.evaluate(run.path, 2_000)["seats"]
        losses = (f"{seats[seat]['losses']}" for seat in sorted(seats))
        row(f"seed {run.read_config()['seed']}", *losses, [run.read_metrics()[-1]["self_play/elo"]])
    print("\n| Push, against a random player | Random | Trained |\n|---|---|---|")
    runs = train(folder / "ppo/push", SEEDS, "experiment=ppo/push")
    again = {"env": {"id": runs[0].read_config()["env"]["id"]}}
    for team in ("adversary_0", "agent_0"):
        trained = [run.read_metrics()[-1][f"{team}/eval/return"] for run in runs]
        row(team, [random_return(runs[0], team, again)], trained)


def main():
    parts = {part.__name__: part for part in (exploration, imitation, self_play)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--folder", type=Path, default=Path("runs/scores"))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.folder)


if __name__ == "__main__":
    main()
