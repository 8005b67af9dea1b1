"""Digests of Python objects: of their values, and of the user's code that they can reach.

Definitions are read from the objects that will run, so a notebook's count, and the rest of a script
does not. A module of the user's also counts whole, as code has many ways to reach into one.
Comments and layout never count.
"""

import ast
import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import json
import logging
import os
import random
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
import torch

from purerl.core.names import name_of

LIBRARIES = {"purerl", "torch", "numpy", "gymnasium", "pettingzoo", *sys.stdlib_module_names} - {
    "__main__"
}
INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
NO_EFFECT = (logging.Logger, io.IOBase, type(threading.Lock()), type(threading.RLock()))
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
BY_NAME = {"globals", "__subclasses__", "eval", "exec"}
"""Code that uses one of these may reach any of its module's globals."""


class Fingerprint(NamedTuple):
    value: str | None
    """`None` for a class or function that its name describes."""
    code: dict[str, str]
    """By definition, such as `tasks:Maze.step` or `tasks:REWARD`."""
    unreadable: list[str]
    """The types in the value whose state cannot be seen."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def fingerprint(value: Any) -> Fingerprint:
    walk = _Walk()
    outline = walk.outline(value)
    return Fingerprint(None if outline == name_of(value) else digest(outline), *walk.results())


def generators_of(value: Any) -> list[Any]:
    """The random generators that the user's code keeps in its globals."""
    (walk := _Walk()).outline(value)
    return walk.generators


