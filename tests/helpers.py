import subprocess
import sys
import time

import numpy as np
import torch

from purerl.config import Experiment
from purerl.core.trees import named_leaves, tree_index, tree_leaves
from purerl.runs.checkpoints import Checkpoints
from purerl.runs.folder import RunFolder
from purerl.system.progress import Display
from purerl.training.plan import Plan
from purerl.training.population import Population

SMALL_NET = {"hidden": [16]}
EAGER = ["compile=false", "eval.episodes=0"]


def checkpoint(run_dir):
    return Checkpoints(RunFolder(run_dir)).read("last")[1]


def saved_state(run_dir):
    """Every tensor of the newest checkpoint's training state."""
    teams = checkpoint(run_dir)["teams"]
    return {f"{team}/{k}": v for team, own in teams.items() for k, v in own["state"].items()}


def assert_same_bits(first_dir, second_dir):
    first, second = saved_state(first_dir), saved_state(second_dir)
    assert first.keys() == second.keys()
    assert [name for name in first if not np.array_equal(first[name], second[name])] == []


def assert_trees_close(actual, expected, **tolerances):
    torch.testing.assert_close(named_leaves(actual), named_leaves(expected), **tolerances)


def metrics(run_dir):
    return RunFolder(run_dir).read_metrics()


def collected(folder, members=1, **settings):
    """The learner of a population that has just collected its first rollout."""
    given = {"compile": False} | settings
    plans = [Plan(Experiment.parse(given | {"seed": seed})) for seed in range(members)]
    seats = [(plan, RunFolder(folder / str(seed))) for seed, plan in enumerate(plans)]
    for _, own in seats:
        own.path.mkdir(parents=True)
    population = Population(seats, Display(0, quiet=True), threads=1)
    population.start()
    ((team, learner),) = population.learners.items()
    for member in population.live.values():
        member.before_rollout()
    population.collect(team, learner)
    assert len(population.live) == members
    return learner


def update_arguments(learner):
    """The state, batch, demonstrations, noise and numbers of an update on the whole rollout."""
    agent = learner.agent
    state, rollout, numbers = tree_index(
        (learner.state, learner.rollout, learner.numbers.device), 0
    )
    prepared = agent.prepare(state, rollout, numbers)
    noise = learner.lockstep.noise(agent.noise(*rollout.valid.shape), 1)
    noise.draw(0, np.random.default_rng(0))
    batch = rollout._replace(targets=prepared.targets, memory=state.tracked.memory)
    return state, batch, learner.demos, tree_index(noise.device, (0, 0)), numbers


def is_finite(tree):
    return all(leaf.isfinite().all() for leaf in tree_leaves(tree))


def start(*arguments, **options):
    command = [sys.executable, "-m", "purerl", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def command(*arguments, status=0, **options):
    """Run `purerl` in a process of its own, and return what it printed to each stream."""
    process = start(*arguments, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err
    return out, err


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
