"""rich's progress display, set up so that a fork or a kill leaves nothing to undo."""

from typing import Any

from rich.console import Console, RenderableType
from rich.constrain import Constrain
from rich.progress import BarColumn, Progress, TextColumn


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        return False  # It is never hidden.


class Bar(Progress):
    """One line, which is drawn only by `show` and wiped by `stop`."""

    def __init__(self, file: Any) -> None:
        self._console = _Console(file=file, force_terminal=True, force_jupyter=False)
        super().__init__(
            TextColumn("{task.description}", style="bold"),
            BarColumn(30),
            TextColumn("{task.fields[facts]}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.add_task("", facts="")

    def show(self, phase: str, steps: int, total: int | None, facts: list[str]) -> None:
        """With no `total`, the bar pulses. Where room is short it shrinks, and then facts go."""
        while facts and len("  ".join([phase, *facts])) >= self._console.width:
            facts = facts[:-1]
        (task,) = self.tasks
        task.description, task.completed, task.total = phase, steps, total
        self.update(task.id, facts="  ".join(facts), refresh=True)
        self.start()

    def get_renderable(self) -> RenderableType:
        # A line that fills the last column wraps on some terminals, and then cannot be wiped.
        return Constrain(super().get_renderable(), self._console.width - 1)
