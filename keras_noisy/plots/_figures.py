"""Groups the runs that a user passes, and chooses the panels of each figure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from keras_noisy._common import checks
from keras_noisy.plots._curves import (
    Series,
    SigmaCurves,
    Source,
    return_curve,
    sigma_curves,
    without_copied_targets,
)
from keras_noisy.plots._drawing import STATISTICS, add_legend, draw, legend_entry, new_figure
from keras_noisy.plots._overview import overview_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D


def sigma(
    *sources: Source | Sequence[Source],
    labels: Sequence[str] | None = None,
    statistic: str = "mean",
    overview: bool = False,
) -> Figure:
    """Draws each noisy layer's mean absolute kernel sigma over steps, as the NoisyNet paper does.

    The online network is solid, and the target network dashed, unless it is a mere copy. When
    groups of runs are compared, each layer has a panel, and each group a colour. Steps and updates
    get separate panels.

    Args:
        *sources: Each is the `History` of a `fit` with `SigmaLogger()`, a `CSVLogger`'s file of
            such a `fit`, or the CSV file of a `SigmaLogger`, which stands for all its runs. To
            compare several agents, pass a list for each. One file, with no list and no label, is
            compared by the names of its runs.
        labels: A name for each list.
        statistic: `"mean"` draws the mean over runs, in a band from the lowest to the highest.
            `"iqm"` draws the interquartile mean in its 95% interval, as in `kn.stats.compare`.
        overview: Draws one run as TensorBoard's first screen shows it: the return, the
            disagreement, the action gap beside the noise's spread, each layer's part, and sigma.
            `sources` are then its `History` or `CSVLogger` file, and any file of its sigma.

    Returns:
        A matplotlib `Figure`.
    """
    checks.choice("statistic", statistic, list(STATISTICS))
    if checks.flag("overview", overview):
        run, *others = _groups(sources, labels)
        if others or labels:
            raise ValueError("An overview shows one run, so it takes no groups and no `labels`.")
        return overview_figure(run)
    logs = [[sigma_curves(source) for source in group] for group in _groups(sources, labels)]
    default_unit = _default_unit(log for group in logs for log in group)
    groups = []
    if len(sources) == 1 and not labels and not _is_list(sources[0]):
        [[log]] = logs
        if list(log) == [""] and statistic == "mean":  # Unnamed runs may not be comparable.
            return _layers_together(_pooled([log[""]], default_unit), title="", statistic=None)
        for name, curves in log.items():
            groups.append(_named(name or "unnamed", _pooled([curves], default_unit)))
    else:
        for label, group in zip(labels or [""] * len(logs), logs, strict=True):
            runs = [curves for log in group for curves in log.values()]
            groups.append(_named(label, _pooled(runs, default_unit)))
    if len(groups) > 1:
        return _layers_apart(groups, statistic)
    [(name, curves)] = groups
    return _layers_together(curves, title=name, statistic=statistic)


def returns(
    *sources: Source | Sequence[Source],
    labels: Sequence[str] | None = None,
    key: str = "episode_return",
    statistic: str = "mean",
) -> Figure:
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
    checks.choice("statistic", statistic, list(STATISTICS))
    groups = [[return_curve(source, key) for source in group] for group in _groups(sources, labels)]
    if any(len({unit for _, unit in group}) > 1 for group in groups):
        raise ValueError(
            "Some of these runs count environment steps and some count updates, so they cannot be "
            "averaged. Pass each kind in a list of its own."
        )
    units = sorted({unit for group in groups for _, unit in group})
    figure = new_figure([" or ".join(units)], key.replace("_", " "))
    [axes] = figure.axes
    lines = []
    for index, group in enumerate(groups):
        curves = [curve for curve, _ in group]
        name = _name(labels[index] if labels else "", len(curves))
        lines.append(draw(axes, curves, statistic=statistic, color=f"C{index}", label=name))
    add_legend(figure, lines, statistic)
    return figure


def _is_list(source: object) -> bool:
    return isinstance(source, list | tuple)


def _groups(
    sources: Sequence[Source | Sequence[Source]], labels: Sequence[str] | None
) -> list[list[Source]]:
    """Bare sources are one group, unless there is a list among them or a label for each."""
    groups = [list(x) if isinstance(x, list | tuple) else [x] for x in sources]
    has_several_labels = labels is not None and len(labels) > 1
    if not (has_several_labels or any(map(_is_list, sources))):
        groups = [[source for [source] in groups]]
    if not all(groups) or (labels is not None and len(labels) != len(groups)):
        raise ValueError("Pass at least one run in each list, and one label for each list.")
    return groups


def _default_unit(logs: Iterable[dict[str, SigmaCurves]]) -> str:
    """Returns the unit for rows that state none, so that they are drawn with the others."""
    units = {series.unit for log in logs for curves in log.values() for series in curves}
    if "epochs" in units and len(units) > 1:
        raise ValueError("Some of these runs count steps and some count epochs. Draw them apart.")
    return "updates" if units - {""} == {"updates"} else "steps"


def _name(label: str, runs: int) -> str:
    count = "1 run" if runs == 1 else f"{runs} runs"
    if label == "":
        return count
    return f"{label} ({count})"


def _named(label: str, curves: SigmaCurves) -> tuple[str, SigmaCurves]:
    runs = max(map(len, curves.values()))
    return _name(label, runs), curves


def _pooled(parts: list[SigmaCurves], default_unit: str) -> SigmaCurves:
    pooled: SigmaCurves = {}
    for part in parts:
        for series, runs in part.items():
            key = Series(series.unit or default_unit, series.network, series.layer)
            pooled.setdefault(key, []).extend(runs)
    return without_copied_targets(pooled)


def _layers_together(curves: SigmaCurves, title: str, statistic: str | None) -> Figure:
    """Gives each unit a panel, and each layer a colour."""
    units = list(dict.fromkeys(series.unit for series in curves))
    layers = list(dict.fromkeys(series.layer for series in curves))
    figure = new_figure(units, "mean |sigma|")
    lines = {}
    for series, runs in curves.items():
        label = f"{series.layer} ({series.network})"
        lines[label] = draw(
            figure.axes[units.index(series.unit)],
            runs,
            statistic=statistic,
            color=f"C{layers.index(series.layer)}",
            label=label,
            style=_style(series),
        )
    for axes in figure.axes:
        _finish_sigma(axes, title)
    add_legend(figure, list(lines.values()), statistic)
    return figure


def _layers_apart(groups: list[tuple[str, SigmaCurves]], statistic: str) -> Figure:
    """Gives each layer a panel for each unit, and each group a colour."""
    all_series = [series for _, curves in groups for series in curves]
    panels = list(dict.fromkeys((series.unit, series.layer) for series in all_series))
    figure = new_figure([unit for unit, _ in panels], "mean |sigma|")
    first_lines: dict[int, Line2D] = {}
    for index, (name, curves) in enumerate(groups):
        for series, runs in curves.items():
            line = draw(
                figure.axes[panels.index((series.unit, series.layer))],
                runs,
                statistic=statistic,
                color=f"C{index}",
                label=name,
                style=_style(series),
            )
            first_lines.setdefault(index, line)
    for (_, layer), axes in zip(panels, figure.axes, strict=True):
        _finish_sigma(axes, layer)
    lines = list(first_lines.values())
    if any(series.network == "target" for series in all_series):
        lines.append(legend_entry("target network", linestyle="--"))
    add_legend(figure, lines, statistic)
    return figure


def _style(series: Series) -> str:
    return "--" if series.network == "target" else "-"


def _finish_sigma(axes: Axes, title: str) -> None:
    axes.set_title(title, parse_math=False, fontsize="medium")
    axes.update_datalim([(0, 0)], updatex=False)  # The top margin is a share of the whole axis.
    axes.set_ylim(bottom=0)
