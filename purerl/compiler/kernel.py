"""A procedure over fixed tensors, and the way it runs without a compiler."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from purerl.compiler.tape import Tape


class Kernel:
    """`run()` calls `procedure(*tensors)`, which reads those tensors and overwrites some of them.

    The procedure may return a dict of plain data that is the same on every call. It becomes
    `notes`.
    """

    def __init__(
        self, name: str, procedure: Callable[..., dict[str, Any] | None], tensors: list[Tensor]
    ) -> None:
        self.name, self.procedure, self.tensors = name, procedure, tensors
        self.notes: dict[str, Any] = {}
        self.run: Callable[[], Any] = functools.partial(self.call, *tensors)

    def call(self, *tensors: Tensor) -> tuple[()]:
        self.notes = self.procedure(*tensors) or {}
        return ()

    def use_tape(self) -> None:
        """Note the next call's operations, and from then on repeat them without its Python.

        Only for a procedure that is known not to look at a tensor's value.
        """

        def record() -> None:
            if self.run is not record:  # A caller has kept this function.
                return self.run()  # type: ignore[no-any-return]
            with Tape() as tape:
                self.call(*self.tensors)
            self.run = tape.playback()
            return None

        self.run = record
