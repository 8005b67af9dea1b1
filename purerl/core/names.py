"""Python objects by their `module:Name`, and back."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, TypeVar

from purerl.core.errors import PurerlError, suggestion
from purerl.core.paths import working_folder

T = TypeVar("T")


def name_of(code: Any) -> str:
    if isinstance(code, str):
        return code
    if hasattr(code, "__qualname__"):
        return f"{code.__module__}:{code.__qualname__}"
    return f"{type(code).__module__}:<{type(code).__qualname__} object>"


def is_built_in(code: Any) -> bool:
    return name_of(code).startswith("purerl.")


def import_module(name: str) -> ModuleType:
    """Import a module, looking in the working folder too."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise PurerlError(
            f"{name!r} is not the name of a module. Write my_file:Name for my_file.py."
        )
    # Importing these can start a program, and a name may come from a stranger's folder.
    if name.partition(".")[0] in sys.stdlib_module_names - {"__main__"} or name.endswith(
        ".__main__"
    ):
        raise PurerlError(f"{name} is part of Python or a program, not something to train with.")
    sys.path.append(folder := str(working_folder()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        fix = (
            "Leave out .py."
            if name.endswith(".py")
            else f"Install it, or run from the folder that holds {name}.py."
        )
        raise PurerlError(f"There is no module {name}. {fix}") from None
    finally:
        sys.path.reverse()
        sys.path.remove(folder)
        sys.path.reverse()


def find(code: Any) -> Any:
    """The object that `module:Name` names. Anything but text is already that object."""
    if not isinstance(code, str):
        return code
    module_name, _, attribute = code.partition(":")
    if not attribute:
        raise PurerlError(f"{code!r} is not of the form module:Name.")
    module = import_module(module_name)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        if module_name == "__main__" or "<" in attribute:
            raise PurerlError(
                f"{code} was defined in a script, notebook or function, so it cannot be imported. "
                "Give it again from Python, or move it to a module."
            ) from None
        public = [name for name in vars(module) if not name.startswith("_")]
        raise PurerlError(
            f"{module_name} has no {attribute}. {suggestion(attribute, public)}"
        ) from None


def find_class(code: Any, kind: type[T]) -> type[T]:
    found = find(code)
    if not (isinstance(found, type) and issubclass(found, kind)):
        raise PurerlError(f"{name_of(code)} is not a subclass of {kind.__name__}.")
    return found
