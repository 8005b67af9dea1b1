"""Sending a job to a fresh interpreter, which has not run the user's script."""

import importlib
import pickle
import re
import sys
from types import ModuleType
from typing import Any

import cloudpickle

from purerl.core.errors import PurerlError, first_line


class SendError(PurerlError):
    """Something in the job cannot be pickled."""


def pack(job: Any) -> bytes:
    """With what the job names as text: registered environments, and `__main__:Name`."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    try:
        data = cloudpickle.dumps(job)
        # In `module:Id-v0` the module registers it.
        named = [k for k in registry if data.count(k.encode()) > data.count(f":{k}".encode())]
        specs = cloudpickle.dumps({key: registry[key] for key in named})
        wanted = {name.decode() for name in re.findall(rb"__main__:(\w+)", data + specs)}
        script = {k: own for k, own in vars(sys.modules["__main__"]).items() if k in wanted}
        return cloudpickle.dumps((script, specs, data))  # type: ignore[no-any-return]
    except Exception as error:
        raise SendError(
            f"The work for a new process cannot be sent ({first_line(error)})."
        ) from None


def unpack(packed: bytes) -> Any:
    script, specs, data = pickle.loads(packed)
    sys.modules["__main__"] = ModuleType("__main__")
    vars(sys.modules["__main__"]).update(script)
    if registered := pickle.loads(specs):
        importlib.import_module("gymnasium").registry.update(registered)
    return pickle.loads(data)
