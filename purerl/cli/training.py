"""`purerl train`, `check` and `bench`: from Hydra's command line to runs."""

import hashlib
import os
import re
import sys
from typing import Any
from unittest import mock

from purerl.core.errors import PurerlError
from purerl.core.importing import without_collecting
from purerl.core.paths import absolute
from purerl.system.progress import Display

ONLY_PRINTING = ("-h", "--help", "--hydra-help", "-c", "--cfg", "-i", "--info", "--version", "-sc")


def run_composed(command: str, arguments: list[str], flags: Any) -> None:
    # The display opens first, as the imports below take seconds.
    printing = any(each.partition("=")[0] in ONLY_PRINTING for each in arguments)
    with Display(
        0, 0, quiet=printing or command != "train" or "log.progress=false" in arguments
    ) as display:
        with without_collecting():
            import hydra
            from hydra.errors import HydraException
            from omegaconf import OmegaConf
            from omegaconf.errors import OmegaConfBaseException
            from yaml import YAMLError

            from purerl.cli.arguments import prepare
            from purerl.cli.explaining import explain
            from purerl.cli.jobs import Job
            from purerl.system.isolation import isolated

        # Without a run_dir, the same command must still find its sweep again.
        words = sorted(
            each
            for each in arguments
            if not re.match(r"\+*(wandb|log|checkpoint)\.|max_seconds=|\+*accept_edits=", each)
        )
        default = f"sweeps/{hashlib.sha256(repr(words).encode()).hexdigest()[:10]}"
        OmegaConf.register_new_resolver(
            "sweep_folder",
            lambda given: str(absolute(str(given or default))),
            replace=True,
        )
        job = Job(command, display, flags)
        try:
            folder, arguments = prepare(arguments)
            # Hydra reads the command line itself, and would print errors in its own way.
            with (
                isolated(),
                mock.patch.object(sys, "argv", ["purerl", *arguments]),
                mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
            ):
                hydra.main(str(folder), "train", version_base="1.3")(job)()
            if job.error:
                raise job.error
        except (HydraException, OmegaConfBaseException, YAMLError, UnicodeDecodeError) as error:
            if job.started:
                raise
            raise PurerlError(explain(error, arguments)) from None
        except ValueError:  # Optuna's, for a study with no best trial. The failures say more.
            if not job.runs or any(r.summary["status"] != "failed" for r in job.runs.values()):
                raise
    job.conclude()
