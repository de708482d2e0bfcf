"""Reads curves of sigma and of returns from a `History` or a CSV log."""

import os
from typing import Any, NamedTuple

import numpy as np

from keras_noisy._common.csv_log import Log, read_log, with_guard, without_guard

#: Steps and their values.
Curve = tuple[np.ndarray, np.ndarray]


class Series(NamedTuple):
    """What a curve of sigma shows.

    Attributes:
        unit: What its x-axis counts. It is empty for the rows of 0.1.0 and 0.2.0, which do not say.
    """

    unit: str
    network: str
    layer: str


#: For each series, a curve for each run.
SigmaCurves = dict[Series, list[Curve]]

# Only `fit_offline` and Imitation have these logs, and their `step` counts updates.
_LOGS_BY_UPDATE = frozenset({"updates_per_second", "train_seconds"})


def sigma_curves(source: Any) -> dict[str, SigmaCurves]:
    """Returns the curves by run name, which may be empty."""
    if isinstance(source, str | os.PathLike):
        log = read_log(source, lambda name: name == "mean_abs" or name.startswith("sigma/"))
        if "mean_abs" in log.names:
            return _logged_curves(log)
        names = log.names
        history = {without_guard(x): log.numbers(x) for x in names if x.startswith("sigma/")}
        history |= {"step": log.steps()} if "step" in names else {}
    else:
        history = _history(source)
        names = list(history)
    unit = "steps" if _LOGS_BY_UPDATE.isdisjoint(names) else "updates"
    if "step" not in history:
        unit = "epochs"
    curves = {}
    for name, values in history.items():
        if name.startswith("sigma/"):
            _, network, layer = name.split("/", 2)
            steps = history.get("step", np.arange(len(values)) + 1)
            runs = _without_ids(np.array(steps, float), np.array(values, float))
            curves[Series(unit, network, layer)] = runs
    if not curves:
        raise ValueError(
            "This History has no sigma. It needs a network with noisy layers, as from "
            "`noisy=True`, and `kn.callbacks.SigmaLogger()` in `fit`. If that logger had a "
            "destination, pass the destination here."
        )
    return {"": curves}


def return_curve(source: Any, key: str) -> tuple[Curve, str]:
    """Returns the curve of the log `key`, and the unit of its x-axis."""
    if isinstance(source, str | os.PathLike):
        log = read_log(source, lambda name: without_guard(name) == key)
        names = log.names
        steps = log.steps()
        values = log.numbers(key if key in names else with_guard(key))
    else:
        history = _history(source)
        names = list(history)
        if not {"step", key} <= history.keys():
            raise ValueError(f"Expected the logs 'step' and {key!r}. Received: {names}")
        steps, values = (np.array(history[name], float) for name in ("step", key))
    if len(np.unique(steps)) < len(steps):
        raise ValueError(f"{source} has a step twice, so it holds several runs. Give one for each.")
    # An epoch in which nothing was measured has NaN, and gives no point.
    order = [index for index in np.argsort(steps) if np.isfinite(values[index])]
    if not order:
        raise ValueError(f"{source} has no value of {key!r}: no epoch measured one.")
    unit = "environment steps" if _LOGS_BY_UPDATE.isdisjoint(names) else "updates"
    return (steps[order], values[order]), unit


def _history(source: Any) -> dict[str, Any]:
    history = getattr(source, "history", source)
    if not isinstance(history, dict):
        raise TypeError(f"Expected a History or the path of a CSV log. Received: {source!r}")
    return history


def _logged_curves(log: Log) -> dict[str, SigmaCurves]:
    steps = log.steps()
    values = log.numbers("mean_abs")
    columns = [log.optional_text(name) for name in ("run", "run_id", "unit")]
    columns += [log.text(name) for name in ("network", "layer", "variable")]
    rows: dict[tuple[str, str, Series], list[int]] = {}
    for index, cells in enumerate(zip(*columns, strict=True)):
        name, run_id, unit, network, layer, variable = cells
        if variable == "kernel":
            series = Series(unit, network, without_guard(layer))
            rows.setdefault((without_guard(name), run_id, series), []).append(index)
    if not rows:
        raise ValueError("This sigma log has no row whose `variable` is 'kernel'.")
    found: dict[str, SigmaCurves] = {}
    for (name, run_id, series), chosen in rows.items():
        runs = found.setdefault(name, {}).setdefault(series, [])
        if run_id:
            ordered, first = np.unique(steps[chosen], return_index=True)
            runs.append((ordered, values[chosen][first]))
        else:
            runs += _without_ids(steps[chosen], values[chosen])
    return found


def _without_ids(steps: np.ndarray, values: np.ndarray) -> list[Curve]:
    """Splits rows that have no run id, as those of 0.2.0, wherever the step count restarts."""
    if len(np.unique(steps)) == len(steps) and (np.diff(steps) < 0).sum() != 1:
        return [(np.sort(steps), values[np.argsort(steps)])]  # One run, possibly out of order.
    restarts = np.flatnonzero(np.diff(steps) <= 0) + 1
    return list(zip(np.split(steps, restarts), np.split(values, restarts), strict=True))
