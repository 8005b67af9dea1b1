"""A worker in a fresh interpreter, for a process whose forked children could not train."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from purerl.core.errors import PurerlError, first_line
from purerl.core.paths import working_folder
from purerl.envs.sending import pack, unpack
from purerl.system.processes import exit_with


def spawn(work: Callable[..., None], *handles: Any) -> BaseProcess:
    """Like `fork`, but `work` must pickle."""
    try:
        job = pack(work)
    except (pickle.PicklingError, TypeError) as error:
        raise PurerlError(
            "This process has used a GPU or taken gradients, so the trials go to new ones, but "
            f"they cannot be sent ({first_line(error)}). Start the sweep before any other training."
        ) from None
    process = multiprocessing.get_context("spawn").Process(
        target=_begin, args=(os.getpid(), str(working_folder()), job, *handles)
    )
    # Else the child would run the user's script again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process


def _begin(parent: int, folder: str, job: bytes, *handles: Any) -> None:
    exit_with(parent)
    sys.path.append(folder)  # As for a `module:Name`.
    unpack(job)(*handles)
