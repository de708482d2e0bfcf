"""Figures of sigma and of returns, from a `History` or a CSV log. They need the `plot` extra."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.csv_log import read_log, without_guard

__all__ = ["returns", "sigma"]

_Curve = tuple[np.ndarray, np.ndarray]


def sigma(source: Any) -> Any:
    """Draws each noisy layer's mean absolute kernel sigma over steps, as the NoisyNet paper does.

    The online network is solid, and the target network dashed.

    Args:
        source: The `History` of a `fit` with `SigmaLogger()`, or the CSV file of a `SigmaLogger`.
            A `CSVLogger`'s file of such a `fit` works too.

    Returns:
        A matplotlib `Figure`.
    """
    curves, x_label = _sigma_curves(source)
    figure, axes = _figure(x_label, "mean |sigma|")
    layers = list(dict.fromkeys(layer for _, layer in curves))
    for (network, layer), curve in curves.items():
        style = "--" if network == "target" else "-"
        color, marker = f"C{layers.index(layer)}", "." if len(curve[0]) < 3 else ""
        axes.plot(*_broken_at_restarts(*curve), style, color=color, marker=marker)
    axes.set_ylim(bottom=0)
    _legend(axes, [f"{layer} ({network})" for network, layer in curves])
    return figure


def returns(*sources: Any, labels: Sequence[str] | None = None, key: str = "episode_return") -> Any:
    """Draws a learning curve: the mean over seeds, in a band from the lowest to the highest.

    Args:
        *sources: One run each: a `History`, or the file of a `keras.callbacks.CSVLogger`. To
            compare several agents, pass a list of runs for each.
        labels: A name for each list.
        key: The log to draw, such as `"val_episode_return"`.

    Returns:
        A matplotlib `Figure`.
    """
    is_group = [isinstance(source, list | tuple) for source in sources]
    groups = [s if many else [s] for s, many in zip(sources, is_group, strict=True)]
    groups = groups if any(is_group) else [sources]
    if not all(groups) or (labels is not None and len(labels) != len(groups)):
        raise ValueError("Pass at least one run in each list, and one label for each list.")
    figure, axes = _figure("environment steps", key.replace("_", " "))
    names = []
    for index, group in enumerate(groups):
        curves = [_return_curve(source, key) for source in group]
        steps = np.unique(np.concatenate([x for x, _ in curves]))
        # A run counts only over the steps that it has.
        table = np.array([np.interp(steps, *curve, np.nan, np.nan) for curve in curves])
        color, marker = f"C{index}", "." if len(steps) < 3 else ""
        axes.plot(steps, np.nanmean(table, 0), color=color, marker=marker)
        if len(curves) > 1:
            band = np.nanmin(table, 0), np.nanmax(table, 0)
            axes.fill_between(steps, *band, color=color, alpha=0.2, linewidth=0)
        count = f"{len(curves)} run{'s' * (len(curves) > 1)}"
        names.append(f"{labels[index]} ({count})" if labels else count)
    _legend(axes, names)
    return figure


def _figure(x_label: str, y_label: str) -> tuple[Any, Any]:
    figure = checks.import_extra("matplotlib.figure", "plot").Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.grid(alpha=0.3)
    return figure, axes


def _legend(axes: Any, labels: list[str]) -> None:
    lines = axes.lines
    for line, label in zip(lines, labels, strict=True):
        line.set_label(label)
    legend = axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A layer's name is no formula.


def _history(source: Any) -> dict[str, Any]:
    history = getattr(source, "history", source)
    if not isinstance(history, dict):
        raise TypeError(f"Expected a History or the path of a CSV log. Received: {source!r}")
    return history


def _sigma_curves(source: Any) -> tuple[dict[tuple[str, str], _Curve], str]:
    if isinstance(source, str | os.PathLike):
        log = read_log(Path(source), lambda name: name == "mean_abs" or name.startswith("sigma/"))
        if "mean_abs" in log.names:
            networks, layers = log.text("network"), map(without_guard, log.text("layer"))
            keys = list(zip(networks, layers, strict=True))
            kernels = np.array(log.text("variable")) == "kernel"
            steps, values = log.steps(), log.numbers("mean_abs")
            rows = {key: kernels & [key == other for other in keys] for key in dict.fromkeys(keys)}
            return {key: (steps[chosen], values[chosen]) for key, chosen in rows.items()}, "steps"
        history = {name: log.numbers(name) for name in log.names if name.startswith("sigma/")}
        history |= {"step": log.steps()} if "step" in log.names else {}
    else:
        history = _history(source)
    curves = {}
    for name, values in history.items():
        if name.startswith("sigma/"):
            _, network, layer = name.split("/", 2)
            steps = history.get("step", np.arange(len(values)) + 1)
            curves[network, layer] = np.array(steps, float), np.array(values, float)
    if not curves:
        raise ValueError("This History has no sigma. Pass `kn.callbacks.SigmaLogger()` to `fit`.")
    return curves, "steps" if "step" in history else "epochs"


def _return_curve(source: Any, key: str) -> _Curve:
    if isinstance(source, str | os.PathLike):
        log = read_log(Path(source), key.__eq__)
        steps, values = log.steps(), log.numbers(key)
    else:
        history = _history(source)
        if not {"step", key} <= history.keys():
            raise ValueError(f"Expected the logs 'step' and {key!r}. Received: {list(history)}")
        steps, values = (np.array(history[name], float) for name in ("step", key))
    if len(np.unique(steps)) < len(steps):
        raise ValueError(f"{source} has a step twice, so it holds several runs. Give one for each.")
    order = [index for index in np.argsort(steps) if np.isfinite(values[index])]
    if not order:
        raise ValueError(f"{source} has no value of {key!r}: no episode had ended.")
    return steps[order], values[order]


def _broken_at_restarts(steps: np.ndarray, values: np.ndarray) -> _Curve:
    """A file may hold several runs: a gap keeps the end of one from joining the next's start."""
    if len(np.unique(steps)) == len(steps) and (np.diff(steps) < 0).sum() != 1:
        return np.sort(steps), values[np.argsort(steps)]  # One run, perhaps sorted otherwise.
    restarts = np.flatnonzero(np.diff(steps) <= 0) + 1
    return np.insert(steps, restarts, np.nan), np.insert(values, restarts, np.nan)
