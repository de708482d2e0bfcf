"""Figures of sigma and of returns, from a `History` or a CSV log. They need the `plot` extra."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_noisy import stats
from keras_noisy._common import checks
from keras_noisy._common.curves import Curve, Series, SigmaCurves, return_curve, sigma_curves

__all__ = ["returns", "sigma"]

_STATISTICS = {"mean": "mean and range", "iqm": "IQM and 95% interval"}
# The label of the faint line that a group has at steps that some of its runs lack.
_FEWER_RUNS = "fewer runs"


def sigma(
    *sources: Any,
    labels: Sequence[str] | None = None,
    statistic: str = "mean",
) -> Any:
    """Draws each noisy layer's mean absolute kernel sigma over steps, as the NoisyNet paper does.

    The online network is solid, and the target network dashed. When groups of runs are compared,
    each layer has a panel, and each group a colour. Steps and updates get separate panels.

    Args:
        *sources: Each is the `History` of a `fit` with `SigmaLogger()`, a `CSVLogger`'s file of
            such a `fit`, or the CSV file of a `SigmaLogger`, which stands for all its runs. To
            compare several agents, pass a list for each. One file, with no list and no label, is
            compared by the names of its runs.
        labels: A name for each list.
        statistic: `"mean"` draws the mean over runs, in a band from the lowest to the highest.
            `"iqm"` draws the interquartile mean in its 95% interval, as in `kn.stats.compare`.

    Returns:
        A matplotlib `Figure`.
    """
    checks.choice("statistic", statistic, list(_STATISTICS))
    read = [[sigma_curves(run) for run in group] for group in _groups(sources, labels)]
    files = [curves for group in read for by_name in group for curves in by_name.values()]
    units = {series.unit for curves in files for series in curves}
    if "epochs" in units and len(units) > 1:
        raise ValueError("Some of these runs count steps and some count epochs. Draw them apart.")
    # Rows that do not state their unit are drawn with the others.
    unstated = "updates" if units - {""} == {"updates"} else "steps"
    if len(sources) == 1 and not labels and not _is_list(sources[0]):
        by_name = {name: _pooled([curves], unstated) for name, curves in read[0][0].items()}
        if list(by_name) == [""] and statistic == "mean":  # Unnamed runs may not be comparable.
            return _layers_together(by_name[""], "", None)
        groups = [(name or "unnamed", curves) for name, curves in by_name.items()]
    else:
        parts = [[x for by_name in group for x in by_name.values()] for group in read]
        pooled = [_pooled(part, unstated) for part in parts]
        groups = list(zip(labels or [""] * len(read), pooled, strict=True))
    groups = [(_name(label, max(map(len, curves.values()))), curves) for label, curves in groups]
    if len(groups) > 1:
        return _layers_apart(groups, statistic)
    [(name, curves)] = groups
    return _layers_together(curves, name, statistic)


def returns(
    *sources: Any,
    labels: Sequence[str] | None = None,
    key: str = "episode_return",
    statistic: str = "mean",
) -> Any:
    """Draws a learning curve, averaged over seeds.

    An epoch in which no episode ended gives no point. The line joins the points on either side.

    Args:
        *sources: One run each: a `History`, or the file of a `keras.callbacks.CSVLogger`. To
            compare several agents, pass a list of runs for each.
        labels: A name for each list.
        key: The log to draw, such as `"val_episode_return"`.
        statistic: `"mean"` draws the mean over runs, in a band from the lowest to the highest.
            `"iqm"` draws the interquartile mean in its 95% interval, as in `kn.stats.compare`.

    Returns:
        A matplotlib `Figure`.
    """
    checks.choice("statistic", statistic, list(_STATISTICS))
    groups = [[return_curve(source, key) for source in group] for group in _groups(sources, labels)]
    if any(len({unit for _, unit in group}) > 1 for group in groups):
        raise ValueError(
            "Some of these runs count environment steps and some count updates, so they cannot be "
            "averaged. Pass each kind in a list of its own."
        )
    units = sorted({unit for group in groups for _, unit in group})
    figure, [axes] = _figure([" or ".join(units)], key.replace("_", " "))
    lines = []
    for index, group in enumerate(groups):
        curves = [curve for curve, _ in group]
        name = _name(labels[index] if labels else "", len(curves))
        lines.append(_draw(axes, curves, statistic, f"C{index}", name))
    _legend(figure, lines, statistic)
    return figure


def _is_list(source: Any) -> bool:
    return isinstance(source, list | tuple)


def _groups(sources: Sequence[Any], labels: Sequence[str] | None) -> Sequence[Sequence[Any]]:
    """Bare sources are one group, unless there is a list among them or a label for each."""
    apart = any(map(_is_list, sources)) or (labels is not None and len(labels) > 1)
    groups = [x if _is_list(x) else [x] for x in sources] if apart else [sources]
    if not all(groups) or (labels is not None and len(labels) != len(groups)):
        raise ValueError("Pass at least one run in each list, and one label for each list.")
    return groups


def _name(label: str, runs: int) -> str:
    count = f"{runs} run{'s' * (runs > 1)}"
    return count if label == "" else f"{label} ({count})"


def _pooled(parts: list[SigmaCurves], unstated_unit: str) -> SigmaCurves:
    pooled: SigmaCurves = {}
    for part in parts:
        for series, runs in part.items():
            key = Series(series.unit or unstated_unit, series.network, series.layer)
            pooled.setdefault(key, []).extend(runs)
    return pooled


def _layers_together(curves: SigmaCurves, title: str, statistic: str | None) -> Any:
    units = list(dict.fromkeys(series.unit for series in curves))
    layers = list(dict.fromkeys(series.layer for series in curves))
    figure, panels = _figure(units, "mean |sigma|")
    shown = {}
    for (unit, network, layer), runs in curves.items():
        axes = panels[units.index(unit)]
        color = f"C{layers.index(layer)}"
        label = f"{layer} ({network})"
        shown[label] = _draw(axes, runs, statistic, color, label, dashed=network == "target")
    for axes in panels:
        _finish_sigma(axes, title)
    _legend(figure, list(shown.values()), statistic)
    return figure


def _layers_apart(groups: list[tuple[str, SigmaCurves]], statistic: str) -> Any:
    every = [series for _, curves in groups for series in curves]
    places = list(dict.fromkeys((series.unit, series.layer) for series in every))
    figure, panels = _figure([unit for unit, _ in places], "mean |sigma|")
    shown: dict[int, Any] = {}
    for index, (name, curves) in enumerate(groups):
        for (unit, network, layer), runs in curves.items():
            axes = panels[places.index((unit, layer))]
            line = _draw(axes, runs, statistic, f"C{index}", name, dashed=network == "target")
            shown.setdefault(index, line)
    for (_, layer), axes in zip(places, panels, strict=True):
        _finish_sigma(axes, layer)
    lines = list(shown.values())
    if any(series.network == "target" for series in every):
        lines.append(_legend_entry("target network", linestyle="--"))
    _legend(figure, lines, statistic)
    return figure


def _legend_entry(label: str, **style: str | float) -> Any:
    line = checks.import_extra("matplotlib.lines", "plot").Line2D
    return line([], [], color="gray", label=label, **style)


def _finish_sigma(axes: Any, title: str) -> None:
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.update_datalim([(0, 0)], updatex=False)  # So the top margin is based on the full axis.
    axes.set_ylim(bottom=0)


def _draw(
    axes: Any,
    runs: list[Curve],
    statistic: str | None,
    color: str,
    label: str,
    dashed: bool = False,
) -> Any:
    """Draws the runs' statistic, or each run if that is `None`, and returns the line."""
    style = "--" if dashed else "-"
    if statistic is None or len(runs) == 1:
        # A gap keeps the end of one run from joining the start of the next.
        gap = np.full((2, 1), np.nan)
        steps, middle = np.hstack([part for run in runs for part in (gap, run)][1:])
    else:
        steps = np.unique(np.concatenate([x for x, _ in runs]))
        # A run counts only over the steps that it has.
        table = np.array([np.interp(steps, *run, np.nan, np.nan) for run in runs])
        middle, low, high = np.transpose([_summary(column, statistic) for column in table.T])
        if not dashed:  # A target's band would overlap the online network's.
            axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
        has_all_runs = np.isfinite(table).all(axis=0)
        if not has_all_runs.all():
            # Runs that stop early are often the best ones, so the rest do not stand for the group.
            axes.plot(steps, middle, linestyle=style, color=color, alpha=0.35, label=_FEWER_RUNS)
            middle = np.where(has_all_runs, middle, np.nan)
    # A point with no neighbour has no line, so it gets a marker.
    is_drawn = np.pad(np.isfinite(middle), 1)
    is_alone = is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]
    [line] = axes.plot(steps, middle, linestyle=style, color=color)
    if is_alone.any():
        line.set(marker=".", markevery=is_alone.tolist())
    line.set_label(label)
    return line


