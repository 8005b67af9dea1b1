"""Errors that are the user's to fix, and so are shown without a traceback."""

import contextlib
import difflib
import importlib
import logging
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType

LONGEST_LIST = 300  # Characters.


class PurerlError(Exception):
    """A mistake in a setting, a file or an environment. The message names the cause and the fix."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a mistyped one."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]}?"
    if len(listed := ", ".join(names)) > LONGEST_LIST:
        return f"The nearest are: {', '.join(difflib.get_close_matches(name, names, cutoff=0))}."
    return f"Choose from: {listed}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise PurerlError(
            f"{error.name} is not installed. In purerl's checkout, run: pip install '.[{extra}]'"
        ) from None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without torch's logs and warnings, where the caller tells in one line what went wrong."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
