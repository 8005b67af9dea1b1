"""The learning curves as PNG and PDF: a panel for each environment, its legend below it."""

import math
import textwrap
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from purerl.core.paths import replacing
from purerl.tools.report.curves import Curve, choose_metric, learning_curve
from purerl.tools.report.ranking import Entry, Ranking
from purerl.tools.report.reading import TRAINING

# Okabe and Ito's colours for colour-blind readers, with wine in place of their faint yellow.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#000000"]
_GREY = "#C8C8C8"
_COLOURED_IN_A_CROWD = 5  # The best of many settings lie close together, and their bands merge.
_PANEL_WIDTH, _PLOT_HEIGHT, _LEGEND_LINE = 5.5, 3.1, 0.165  # Inches.
_LABEL_WIDTH = 74  # Characters.
_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#EEEEEE",
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
}


def write_figure(rankings: list[Ranking], output: Path) -> list[Path]:
    png, pdf = output / "curves.png", output / "curves.pdf"
    with matplotlib.style.context(["default", _STYLE]):
        figure = _draw(rankings)
        with replacing(png) as partial:
            figure.savefig(partial, format="png", dpi=300 if len(rankings) <= 4 else 150)
        with replacing(pdf) as partial:
            figure.savefig(partial, format="pdf", metadata={"CreationDate": None})
    return [png, pdf]


def _draw(rankings: list[Ranking]) -> Figure:
    columns = math.ceil(math.sqrt(len(rankings)))
    rows = math.ceil(len(rankings) / columns)
    figure = Figure(layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns)
    heights = [_PLOT_HEIGHT, 0.0] * rows
    for index, ranking in enumerate(rankings):
        row, column = 2 * (index // columns), index % columns
        lines = _draw_panel(figure.add_subplot(grid[row, column]), ranking, _colours(rankings))
        legend_height = _draw_legend(figure.add_subplot(grid[row + 1, column]), lines)
        heights[row + 1] = max(heights[row + 1], legend_height)
    grid.set_height_ratios(heights)
    figure.set_size_inches(_PANEL_WIDTH * columns, sum(heights) + 0.8 * rows)
    return figure


def _colours(rankings: list[Ranking]) -> dict[str, str]:
    """A colour for each label to keep in every panel, or none if there are too many labels."""
    labels = dict.fromkeys(entry.label for ranking in rankings for entry in ranking.entries)
    return dict(zip(labels, _COLOURS, strict=False)) if len(labels) <= len(_COLOURS) else {}


def _draw_panel(axes: Axes, ranking: Ranking, colours: dict[str, str]) -> list[tuple[Line2D, str]]:
    """Draw the best settings in colour and the rest in grey. Returns the legend's lines."""
    metric = choose_metric(ranking.runs)
    coloured = len(_COLOURS) if len(ranking.entries) <= len(_COLOURS) else _COLOURED_IN_A_CROWD
    lines, others = [], 0
    for place, entry in enumerate(ranking.entries):
        curve = learning_curve(entry.runs, metric, ranking.worst)
        if place < coloured:
            colour = colours.get(entry.label, _COLOURS[place])
            if curve is not None:
                _draw_curve(axes, curve, colour, zorder=4 - place / len(_COLOURS))
            handle = Line2D([], [], color=colour, linestyle="none" if curve is None else "-")
            lines.append((handle, _caption(entry, ranked=len(ranking.entries) > 1)))
        elif curve is not None:
            marker = "." if len(curve.steps) == 1 else None
            axes.plot(curve.steps, curve.returns.iqm, color=_GREY, linewidth=0.6, marker=marker)
            others += 1
    if others:
        lines.append((Line2D([], [], color=_GREY), f"{others} more, ranked lower"))

    axes.set_title(_wrap(ranking.env_id, width=56))
    axes.set_xlabel("Environment steps")
    axes.set_ylabel("Training return" if metric == TRAINING else "Evaluation return")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if not axes.lines:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "No returns logged", ha="center", transform=axes.transAxes)
    return lines


def _draw_curve(axes: Axes, curve: Curve, colour: str, zorder: float) -> None:
    steps, (iqm, low, high), complete = curve
    axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0, zorder=2.5)
    marker = "o" if len(steps) == 1 else None
    solid = np.where(complete, iqm, np.nan)
    for values, style in [(solid, "-")] if complete.all() else [(solid, "-"), (iqm, "--")]:
        axes.plot(steps, values, style, color=colour, linewidth=1.3, marker=marker, zorder=zorder)


def _draw_legend(axes: Axes, lines: list[tuple[Line2D, str]]) -> float:
    """Fill `axes` with a legend, and return the height that it needs."""
    handles, captions = zip(*lines, strict=True)
    columns = 2 if max(map(len, captions)) < _LABEL_WIDTH // 2 - 3 else 1
    # The captions go in afterwards, because a legend may drop a label that begins with "_".
    legend = axes.legend(
        handles, [" "] * len(lines), loc="upper left", ncols=columns, borderaxespad=0, borderpad=0
    )
    for text, caption in zip(legend.get_texts(), captions, strict=True):
        text.set_text(caption)
    legend.set_in_layout(False)
    axes.set_axis_off()
    return _LEGEND_LINE * math.ceil(sum(text.count("\n") + 1 for text in captions) / columns) + 0.1


def _caption(entry: Entry, ranked: bool) -> str:
    # The rank ties a line to its row of the table, even if a long label is cut short.
    rank = f"{entry.rank}. " if ranked and entry.rank else ""
    facts = [f"{len(entry.runs)} seed{'s' if len(entry.runs) > 1 else ''}"]
    if entry.failures:
        facts.append(f"{entry.failures} failed")
    if any(run.curve_is_cut for run in entry.runs):
        facts.append("evaluations cut off")
    if entry.provisional:
        facts.append("provisional")
    label, suffix = _wrap(rank + entry.label, _LABEL_WIDTH), f"({', '.join(facts)})"
    fits = len(label.rpartition("\n")[2]) + len(suffix) < _LABEL_WIDTH
    return (" " if fits else "\n").join([label, suffix])


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder=" …", break_on_hyphens=False)
