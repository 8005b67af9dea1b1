"""Which environment to train on, and how many copies of it."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, field_validator

from purerl.core.names import name_of
from purerl.core.settings import Code, Count, Settings, Size


def _plain(value: Any) -> Any:
    """Plain data, with a name in place of each Python object."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return (
        value
        if value is None or type(value) in (bool, int, float, str)
        else f"<python {name_of(value)}>"
    )


Arguments = Annotated[dict[str, Any], PlainSerializer(_plain)]


class Wrapper(Settings):
    name: Code
    """`module:Name`, or just the name of one of `gymnasium.wrappers`."""
    kwargs: Arguments = Field(default_factory=dict)


class Env(Settings):
    id: Annotated[Any, PlainSerializer(name_of)] = "CartPole-v1"
    """An id, `module:Id-v0`, `module:Name`, or from Python a class, factory or instance."""
    kwargs: Arguments = Field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()
    num_envs: Size = 8
    workers: Count = 0
    """Processes that step the copies; 0 steps them in the training process."""
    backend: Literal["auto", "gymnasium", "tensor"] = "auto"
    use_masks: bool = True

    @field_validator("wrappers", mode="before")
    @classmethod
    def _allow_bare_names(cls, wrappers: Any) -> Any:
        if not isinstance(wrappers, list | tuple):
            return wrappers
        return [each if isinstance(each, dict | Wrapper) else {"name": each} for each in wrappers]
