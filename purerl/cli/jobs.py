"""What Hydra calls with each composed config. A command imports only the tools that it uses."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.system.isolation import isolated
from purerl.system.progress import Display
from purerl.training.run import Run, start_run


def experiment_of(config: DictConfig, overrides: Sequence[str]) -> Experiment:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    data: Any = OmegaConf.to_container(own, resolve=True)
    experiment = Experiment.parse(data)
    if not experiment.init_from:
        return experiment
    # Hydra has filled in every default, but only what was given takes the place of inherited state.
    typed = {each.lstrip("+").partition("=")[0] for each in overrides}
    algo = experiment.algo.as_chosen(key for key in data["algo"] if f"algo.{key}" in typed)
    return experiment.model_copy(update={"algo": algo})


class Job:
    """Each trial returns its score, which is what Hydra's sweepers optimise."""

    def __init__(self, command: str, display: Display | None = None, flags: Any = None) -> None:
        self.command, self.display, self.flags = command, display, flags
        self.started = False
        self.error: PurerlError | None = None
        self.runs: dict[Path, Run] = {}
        self.folder: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another launcher sends the job to other processes, which have displays of their own."""
        return Job, (self.command,)

    def __call__(self, config: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return self._run(config)
        try:
            return self._run(config)
        except PurerlError as error:  # The command raises it, past Hydra's own report.
            self.error = error
            return None

    @isolated()
    def _run(self, config: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        experiment = experiment_of(config, hydra.overrides.task)
        self.started = True
        if self.command == "check":
            from purerl.tools.check import check

            check(experiment)
            return None
        if self.command == "bench":
            from purerl.tools.bench import bench, print_table

            with contextlib.redirect_stdout(sys.stderr):  # The result should stand alone.
                results = bench(experiment, self.flags.members)
            print(json.dumps(results)) if self.flags.json else print_table(results)
            return None
        if self.display is None:
            with Display(0, 0) as self.display:
                return self._run(config)
        self.display.expect(experiment.total_steps, 1, not experiment.log.progress)
        if hydra.mode == RunMode.MULTIRUN:
            from purerl.sweep.pool import run_lone_trial

            label = ",".join(o for o in hydra.overrides.task if not o.startswith("run_dir="))
            return run_lone_trial(experiment, Path(hydra.sweep.dir), label, self.display).score
        run = start_run(experiment, self.display)
        self.folder = run.dir
        return run.score

    def run_batch(self, configs: Sequence[DictConfig], sweep: str) -> list[float]:
        """The entry for purerl's own launcher. A failed trial scores NaN."""
        from purerl.sweep.pool import run_sweep

        experiments = [experiment_of(config, config.hydra.overrides.task) for config in configs]
        if self.command != "train" or self.display is None:
            raise PurerlError(f"purerl {self.command} takes one config. Leave out -m.")
        self.started, self.folder = True, Path(sweep)
        runs = run_sweep(experiments, self.folder, self.display)
        self.runs |= {run.dir: run for run in runs}
        return [run.score for run in runs]

    def conclude(self) -> None:
        failed = [run for run in self.runs.values() if run.summary["status"] == "failed"]
        for run in failed:
            print(f"failed: {run.dir.name}: {run.summary['error']}", file=sys.stderr)
        if self.folder:
            print(self.folder)
        if failed:
            raise PurerlError(
                f"{len(failed)} of {len(self.runs)} trials failed. A traceback is in the trial's "
                "error.txt, and the same command again retries them."
            )
