"""Sending a job to a fresh interpreter, which has not run the user's script."""

import pickle
import re
import sys
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium


def pack(job: Any) -> bytes:
    """With what the job names as text: registered environments, and `__main__:Name`."""
    data = cloudpickle.dumps(job)
    # In `module:Id-v0` the module registers it.
    named = [k for k in gymnasium.registry if data.count(k.encode()) > data.count(f":{k}".encode())]
    specs = cloudpickle.dumps({key: gymnasium.registry[key] for key in named})
    wanted = {name.decode() for name in re.findall(rb"__main__:(\w+)", data + specs)}
    script = {name: own for name, own in vars(sys.modules["__main__"]).items() if name in wanted}
    return cloudpickle.dumps((script, specs, data))  # type: ignore[no-any-return]


def unpack(packed: bytes) -> Any:
    script, specs, data = pickle.loads(packed)
    sys.modules["__main__"] = ModuleType("__main__")
    vars(sys.modules["__main__"]).update(script)
    gymnasium.registry.update(pickle.loads(specs))
    return pickle.loads(data)