class _Walk:
    def __init__(self) -> None:
        self._code: dict[str, str] = {}
        self._unreadable: list[str] = []
        self.generators: list[Any] = []
        self._seen: dict[Any, Any] = {}
        self._open: set[int] = set()
        self._in_code = 0
        self._packages: set[str] = set()
        """Installed packages that the value itself comes from. Their dependencies do not count."""

    def results(self) -> tuple[dict[str, str], list[str]]:
        return dict(sorted(self._code.items())), self._unreadable

    def outline(self, value: Any) -> Any:
        """Plain data that is equal for equal values, in any process."""
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, str) and type(value) is str:
            self._registration(value)
            return value
        if id(value) in self._open:
            return "cycle"
        self._open.add(id(value))
        try:
            return self._outline(value)
        finally:
            self._open.discard(id(value))

    def _outline(self, value: Any) -> Any:
        match value:
            case type():
                return self._class(value)
            case FunctionType():
                return self._function(value)
            case ModuleType():
                return self._module(value)
            case MethodType():
                return [self.outline(value.__func__), self.outline(value.__self__)]
            case property():
                return self.outline((value.fget, value.fset))
            case staticmethod() | classmethod():
                return self.outline(value.__func__)
            case functools.cached_property():
                return self.outline(value.func)
            case torch.jit.ScriptFunction():
                return value.code
            case MappingProxyType():
                return self.outline(dict(value))
            case torch.Tensor():
                return [str(value.dtype), self.outline(value.detach().cpu().double().numpy())]
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, self.outline(value.tobytes())]
            case bytes():
                return [hashlib.sha256(value).hexdigest()]
            case set() | frozenset():
                return sorted(digest(self.outline(item)) for item in sorted(value, key=repr))
            case gymnasium.Space():  # Without its generator, which sampling moves.
                state = {k: v for k, v in vars(value).items() if k != "_np_random"}
                return [self.outline(type(value)), self.outline(state)]
        if type(value) in (list, tuple):
            return [self.outline(item) for item in cast(list[Any], value)]
        if type(value) is dict:
            return {"dict": [self.outline(pair) for pair in value.items()]}
        # A module's own generator is often unseeded, and so differs in every process.
        if self._in_code and isinstance(value, GENERATORS):
            self.generators.append(value)
            return name_of(type(value))
        return name_of(type(value)) if isinstance(value, NO_EFFECT) else self._object(value)

    def _object(self, value: Any) -> Any:
        """By the parts that `pickle` would save."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(parts, str):  # A built-in function, or a cached one.
                return [parts, self.outline(getattr(value, "__wrapped__", None))]
            return [self.outline(list(p) if isinstance(p, Iterator) else p) for p in parts]
        except Exception:  # Whatever its class raises on being pickled.
            if hasattr(value, "__dict__") and self._is_users(type(value).__module__):
                return [self.outline(type(value)), self.outline(vars(value))]
            if not self._in_code:
                self._unreadable.append(name_of(type(value)))
            return name_of(type(value))

    def _class(self, kind: type) -> str:
        name = name_of(kind)
        if self._is_users(kind.__module__) and self._is_new(id(kind), kind):
            own = {
                key: item
                for key, item in vars(kind).items()
                if key != "_abc_impl" and (isinstance(item, FunctionType) or key[:2] != "__")
            }
            own |= {k: field.default for k, field in getattr(kind, "model_fields", {}).items()}
            self._define(name, (kind.__bases__, sorted(own)))
            self._file(kind.__module__)
            for key, item in own.items():
                self._define(f"{name}.{key}", item)
        return name

    def _function(self, function: FunctionType) -> Any:
        name, bound = name_of(function), [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                bound.append(cell.cell_contents)
        # What a lambda or an inner function closes over is its value, like a `partial`'s arguments.
        is_inner, module = "<" in name, function.__globals__.get("__name__") or ""
        if not self._is_users(module):  # A library's decorator may hold the user's function.
            self.outline([vars(function).get(key) for key in ("__wrapped__", "registry")])
        elif self._is_new(id(function), function):
            instructions = self._instructions(function.__code__, function.__globals__)
            self._define(name, (digest(instructions), None if is_inner else bound, vars(function)))
            self._file(module)
        return [name, self.outline(bound)] if is_inner and bound != [None, None] else name

    def _module(self, module: ModuleType) -> str:
        if self._is_users(module.__name__) and self._is_new(id(module), module):
            for key in [key for key in vars(module) if key[:2] != "__"]:
                if not isinstance(vars(module)[key], ModuleType) or hasattr(module, "__path__"):
                    self._global(vars(module), key)
        return module.__name__

    def _instructions(self, code: CodeType, names: Mapping[str, Any]) -> list[Any]:
        """Without line numbers or docstrings."""
        listing: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        steps = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
        places = {step.offset: index for index, step in enumerate(steps)}
        for index, step in enumerate(steps):
            argument = step.argval
            if isinstance(argument, CodeType):
                argument = self._instructions(argument, names)
            elif step.opcode in dis.hasjrel:
                argument = places.get(argument, argument)
            elif step.opname == "KW_NAMES":
                argument = code.co_consts[step.arg or 0]
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and argument in names:
                self._global(names, argument, steps[index + 1 : index + 3])
            elif step.opname == "IMPORT_NAME":
                for name in (argument, *(f"{argument}.{n}" for n in steps[index - 1].argval or ())):
                    self._file(name)
            else:
                with self._reading_code():
                    argument = self.outline(argument)
            listing.append([step.opname, argument])
        texts = [each for each in code.co_consts if isinstance(each, str)]
        for key in list(names) if BY_NAME.intersection(code.co_names) else ():
            self._global(names, key)
        for text in texts if "import_module" in code.co_names else ():
            self._file(text)
        for text in texts if {"environ", "getenv"}.intersection(code.co_names) else ():
            if text in os.environ:
                self._define(f"the variable {text}", os.environ[text])
        return listing

    def _global(self, names: Mapping[str, Any], key: str, then: Sequence[Any] = ()) -> None:
        """Of `args.size` or `CONFIG["size"]`, only that part: the rest may list the seeds."""
        value, uses = names[key], [step.opname for step in then]
        is_record = not isinstance(value, type | ModuleType) and hasattr(value, "__dict__")
        if uses[:1] == ["LOAD_ATTR"] and is_record and then[0].argval in vars(value):
            key, value = f"{key}.{then[0].argval}", vars(value)[then[0].argval]
        elif uses == ["LOAD_CONST", "BINARY_SUBSCR"] and type(value) is dict:
            key, value = f"{key}[{then[0].argval!r}]", value.get(then[0].argval)
        if key[:2] != "__" and self._is_new((id(names), key), names):
            self._define(f"{names.get('__name__')}:{key}", value)

    def _file(self, module: str) -> None:
        """A module of the user's and those that it imports, read without running them."""
        package = module.partition(".")[0]
        if package in (*LIBRARIES, "__main__", "") or not self._is_new(module, None):
            return
        with contextlib.suppress(ImportError, ValueError, AttributeError, SyntaxError, TypeError):
            if not _is_installed(package):
                spec: Any = _find_spec(module)
                own, imports = _read_source(spec.loader.get_source(module), spec.parent)
                self._code[f"the module {module}"] = own
                for name in imports:
                    self._file(name)

    def _registration(self, name: str) -> None:
        """An id stands for what was registered under it."""
        spec = gymnasium.registry.get(name.rpartition(":")[2])
        if spec is None or not self._is_new(id(spec), spec):
            return
        maker = spec.entry_point or spec.vector_entry_point
        if isinstance(maker, str):
            package = maker.partition(":")[0].partition(".")[0]
            if package not in LIBRARIES:
                self._packages.add(package)
                with contextlib.suppress(ImportError):  # Making the environment explains it.
                    maker = gymnasium.envs.registration.load_env_creator(maker)
        parts = maker, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers
        self._define(f"the registration of {spec.id}", parts)

    def _define(self, name: str, value: Any) -> None:
        with self._reading_code():
            outline = self.outline(value)
        if outline not in (name, "cycle"):  # Several lambdas share a name.
            self._code[name] = digest(self._code.get(name), outline)[:12]

    @contextlib.contextmanager
    def _reading_code(self) -> Iterator[None]:
        self._in_code += 1
        try:
            yield
        finally:
            self._in_code -= 1

    def _is_new(self, key: Any, keep_alive: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = keep_alive
        return is_new

    def _is_users(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in LIBRARIES or not package:
            return False
        if not self._in_code:
            self._packages.add(package)
        return package in self._packages or not _is_installed(package)


def _is_installed(package: str) -> bool:
    if package == "__main__":
        return False
    if package in sys.modules:
        places = getattr(sys.modules[package], "__path__", None)
        origin = (
            next(iter(places), None) if places else getattr(sys.modules[package], "__file__", "")
        )
    else:
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    return bool(origin) and any(Path(str(origin)).is_relative_to(root) for root in INSTALLED)


@functools.cache
def _read_source(source: str, package: str) -> tuple[str, list[str]]:
    """Its digest without docstrings, and whatever it may import."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                s for s in body if not (type(s) is ast.Expr and type(s.value) is ast.Constant)
            ]
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return digest(ast.dump(tree))[:12], imports


def _find_spec(module: str) -> Any:
    """Unlike importlib's own, this imports no parent package."""
    parent = module.rpartition(".")[0]
    if loaded := getattr(sys.modules.get(module), "__spec__", None):
        return loaded
    places = _find_spec(parent).submodule_search_locations or [] if parent else None
    return importlib.machinery.PathFinder.find_spec(module, places)
