"""`purerl check`: meet now what would otherwise fail for the first time after days of training."""

import importlib.util
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np

from purerl.algos.base import OffPolicy
from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.runs.folder import RunFolder
from purerl.system.memory import gigabytes, usable_memory
from purerl.system.progress import Display
from purerl.tools.export import export_policy
from purerl.tools.probing import ENDLESS_STEPS, environment_faults, gymnasium_findings
from purerl.training.inheriting import with_origins_network
from purerl.training.plan import Plan
from purerl.training.run import continue_run, start_run

TRAIN_SECONDS = 2.0


def check(experiment: Experiment) -> None:
    """Print each finding. Raises `PurerlError` if any is a fault."""
    plan = Plan(with_origins_network(experiment))
    plan.require_fit_to_start()
    print(
        f"ok       memory: about {gigabytes(plan.sizes.total)} needed, of "
        f"{gigabytes(usable_memory(experiment.device))}"
    )
    faults = [
        fault
        for team in plan.task.teams
        for fault in environment_faults(plan.task, team, experiment.eval.max_steps)
    ]
    if plan.task.kind == "single":
        for finding in gymnasium_findings(plan.task):
            print(f"note     Gymnasium's checker: {finding}")
    for fault in dict.fromkeys(faults):
        print(f"FAULT    {fault}")
    if faults:
        raise PurerlError("The environment has faults. Mend them, and check again.")
    print("ok       environment: observations in their space, no NaN, seeds respected")
    with tempfile.TemporaryDirectory(prefix="purerl-") as scratch:
        _rehearse(plan, Path(scratch, "run"))


def _rehearse(plan: Plan, folder: Path) -> None:
    """Train, save, evaluate, resume and export, as the real run will."""
    experiment, algo = plan.experiment, plan.experiment.algo
    if isinstance(algo, OffPolicy):
        algo = algo.model_copy(update={"warmup_steps": 0})
    short = experiment.model_copy(
        update={
            "algo": algo,
            "run_dir": str(folder),
            "max_seconds": TRAIN_SECONDS,
            "eval": experiment.eval.model_copy(
                update={
                    "episodes": min(1, experiment.eval.episodes),
                    "every": 2**62,
                    "max_steps": experiment.eval.max_steps or ENDLESS_STEPS,
                }
            ),
            "wandb": experiment.wandb.model_copy(update={"mode": "disabled"}),
        }
    )
    print("...      compiling and training for a few seconds", flush=True)
    display = Display(0, quiet=True)
    first = start_run(short, display).summary
    speed = float(np.median([row["steps_per_second"] for row in RunFolder(folder).read_metrics()]))
    duration = timedelta(seconds=round(experiment.total_steps / speed))
    mode = "compiled" if first["compiled"] else "eager"
    print(
        f"ok       training ({mode}): {speed:,.0f} steps/s, so {experiment.total_steps:,} steps "
        f"take about {duration}"
    )

    longer = short.model_copy(
        update={"total_steps": max(short.total_steps, first["env_steps"] + 1), "max_seconds": 0.1}
    )
    second = continue_run(longer, {}, display).summary
    print(
        f"ok       save at step {first['env_steps']:,}, and resume to step {second['env_steps']:,}"
    )
    if all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript")):
        for team in plan.task.teams:
            export_policy(
                folder,
                folder / "policy.onnx",
                "default",
                "last",
                team,
                {"algo": algo, "net": experiment.net},
            )
        print("ok       export to ONNX")
    else:
        print("note     export was not tried. In purerl's checkout, run: pip install '.[export]'")
