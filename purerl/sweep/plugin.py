"""purerl's Hydra launcher. The wheel installs this file as `hydra_plugins.purerl_launcher`.

Every Hydra program on the machine imports it at start, so it imports nothing heavy.
"""

import math
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher

from purerl.core.errors import PurerlError


class PopulationLauncher(Launcher):
    """Hands a sweeper's whole batch to purerl, which trains it as populations."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from purerl.sweep.composing import compose_once, grid_size
        from purerl.sweep.trials import require_room_for

        self.task_function, self.config = task_function, config
        self.is_grid = config.hydra.sweeper._target_.endswith(".BasicSweeper")
        if self.is_grid:
            if not (count := grid_size(config, hydra_context.config_loader)):
                raise PurerlError("The sweep has no trials. Is a range(start, stop) empty?")
            require_room_for(count)
        self.compose = compose_once(hydra_context.config_loader)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        configs = [self.compose(self.config, list(overrides)) for overrides in job_overrides]
        scores = self.task_function.run_batch(configs, self.config.hydra.sweep.dir)
        results = []
        for overrides, config, score in zip(job_overrides, configs, scores, strict=True):
            result = JobReturn(overrides=list(overrides), cfg=config, status=JobStatus.COMPLETED)
            result.return_value = score
            # Hydra's own sweeper would stop at a failure, and Optuna's cannot be told NaN.
            if math.isnan(score) and not self.is_grid:
                result.status = JobStatus.FAILED
                result.return_value = PurerlError(f"The trial {' '.join(overrides)} has no score.")
            results.append(result)
        return results
