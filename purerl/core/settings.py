"""Typed, validated settings. Each field is a shape, a number or a setting of the loop.

A *shape* (any unmarked field) selects a compiled program. A *number* reaches the program as a
tensor, so it can follow a schedule and differ between the members of a population. A *loop*
setting never reaches a program at all.
"""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from purerl.core.errors import suggestion
from purerl.core.names import name_of
from purerl.core.schedules import SCHEDULES


class Kind(enum.Enum):
    NUMBER = enum.auto()
    LOOP = enum.auto()
    INITIAL = enum.auto()
    """Also marks a number that only `init` reads."""


NUMBER, LOOP, INITIAL = Kind.NUMBER, Kind.LOOP, Kind.INITIAL


def _read_exponent(value: Any) -> Any:
    # YAML 1.1 reads 1e6 as text.
    return float(value) if isinstance(value, str) and not value.isdigit() else value


def _check_schedule(schedule: Any) -> Any:
    # `module:function` is how a run folder records a function, which is never imported from there.
    if isinstance(schedule, str) and schedule not in SCHEDULES and ":" not in schedule:
        raise ValueError(f"unknown schedule {schedule!r}. {suggestion(schedule, SCHEDULES)}")
    return schedule


Count = Annotated[int, Field(ge=0), BeforeValidator(_read_exponent)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_read_exponent)]
NonNegative = Annotated[float, Field(ge=0), NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]
OptionalNumber = Annotated[float | None, Field(ge=0), NUMBER]

Code = Annotated[str | Callable[..., Any], PlainSerializer(name_of)]
"""A class or function, or its name as `module:Name`."""

Schedule = Annotated[Code, AfterValidator(_check_schedule), NUMBER]
OptionalSchedule = Annotated[Schedule | None, NUMBER]


class Settings(BaseModel):
    """A frozen group of settings. A field `x_schedule` scales the number `x` over the run."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key}. {suggestion(str(key), cls.model_fields)}")
        return given

    def numbers(self, progress: float) -> dict[str, float]:
        """Every number that is set, at a point of the run between 0 and 1."""
        return {
            name: value * self._factor(getattr(self, f"{name}_schedule", None), progress)
            for name in self._fields_of(NUMBER)
            if isinstance(value := getattr(self, name), int | float)
        }

    def adjustable(self) -> set[str]:
        """The numbers, set or not, that can change during a run."""
        names = {*self._fields_of(NUMBER)} - {*self._fields_of(INITIAL)}
        return {name for name in names if not name.endswith("_schedule")}

    def schedules(self) -> dict[str, Any]:
        """The schedules that are not constant, by field."""
        return {
            name: schedule
            for name, schedule in self
            if name.endswith("_schedule") and schedule not in (None, "constant")
        }

    def shapes(self) -> dict[str, Any]:
        """The fields that select a compiled program, as plain data."""
        return self.model_dump(exclude={*self._fields_of(NUMBER), *self._fields_of(LOOP)})

    def as_chosen(self, also: Iterable[str] = ()) -> Self:
        """A copy in which only these numbers, and those off their default, count as given."""
        fields = type(self).model_fields
        changed = {
            name for name in self._fields_of(NUMBER) if getattr(self, name) != fields[name].default
        }
        return self.model_construct(_fields_set=changed | set(also), **dict(self))  # type: ignore[return-value]

    def loop_settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(self._fields_of(LOOP)))

    @classmethod
    def _fields_of(cls, kind: Kind) -> list[str]:
        return [name for name, field in cls.__pydantic_fields__.items() if kind in field.metadata]

    @staticmethod
    def _factor(schedule: Any, progress: float) -> float:
        function = schedule if callable(schedule) else SCHEDULES[schedule or "constant"]
        return float(function(progress))


class Named(Settings):
    """Settings whose class is itself a choice, recorded under `name`."""

    short_name: ClassVar[str] = ""

    @classmethod
    def name(cls) -> str:
        return cls.__dict__.get("short_name") or name_of(cls)

    def with_numbers(self, numbers: Mapping[str, Any]) -> Self:
        """For a user's class, a copy whose numbers are the tensors that the program was given.

        One program serves a whole population and every point of a schedule, so reading `self.lr`
        in place of `numbers["lr"]` would otherwise be silently wrong.
        """
        if type(self).__module__.startswith("purerl."):
            return self
        own = {name: numbers[name] for name in self._fields_of(NUMBER) if name in numbers}
        twin = object.__new__(type(self))  # torch.compile cannot trace `model_copy`.
        for name in ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"):
            object.__setattr__(twin, name, getattr(self, name))
        twin.__dict__.update({**self.__dict__, **own})
        return twin
