"""`purerl bench`: each kernel of an algorithm, eager against `torch.compile` against native."""

import contextlib
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from purerl.compiler.program import Mode
from purerl.compiler.transforms import Compiled, vmap
from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.core.spaces import nest
from purerl.core.trees import tree_index, tree_leaves, tree_map
from purerl.system.processes import available_cores
from purerl.trainer.iteration import Iteration
from purerl.training.inheriting import with_origins_network
from purerl.training.learner import Learner
from purerl.training.member import Member
from purerl.training.members import Members
from purerl.training.plan import Plan

COMPILERS: dict[str, Mode] = {"torch": "torch", "native": True}
ROUNDS = 3
Figures = dict[str, float | None]


def bench(experiment: Experiment, members: Sequence[int] = (1,)) -> dict[str, Figures]:
    """Microseconds a call, by kernel. Beyond the first population size, names end in ` xN`."""
    plan = Plan(with_origins_network(experiment))
    plan.require_fit_to_start()
    plan.sizes.require_room(max(members))
    results = {}
    for name, (function, *arguments) in _kernels(plan).items():
        for count in members:
            torch.set_num_threads(plan.threads(available_cores()))
            stacked = tree_map(lambda x, count=count: x.expand(count, *x.shape), arguments)
            call = (vmap(function), stacked) if count > 1 else (function, arguments)
            label = name if count == members[0] else f"{name} x{count}"
            results[label] = {"members": count, **_measure(label, *call)}
    return results


def print_table(results: dict[str, Figures]) -> None:
    columns = {
        "members": ("Members", ",.0f"),
        **{name: (f"{name} µs", ",.1f") for name in ("eager", *COMPILERS)},
        **{f"{name}_compile_seconds": (f"{name} compile s", ".1f") for name in COMPILERS},
        "gflops": ("GFLOP/s", ".1f"),
        "largest_difference": ("Difference", ".1e"),
    }
    table = Table("Kernel", box=None)
    for title, _ in columns.values():
        table.add_column(title, justify="right")
    for name, own in results.items():
        cells = ("-" if own[k] is None else format(own[k], f) for k, (_, f) in columns.items())
        table.add_row(name.partition(" ")[0], *cells)
    Console(width=140).print(table)


def _kernels(plan: Plan) -> dict[str, tuple[Any, ...]]:
    """Each pure function with its arguments, which come from a real rollout."""
    alone, numbers = (
        Members(1, torch.device(plan.experiment.device)),
        plan.experiment.numbers_at(0, 0),
    )
    trainers = {team: Iteration(*plan.trainer_arguments(team)) for team in plan.agents}
    learners = {team: Learner(team, alone, own, numbers) for team, own in trainers.items()}
    with contextlib.closing(Member(plan, 0, learners)) as member:
        member.begin()
        member.before_rollout()
        learner, state = learners[member.team], member.states[member.team]
        trainer, tick, rng = learner.trainer, learner.actor.ticker(), np.random.default_rng(0)
        if member.source:
            for t in range(trainer.rollout_steps):
                tick()
                member.source.step(t)
            learner.actor.decisions.download()
            rollout = tree_map(
                lambda x: torch.from_numpy(x).to(trainer.device), learner.rollouts[0]
            )
        else:
            state, rollout = trainer.collect(state, trainer.noise(rng)["act"])
    prepared, noise = trainer.prepare(state, rollout), tree_index(trainer.learn_noise(rng), 0)
    batch = trainer.batch(trainer.remember(state, rollout)[0], rollout, prepared, noise["batch"])
    state, first = state._replace(replay=()), tree_index(rollout, 0)
    seen = nest(trainer.spec.observation_space, first.observation), first.start
    kernels: dict[str, tuple[Any, ...]] = {
        "update": (trainer.update, state, batch, noise["update"]),
        "prepare": (trainer.prepare, state, rollout),
        "act": (trainer.tick, state, trainer.act_noise(rng))
        if trainer.env
        else (trainer.act, state, *seen, trainer.act_noise(rng), first.mask),
    }
    return {k: own for k, own in kernels.items() if k != "prepare" or tree_leaves(prepared)}


def _measure(name: str, function: Callable[..., Any], arguments: list[Any]) -> Figures:
    wanted = tree_leaves(function(*arguments))
    figures: Figures = {"eager": _microseconds(lambda: function(*arguments))}
    differences, flops = [], None
    for compiler, mode in COMPILERS.items():
        figures[compiler] = figures[f"{compiler}_compile_seconds"] = None
        if compiler == "native" and not wanted[0].is_cpu:
            continue
        print(f"Compiling {name} ({compiler})", file=sys.stderr)
        compiled = Compiled(function, mode, (arguments, {}))
        began = time.perf_counter()
        try:
            found = tree_leaves(compiled(tree_leaves(arguments)))
        except PurerlError as error:
            print(error, file=sys.stderr)
            continue
        if compiled.outcome and compiled.outcome.compiler == compiler:
            figures[f"{compiler}_compile_seconds"] = time.perf_counter() - began
            figures[compiler] = _microseconds(compiled.program.run)
            flops = 2 * sum(k.calls * k.multiplications for k in compiled.program.trace().kernels)
            pairs = zip(found, wanted, strict=True)
            differences += [(a.double() - b.double()).abs().max() for a, b in pairs if a.numel()]
    fastest = min(each for key in ("eager", *COMPILERS) if (each := figures[key]))
    return figures | {
        "gflops": flops and flops / fastest / 1e3,
        "largest_difference": float(torch.stack(differences).max()) if differences else None,
    }


def _microseconds(call: Callable[[], Any]) -> float:
    def finished() -> None:
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    timer = timeit.Timer(finished)
    calls, _ = timer.autorange()
    return 1e6 * float(np.median(timer.repeat(ROUNDS, calls))) / calls
