"""`purerl report`: rank the settings of a sweep by their final return, and draw their curves."""

from pathlib import Path

from rich.console import Console

from purerl.core.errors import PurerlError
from purerl.tools.report.figure import write_figure
from purerl.tools.report.ranking import rank
from purerl.tools.report.reading import read_runs
from purerl.tools.report.spreadsheet import write_csv_files
from purerl.tools.report.table import print_tables

__all__ = ["report"]

_WIDTH_IN_A_PIPE = 200  # Wide enough to keep a setting on one line, for grep and for logs.


def report(path: Path, output: Path | None = None) -> None:
    """Print a ranking of the runs under `path`. Write CSV files and learning curves to `output`."""
    path = path.expanduser()
    output = path / "report" if output is None else output.expanduser()
    runs, skipped = read_runs(path)
    rankings = rank(runs)

    # Paths, settings and error messages may hold brackets and colons, which rich would interpret.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    print_tables(console, rankings, skipped)
    try:
        output.mkdir(parents=True, exist_ok=True)
        files = [*write_csv_files(rankings, output), *write_figure(rankings, output)]
    except OSError as error:
        raise PurerlError(
            f"Cannot write the report to {output}: {error.strerror or error}. "
            "Choose another folder with --output."
        ) from None
    console.print(f"Wrote {', '.join(file.name for file in files)} to {output}", soft_wrap=True)
