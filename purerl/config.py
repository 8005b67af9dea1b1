"""A whole experiment as typed, validated data."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from purerl.algos.a2c import A2C
from purerl.algos.agent import Agent, Normalize
from purerl.algos.base import Algorithm, OffPolicy, OnPolicy
from purerl.algos.cloning import Cloning
from purerl.algos.ppo import PPO
from purerl.algos.sac import SAC
from purerl.algos.signals.base import Extrinsic, RewardSignal
from purerl.algos.signals.curiosity import Curiosity
from purerl.algos.signals.gail import GAIL
from purerl.algos.signals.rnd import RND
from purerl.core.errors import PurerlError, suggestion
from purerl.core.names import find_class
from purerl.core.settings import Count, Named, Settings, Size
from purerl.core.spec import Spec
from purerl.envs.config import Env
from purerl.nets.config import Net

ALGORITHMS: dict[str, type[Algorithm]] = {kind.name(): kind for kind in (PPO, A2C, SAC)}
SIGNALS: dict[str, type[RewardSignal]] = {kind.name(): kind for kind in (Curiosity, RND, GAIL)}

N = TypeVar("N", bound=Named)
Folder = Annotated[
    str | None,
    BeforeValidator(lambda p: p if p is None else str(p) if isinstance(p, int) else os.fspath(p)),
]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]


class Eval(Settings):
    episodes: Count = 10
    every: Size | None = None
    """Environment steps between evaluations. `None` is a fifth of `total_steps`."""
    deterministic: bool = True
    max_steps: Size | None = None
    """Where an episode is cut off. `None`: at 100,000, unless the environment has a time limit."""


class Checkpoint(Settings):
    every: Size | None = None
    seconds: Annotated[float, Field(gt=0)] | None = 60.0
    keep: Size = 2


class Log(Settings):
    every: Size = 2_000
    progress: bool = True


class Wandb(Settings):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    project: Text = "purerl"
    entity: Text | None = None
    group: Text | None = None
    tags: tuple[Text, ...] = ()


class SelfPlay(Settings):
    save_steps: Size = 20_000
    window: Size = 10
    swap_steps: Size = 2_000
    latest_ratio: Annotated[float, Field(ge=0, le=1)] = 0.5
    team_change: Size = 100_000
    initial_elo: float = 1_200.0
    elo_k: Annotated[float, Field(gt=0)] = 1.0
    teams: dict[str, tuple[str, ...]] | None = None
    """The agents of each of the two teams. `None` tells them apart by their names."""


def named_class(name: Any, known: Mapping[str, type[N]], kind: type[N]) -> type[N]:
    if name in known:
        return known[name]
    if isinstance(name, str) and ":" not in name:
        raise PurerlError(f"There is no {kind.__name__} called {name}. {suggestion(name, known)}")
    return find_class(name, kind)


def _build_named(given: Any, default: str, known: Mapping[str, type[N]], kind: type[N]) -> N:
    if isinstance(given, kind):
        return given
    fields = dict(given or {}) if isinstance(given, Mapping | None) else {"name": given}
    return named_class(fields.pop("name", default), known, kind).model_validate(fields)


def _dump(settings: Settings) -> dict[str, Any]:
    name = {"name": settings.name()} if isinstance(settings, Named) else {}
    return name | settings.model_dump(mode="json")


class Experiment(Settings):
    algo: Annotated[Algorithm, PlainSerializer(_dump)] = PPO()
    env: Env = Env()
    net: Net = Net()
    normalize: Normalize = Field(default=Normalize(), validate_default=True)
    rewards: dict[str, Annotated[Extrinsic | RewardSignal, PlainSerializer(_dump)]] = Field(
        default_factory=dict, validate_default=True
    )
    cloning: Cloning | None = None
    self_play: SelfPlay | None = None
    total_steps: Size = 100_000
    max_seconds: Annotated[float, Field(gt=0)] | None = None
    seed: Count = 0
    run_dir: Folder = None
    init_from: Folder = None
    """A run folder whose weights and normalisers this run starts from."""
    accept_edits: Annotated[bool, Field(exclude=True)] = False
    """Vouches that edits to the user's code change no result. It holds for one command only."""
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    precision: Literal["float32", "bf16"] = "float32"
    """Of the large matrix products and convolutions in training. Weights stay float32."""
    compile: Literal["auto", "torch", True, False] = "auto"
    threads: Size | None = None
    """`None` chooses by the size of an update."""
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    wandb: Wandb = Wandb()

    @field_validator("algo", mode="before")
    @classmethod
    def _build_algorithm(cls, given: Any) -> Algorithm:
        return _build_named(given, "ppo", ALGORITHMS, Algorithm)  # type: ignore[type-abstract]

    @field_validator("normalize")
    @classmethod
    def _choose_reward_scaling(cls, given: Normalize, info: ValidationInfo) -> Normalize:
        on_policy = isinstance(info.data.get("algo"), OnPolicy)
        return given.model_copy(update={"rewards": on_policy}) if given.rewards is None else given

    @field_validator("rewards", mode="before")
    @classmethod
    def _build_streams(cls, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise ValueError("give a mapping from each stream's name to its settings.")
        streams: dict[str, Any] = {}
        for name in ("extrinsic", *sorted(set(given) - {"extrinsic"})):
            try:
                if name == "extrinsic":
                    streams[name] = Extrinsic.model_validate(given.get(name) or {})
                else:
                    streams[name] = _build_named(given[name], name, SIGNALS, RewardSignal)  # type: ignore[type-abstract]
            except ValidationError as error:
                first = error.errors()[0]
                raise ValueError(_describe({**first, "loc": (name, *first["loc"])})) from None
        return streams

    @field_validator("cloning", mode="before")
    @classmethod
    def _drop_unused_cloning(cls, given: Any) -> Any:
        """The command line always carries the block of defaults, so that `cloning.demos=` works."""
        return None if given == defaults_of(Cloning) else given

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> "Experiment":
        try:
            return cls.model_validate(dict(data))
        except ValidationError as error:
            raise PurerlError("\n".join(dict.fromkeys(map(_describe, error.errors())))) from None

    def to_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def signals(self) -> dict[str, RewardSignal]:
        return {name: each for name, each in self.rewards.items() if isinstance(each, RewardSignal)}

    def agent(self, spec: Spec) -> Agent:
        return Agent(spec, self.algo, self.net, self.normalize, self.signals, self.cloning)

    def numbers_at(self, progress: float, env_steps: int) -> dict[str, float]:
        """Every number that the compiled programs take, but for those that follow another."""
        numbers = self.algo.numbers(progress)
        for name, stream in self.rewards.items():
            numbers |= {
                f"rewards.{name}.{key}": value for key, value in stream.numbers(progress).items()
            }
        if self.cloning:
            numbers["cloning"] = self.cloning.strength_at(env_steps)
        if isinstance(self.algo, OffPolicy):
            numbers["warmup_steps"] = 0 if self.init_from else self.algo.warmup_steps
        return dict(sorted(numbers.items()))

    def adjustable_numbers(self) -> set[str]:
        """Those, set or not, that can change during a run."""
        names = {f"rewards.{k}.{name}" for k, v in self.rewards.items() for name in v.adjustable()}
        return names | self.algo.adjustable() | ({"cloning"} if self.cloning else set())

    def with_numbers(self, numbers: Mapping[str, float]) -> "Experiment":
        """With these settings in place of its own, by the names that `numbers_at` gives them."""

        def changed(group: Any, prefix: str) -> Any:
            own = {k: numbers[prefix + k] for k in group.adjustable() if prefix + k in numbers}
            try:
                return group.model_validate(dict(group) | own) if own else group
            except ValidationError as error:
                raise PurerlError(prefix + _describe(error.errors()[0])) from None

        update: Any = {"rewards": {k: changed(v, f"rewards.{k}.") for k, v in self.rewards.items()}}
        if self.cloning and "cloning" in numbers:
            update["cloning"] = self.cloning.model_copy(update={"strength": numbers["cloning"]})
        return self.model_copy(update=update | {"algo": changed(self.algo, "")})

    def numbers_vary(self) -> bool:
        scheduled = any(group.schedules() for group in (self.algo, *self.rewards.values()))
        return scheduled or self.cloning is not None

    def program_shapes(self) -> dict[str, Any]:
        """All that selects the compiled programs, apart from the task."""
        groups = {
            "algo": self.algo,
            "net": self.net,
            "normalize": self.normalize,
            "cloning": self.cloning,
        }
        return {
            name: [type(group).__qualname__, group.shapes()]
            for name, group in (
                groups | {f"rewards.{k}": v for k, v in self.rewards.items()}
            ).items()
            if group
        } | {
            "numbers": list(self.numbers_at(0.0, 0)),
            "device": self.device,
            "precision": self.precision,
        }


def defaults_of(kind: type[Settings]) -> dict[str, Any]:
    """A group's defaults as plain data, with `None` where a value must be given."""
    required = {name: None for name, field in kind.model_fields.items() if field.is_required()}
    name = {"name": kind.name()} if issubclass(kind, Named) else {}
    return name | required | kind.model_construct().model_dump(mode="json", exclude=set(required))


def _describe(error: Any) -> str:
    key = ".".join(
        str(part)
        for part in error["loc"]
        if str(part).isidentifier() and part not in ("str", "bool", "callable")
    )
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "value_error":
        return f"{key}: {message}" if key else message
    if error["type"] == "string_pattern_mismatch" and key == "device":
        return f"device={error['input']!r}: use cpu, cuda or cuda:N."
    if error["type"] == "model_type" and key == "env" and isinstance(error["input"], str):
        return f"env is a group of settings. Did you mean env.id={error['input']}?"
    if error["type"] == "missing" or error["input"] is None:
        return f"{key} needs a value."
    return f"{key}={error['input']!r}: {message[0].lower()}{message[1:]}."
