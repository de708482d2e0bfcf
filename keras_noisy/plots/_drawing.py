"""Panels, lines and legends in matplotlib, which is imported only when a figure is made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_noisy import stats
from keras_noisy._common import checks
from keras_noisy.plots._curves import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

#: Each statistic over runs, and its title in the legend.
STATISTICS = {"mean": "mean and range", "iqm": "IQM and 95% interval"}
# The label of the faint line that a group has at steps that some of its runs lack.
_FEWER_RUNS = "fewer runs"
_PANELS_IN_A_COLUMN = 4


def new_figure(x_labels: list[str], y_label: str, columns: int | None = None) -> Figure:
    """Makes a panel for each label. Panels with the same label share their x-axis."""
    panels = len(x_labels)
    columns = columns or _columns(panels)
    rows = math.ceil(panels / columns)
    size = (3 + 4.5 * columns, max(4, 2.2 * rows))
    figure = checks.import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    first_with: dict[str, Axes] = {}
    for index, x_label in enumerate(x_labels):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first_with.get(x_label))
        first_with.setdefault(x_label, axes)
        is_lowest = index >= panels - columns
        if is_lowest or len(set(x_labels)) > 1:
            axes.set_xlabel(x_label)
        axes.set_ylabel(y_label)
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.locator_params("x", nbins=6)
        axes.grid(alpha=0.3)
    return figure


def draw(
    axes: Axes,
    runs: list[Curve],
    *,
    statistic: str | None,
    color: str,
    label: str,
    style: str = "-",
) -> Line2D:
    """Draws the runs' statistic, or each run if that is `None`, and returns the line."""
    if statistic is None or len(runs) == 1:
        steps, values = _end_to_end(runs)
    else:
        steps, values = _draw_spread(axes, runs, statistic=statistic, color=color, style=style)
    [line] = axes.plot(steps, values, linestyle=style, color=color)
    line.set_label(label)
    # A point with no neighbour has no line, so it gets a marker.
    is_drawn = np.pad(np.isfinite(values), 1)
    is_alone = is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]
    if is_alone.any():
        line.set(marker=".", markevery=is_alone.tolist())
    return line


def add_legend(figure: Figure, lines: Sequence[Line2D], statistic: str | None) -> None:
    """Puts the legend beside the top right panel. Its title says what the bands are."""
    if any(line.get_label() == _FEWER_RUNS for axes in figure.axes for line in axes.lines):
        lines = [*lines, legend_entry(_FEWER_RUNS, alpha=0.35)]
    title = None
    if statistic is not None and any(axes.collections for axes in figure.axes):
        title = STATISTICS[statistic]
    corner = figure.axes[_columns(len(figure.axes)) - 1]
    legend = corner.legend(
        lines,
        [str(line.get_label()) for line in lines],
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A `$` in a label is plain text.


def legend_entry(label: str, **style: str | float) -> Line2D:
    """Returns a gray line that shows only in the legend."""
    lines = checks.import_extra("matplotlib.lines", "plot")
    return lines.Line2D([], [], color="gray", label=label, **style)


def _columns(panels: int) -> int:
    return math.ceil(panels / _PANELS_IN_A_COLUMN)


def _end_to_end(runs: list[Curve]) -> Curve:
    """Joins runs into one curve. A NaN between two runs keeps their lines apart."""
    steps = np.concatenate([np.append(own, np.nan) for own, _ in runs])
    values = np.concatenate([np.append(own, np.nan) for _, own in runs])
    return steps[:-1], values[:-1]


def _draw_spread(axes: Axes, runs: list[Curve], *, statistic: str, color: str, style: str) -> Curve:
    """Draws the band and the faint line. Returns the statistic at the steps that all runs have."""
    steps = np.unique(np.concatenate([own for own, _ in runs]))
    # A run counts only from its first step to its last.
    table = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in runs])
    middle, low, high = np.transpose([_summary(column, statistic) for column in table.T])
    if style == "-":  # The band of a dashed target would overlap that of the online network.
        axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
    has_all_runs = np.isfinite(table).all(axis=0)
    if not has_all_runs.all():
        # Runs that stop early are often the best ones, so the rest do not stand for the group.
        axes.plot(steps, middle, linestyle=style, color=color, alpha=0.35, label=_FEWER_RUNS)
    return steps, np.where(has_all_runs, middle, np.nan)


def _summary(values: np.ndarray, statistic: str) -> tuple[float, float, float]:
    """Returns the line and the two edges of the band, at one step."""
    values = values[np.isfinite(values)]
    if not len(values):
        return math.nan, math.nan, math.nan
    if statistic == "mean":
        return values.mean(), values.min(), values.max()
    result = stats.compare({"": values})
    low, high = result.interval[""]
    return result.iqm[""], low, high
