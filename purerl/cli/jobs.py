"""What Hydra calls with each composed config."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from purerl.config import Experiment
from purerl.core.errors import PurerlError
from purerl.sweep.pool import run_sweep
from purerl.sweep.trials import identity, in_sweep, trial_folder
from purerl.training.check import check
from purerl.training.progress import Display
from purerl.training.run import Run, continue_run, start_run


def experiment_of(config: DictConfig) -> Experiment:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    data: Any = OmegaConf.to_container(own, resolve=True)
    return Experiment.parse(data)


class Job:
    """Each trial returns its score, which is what Hydra's sweepers optimise."""

    def __init__(self, command: str, display: Display | None = None) -> None:
        self.command, self.display = command, display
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

    def _run(self, config: DictConfig) -> float | None:
        experiment, hydra = experiment_of(config), HydraConfig.get()
        self.started = True
        if self.command == "check":
            check(experiment)
            return None
        if self.display is None:
            with Display(0, 0) as self.display:
                return self._run(config)
        self.display.expect(experiment.total_steps, 1, not experiment.log.progress)
        if hydra.mode == RunMode.MULTIRUN:
            return self._run_trial(experiment, hydra, self.display).score
        run = start_run(experiment, self.display)
        self.folder = run.dir
        return run.score

    def run_batch(self, configs: Sequence[DictConfig], sweep: str) -> list[float]:
        """The entry for purerl's own launcher. A failed trial scores NaN."""
        experiments = [experiment_of(config) for config in configs]
        if self.command == "check" or self.display is None:
            raise PurerlError("purerl check takes one config. Leave out -m.")
        self.started, self.folder = True, Path(sweep).absolute()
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

    def _run_trial(self, experiment: Experiment, hydra: Any, display: Display) -> Run:
        """One trial for another launcher, such as submitit's. A pre-empted job continues."""
        sweep = Path(hydra.sweep.dir).absolute()
        label = ",".join(each for each in hydra.overrides.task if not each.startswith("run_dir="))
        folder = trial_folder(sweep, identity(experiment), label)
        experiment = in_sweep(experiment, sweep).model_copy(update={"run_dir": str(folder.path)})
        run = Run(folder.path, folder.read_summary(), signalled=True)
        # submitit lets a job live through SIGTERM, until its own signal asks for the requeue.
        while run.signalled and run.summary.get("status") != "finished":
            run = continue_run(experiment, {}, display)
        return run
