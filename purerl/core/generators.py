"""The global random generators of Python, NumPy and torch, as a state that has one owner at a time.

Users' environments and modules draw from them, so each gets a state of its own. Swapping takes
about 15 microseconds, and happens only when the owner changes.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalGenerators:
    _owner: ClassVar["GlobalGenerators"]

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = _read()

    def activate(self) -> None:
        """Own the generators from now on. The last owner keeps the state that it had reached."""
        if (last := GlobalGenerators._owner) is not self:
            last._python, last._numpy, last._torch = _read()
            self._take_over()
        else:  # A swap drops NumPy's spare normal number, and draws must not depend on swaps.
            set_bit_generator(get_bit_generator())

    def seed(self, seed: int) -> None:
        """Activate, with streams that no other seed shares."""
        self.activate()
        words = np.random.SeedSequence(seed, spawn_key=(0,)).generate_state(3).tolist()
        random.seed(words[0])
        set_bit_generator(np.random.MT19937(words[1]))
        if torch := sys.modules.get("torch"):  # An environment's worker may never import it.
            torch.default_generator.manual_seed(words[2])

    def state_dict(self) -> dict[str, Any]:
        self.activate()
        python, numpy, torch = _read()
        return {
            "python": (python[0], np.array(python[1]), python[2]),
            "numpy": numpy.state,
            "torch": None if torch is None else torch.numpy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed(0)
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
        get_bit_generator().state = state["numpy"]
        if state["torch"] is not None and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.from_numpy(state["torch"]))

    def _take_over(self) -> None:
        GlobalGenerators._owner = self
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        if self._torch is not None:
            sys.modules["torch"].set_rng_state(self._torch)


def borrow() -> Callable[[], None]:
    """Set the generators aside. The result gives them back exactly as they were."""
    owner, numpy = GlobalGenerators._owner, np.random.get_state(legacy=False)
    GlobalGenerators().seed(0)

    def give_back() -> None:
        owner.activate()
        np.random.set_state(numpy)

    return give_back


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Code in here draws from `seed`, and leaves the generators as it found them."""
    give_back = borrow()
    try:
        GlobalGenerators().seed(seed)
        yield
    finally:
        give_back()


def position() -> Any:
    """A value that changes with any draw."""
    python, numpy, torch = _read()
    return python, pickle.dumps(numpy.state), None if torch is None else torch.numpy().tobytes()


def _read() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), get_bit_generator(), torch and torch.get_rng_state()


GlobalGenerators._owner = GlobalGenerators()
