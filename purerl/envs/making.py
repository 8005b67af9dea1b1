"""From `env.id`, its arguments and its wrappers to an environment."""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from purerl.core.errors import PurerlError, import_extra, suggestion
from purerl.core.generators import GlobalGenerators, position, seeded
from purerl.core.names import find, import_module, name_of
from purerl.envs.config import Env
from purerl.envs.layers import is_game
from purerl.envs.rewards import REGISTERED

DREW = "_purerl_drew"
"""An attribute of what `make` built from a seed: whether it drew from the global generators."""
EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}
# By name, as PettingZoo need not be installed and a worker process should not import torch.
TENSOR_KIND = "purerl.envs.tensor:TensorEnv"
GAME_KINDS = {"pettingzoo.utils.env:AECEnv", "pettingzoo.utils.env:ParallelEnv"}
ENVIRONMENT_KINDS = {name_of(gymnasium.Env), name_of(VectorEnv), TENSOR_KIND, *GAME_KINDS}
WRAPPER_KINDS = {name_of(gymnasium.Wrapper), name_of(VectorWrapper), *GAME_KINDS}


def is_instance(identity: Any) -> bool:
    """Whether the user gave a ready environment, of which no second one can be made."""
    return not isinstance(identity, type) and (
        isinstance(identity, gymnasium.Env | VectorEnv)
        or is_game(identity)
        or is_sb3_vector(identity)
    )


def is_sb3_vector(env: Any) -> bool:
    return _is_subclass(type(env), {"stable_baselines3.common.vec_env.base_vec_env:VecEnv"})


def is_registered(identity: Any) -> bool:
    """Whether this is an id. `module:Id-v0` imports the module that registers it."""
    if not isinstance(identity, str):
        return False
    module, _, name = identity.rpartition(":")
    if not module:
        return True
    # An id such as `Maze-v0` could not be an attribute's name.
    is_attribute = hasattr(import_module(module), name.partition(".")[0])
    return not is_attribute and (name in gymnasium.registry or bool(re.search(r"[-/]", name)))


def make(config: Env, seed: int | None = None, /, **extra: Any) -> Any:
    """One environment, with its wrappers. `extra` is more arguments, like `render_mode`.

    What it draws from the global generators as it is built comes from `seed`, if there is one.
    """
    arguments, *wrapper_arguments = config.arguments().values()
    with contextlib.nullcontext() if seed is None else seeded(0):
        # Imports come first, as only a process's first copy makes them.
        build, wrappers = _builder(config.id), [find_wrapper(w.name) for w in config.wrappers]
        if seed is not None:
            GlobalGenerators().seed(seed)
            before = position()
        env = build(arguments | extra)
        if _is_subclass(type(env), {TENSOR_KIND}):
            env = find("purerl.envs.tensor:AsGymnasium")(env)
        for wrapper, own in zip(wrappers, wrapper_arguments, strict=True):
            env = _call(wrapper, (env,), own)
        if seed is not None and hasattr(env, "step"):
            setattr(env, DREW, position() != before)
    return env


def _builder(identity: Any) -> Callable[[dict[str, Any]], Any]:
    if is_instance(identity) or _is_subclass(type(identity), {TENSOR_KIND}):
        return lambda _: identity
    if not is_registered(identity):
        return functools.partial(_call, find(identity), ())
    name = identity.rpartition(":")[2]
    if name.startswith("ALE/") and name not in gymnasium.registry:
        try:
            importlib.import_module("ale_py")
        except ModuleNotFoundError:
            raise PurerlError(
                f"{name} needs the package ale-py. Run: pip install ale-py, and use "
                f"env.id=ale_py:{name}"
            ) from None
    creator = getattr(gymnasium.registry.get(name), "entry_point", None)
    if isinstance(creator, str):
        with contextlib.suppress(gymnasium.error.Error, ImportError):  # `make` meets it again.
            creator = load_env_creator(creator)

    def build(arguments: dict[str, Any]) -> Any:
        env = _make_registered(name, _with_declared_tuples(creator, arguments))
        setattr(env, REGISTERED, True)
        return env

    return build


def find_wrapper(name: Any) -> Any:
    if not isinstance(name, str) or ":" in name:
        return find(name)
    known, name = gymnasium.wrappers.__all__, name.removeprefix("gymnasium.wrappers.")
    if name not in known:
        raise PurerlError(f"Gymnasium has no wrapper {name}. {suggestion(name, known)}")
    return getattr(gymnasium.wrappers, name)


