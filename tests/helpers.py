import subprocess
import sys
import time

import numpy as np
import torch

from purerl.compiler.loops import assign
from purerl.config import Experiment
from purerl.core.noise import sample_noise
from purerl.core.trees import named_leaves, tree_index, tree_leaves, tree_map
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


def started(folder, members=1, **settings):
    """A population that is ready for its first rollout, and its team and learner."""
    given = {"compile": False} | settings
    plans = [Plan(Experiment.parse(given | {"seed": seed})) for seed in range(members)]
    trials = [(plan, RunFolder(folder / str(seed))) for seed, plan in enumerate(plans)]
    for _, own in trials:
        own.path.mkdir(parents=True)
    population = Population(trials, Display(0, quiet=True), settings.get("threads", 1))
    population.start()
    ((team, learner),) = population.learners.items()
    return population, team, learner


def collected(folder, members=1, **settings):
    """The learner of a population that has collected its first rollout, and not yet learned."""
    population, team, learner = started(folder, members, **settings)
    for member in population.live.values():
        member.before_rollout()
    if learner.trainer.env is None:
        population._step_sources(team, learner)
    for index in range(members) if learner.trainer.env else ():
        state, noise = tree_index((learner.state, learner.actor.noise.device), index)
        new, rollout = learner.trainer.collect(state, noise)
        assign((state, tree_map(torch.from_numpy, learner.rollouts[index])), (new, rollout))
    assert len(population.live) == members
    return learner


def update_arguments(learner):
    """The state, batch, demonstrations, noise and numbers of an update on the whole rollout."""
    trainer, whole = learner.trainer, tree_index(learner.state, 0)
    state, rollout = trainer.agent_state(whole), tree_map(torch.from_numpy, learner.rollouts[0])
    prepared = trainer.prepare(whole, rollout)
    noise = sample_noise(trainer.agent.noise(*rollout.valid.shape), np.random.default_rng(0))
    batch = rollout._replace(targets=prepared.targets, memory=state.tracked.memory)
    return state, batch, trainer.demos, noise, whole.numbers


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