def _summary(values: np.ndarray, statistic: str) -> tuple[float, float, float]:
    """Returns the line and the two edges of the band, at one step."""
    values = values[np.isfinite(values)]
    if not len(values):
        return math.nan, math.nan, math.nan
    if statistic == "mean":
        return values.mean(), values.min(), values.max()
    result = stats.compare({"": values})
    return result.iqm[""], *result.interval[""]


def _figure(x_labels: list[str], y_label: str) -> tuple[Any, list[Any]]:
    """Makes a panel for each label. Those with the same label share their x-axis."""
    panels = len(x_labels)
    columns = math.ceil(panels / 4)
    rows = math.ceil(panels / columns)
    size = 3 + 4.5 * columns, max(4, 2.2 * rows)
    figure = checks.import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    first_with: dict[str, Any] = {}
    for index, x_label in enumerate(x_labels):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first_with.get(x_label))
        first_with.setdefault(x_label, axes)
        is_labelled = index >= panels - columns or len(set(x_labels)) > 1
        axes.set(xlabel=x_label if is_labelled else "", ylabel=y_label)
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.locator_params("x", nbins=6)
        axes.grid(alpha=0.3)
    return figure, figure.axes


def _legend(figure: Any, lines: Sequence[Any], statistic: str | None) -> None:
    """Puts the legend beside the top right panel. Its title says what the bands are."""
    has_bands = any(axes.collections for axes in figure.axes)
    if any(line.get_label() == _FEWER_RUNS for axes in figure.axes for line in axes.lines):
        lines = [*lines, _legend_entry(_FEWER_RUNS, alpha=0.35)]
    corner = figure.axes[figure.axes[0].get_gridspec().ncols - 1]
    legend = corner.legend(
        lines,
        [line.get_label() for line in lines],
        title=_STATISTICS[statistic] if statistic and has_bands else None,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # Do not parse `$` in a label as math.