def require_plain_names(config: Env, given_again: set[str]) -> None:
    """For settings from a run folder: allow only ids and subclasses of the right kind."""
    if "id" not in given_again and not _is_plain_environment(config.id):
        raise _untrusted("id", config.id)
    for wrapper in () if "wrappers" in given_again else config.wrappers:
        if not _is_subclass(find_wrapper(wrapper.name), WRAPPER_KINDS):
            raise _untrusted("wrappers", wrapper.name)
    if "<python " in repr([config.kwargs, config.wrappers]):
        raise PurerlError("The environment took Python objects. Give `env` again from Python.")


def _is_plain_environment(name: str) -> bool:
    return "<" not in name and (is_registered(name) or _is_subclass(find(name), ENVIRONMENT_KINDS))


def _is_subclass(found: Any, kinds: set[str]) -> bool:
    return isinstance(found, type) and any(name_of(base) in kinds for base in found.__mro__)


def _untrusted(key: str, name: Any) -> PurerlError:
    return PurerlError(
        f"The run's env.{key} is {name}, which is neither a registered id nor a class of the right "
        f"kind, so it is not called. If you trust it, give it again: env.{key}=..."
    )


def _call(build: Any, positional: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    if not callable(build):
        raise PurerlError(f"{name_of(build)} is not a class or function that makes an environment.")
    try:
        inspect.signature(build).bind(*positional, **arguments)
    except TypeError as error:
        raise PurerlError(
            f"{name_of(build)} cannot take {arguments or 'no arguments'}: {error}."
        ) from None
    return build(*positional, **_with_declared_tuples(build, arguments))


def _with_declared_tuples(build: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """YAML and the command line have only lists. An annotation or a default may ask for a tuple."""
    lists = {name for name, value in arguments.items() if type(value) is list}
    parameters = inspect.signature(build).parameters if lists and callable(build) else {}

    def deep(value: Any) -> Any:
        return tuple(map(deep, value)) if type(value) is list else value

    arguments = dict(arguments)
    for name in lists & parameters.keys():
        parameter = parameters[name]
        kinds = re.findall(r"\b(tuple|list)\b", str(parameter.annotation).lower())
        if isinstance(parameter.default, tuple) or set(kinds) == {"tuple"}:
            arguments[name] = deep(arguments[name])
    return arguments


def _make_registered(name: str, arguments: dict[str, Any]) -> Any:
    if name not in gymnasium.registry:
        namespace, slash, _ = name.partition("/")
        if slash and not any(known.startswith(f"{namespace}/") for known in gymnasium.registry):
            return _make_game(name, arguments)
        raise _unknown(name)
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **arguments})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        family = str(gymnasium.registry[name].entry_point).split(".")
        extra = next((EXTRAS[part] for part in family if part in EXTRAS), None)
        fix = f" In purerl's checkout, run: pip install '.[{extra}]'" if extra else ""
        raise PurerlError(
            f"{name} needs a package that is missing: {str(error).split(', run')[0]}.{fix}"
        ) from None
    except TypeError as error:
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise PurerlError(
                f"{name} takes no argument {unknown[1]}. Remove it from env.kwargs."
            ) from None
        raise


def _make_game(name: str, arguments: dict[str, Any]) -> Any:
    """A PettingZoo game: with simultaneous moves where it has them, else turn by turn."""
    pettingzoo = import_extra("pettingzoo", "pettingzoo")
    registries = {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}
    for kind, registry in registries.items():
        if name in registry:
            try:
                return pettingzoo.make(kind, name, **arguments)
            except Exception as error:
                if not isinstance(missing := error.__cause__ or error, ModuleNotFoundError):
                    raise
                raise PurerlError(
                    f"{name} needs the package {missing.name}, which is missing. Run: "
                    f"pip install 'pettingzoo[{name.partition('/')[0]}]'"
                ) from None
    raise _unknown(name, *pettingzoo.aec_registry, *pettingzoo.parallel_registry)


def _unknown(name: str, *games: str) -> PurerlError:
    known = {*gymnasium.registry, *games}
    return PurerlError(
        f"There is no environment {name}. {suggestion(name, known)} If a module registers it, "
        f"use env.id=that_module:{name}"
    )
