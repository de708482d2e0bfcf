"""Reads curves of sigma and of returns from a `History` or a CSV log."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_noisy._common.csv_log import with_guard, without_guard
from keras_noisy._common.paths import PathLike
from keras_noisy.plots._table import Table, read_table
from keras_noisy.saving import runs_without_ids

#: The logs of a run: its `History`, the dict in that, or a CSV file.
Source: TypeAlias = keras.callbacks.History | dict[str, Any] | PathLike
#: Steps and their values.
Curve = tuple[np.ndarray, np.ndarray]


class Series(NamedTuple):
    """What a curve of sigma shows.

    Attributes:
        unit: What its x-axis counts. It is empty if the log does not say.
    """

    unit: str
    network: str
    layer: str


#: For each series, a curve for each run.
SigmaCurves = dict[Series, list[Curve]]

# Only `fit_offline` and Imitation have these logs, and their `step` counts updates.
_LOGS_BY_UPDATE = frozenset({"updates_per_second", "train_seconds"})


def sigma_curves(source: Source) -> dict[str, SigmaCurves]:
    """Returns the curves by run name, which may be empty."""
    if not isinstance(source, str | os.PathLike):
        history = _history(source)
        return {"": _sigma_in_history(history, names=history)}
    table = read_table(source, lambda name: name == "mean_abs" or name.startswith("sigma/"))
    if "mean_abs" in table.names:
        return _sigma_in_rows(table)
    columns = [name for name in table.names if name.startswith("sigma/")]
    history = {without_guard(name): table.numbers(name) for name in columns}
    if "step" in table.names:
        history["step"] = table.steps()
    return {"": _sigma_in_history(history, names=table.names)}


def return_curve(source: Source, key: str) -> tuple[Curve, str]:
    """Returns the curve of the log `key`, and the unit of its x-axis."""
    if isinstance(source, str | os.PathLike):
        table = read_table(source, lambda name: without_guard(name) == key)
        names = table.names
        steps = table.steps()
        values = table.numbers(key if key in names else with_guard(key))
    else:
        history = _history(source)
        names = list(history)
        if "step" not in history or key not in history:
            raise ValueError(f"Expected the logs 'step' and {key!r}. Received: {names}")
        steps = np.array(history["step"], float)
        values = np.array(history[key], float)
    if len(np.unique(steps)) < len(steps):
        raise ValueError(f"{source} has a step twice, so it holds several runs. Give one for each.")
    # An epoch in which nothing was measured has NaN, and gives no point.
    order = [index for index in np.argsort(steps) if np.isfinite(values[index])]
    if not order:
        raise ValueError(f"{source} has no value of {key!r}: no epoch measured one.")
    return (steps[order], values[order]), _unit_of(names)


def log_curves(
    source: Source, is_wanted: Callable[[str], bool]
) -> tuple[dict[str, Curve], str, bool]:
    """Returns each wanted log that has a value, their unit, and whether the source has sigma."""
    logs: dict[str, Any] = {}
    if isinstance(source, str | os.PathLike):
        table = read_table(source, lambda name: name == "mean_abs" or is_wanted(name))
        names = table.names
        logs["step"] = table.steps()
        logs |= {without_guard(name): table.numbers(name) for name in names if is_wanted(name)}
    else:
        logs = _history(source)
        names = list(logs)
    curves = {}
    for key in filter(is_wanted, logs):
        if np.isfinite(np.array(logs[key], float)).any():
            curves[key], _ = return_curve(logs, key)
    has_sigma = any(name == "mean_abs" or name.startswith("sigma/") for name in names)
    return curves, _unit_of(names) if curves else "", has_sigma


def without_copied_targets(curves: SigmaCurves) -> SigmaCurves:
    """Leaves out a target that was copied before each point, and so has the online curve."""

    def is_copy(series: Series) -> bool:
        online = curves.get(series._replace(network="online"), [])
        own = curves[series]
        return len(online) == len(own) and all(map(np.array_equal, online, own))

    return {
        series: runs
        for series, runs in curves.items()
        if series.network != "target" or not is_copy(series)
    }


def _unit_of(names: Iterable[str]) -> str:
    return "environment steps" if _LOGS_BY_UPDATE.isdisjoint(names) else "updates"


def _history(source: Source) -> dict[str, Any]:
    history = getattr(source, "history", source)
    if not isinstance(history, dict):
        raise TypeError(f"Expected a History or the path of a CSV log. Received: {source!r}")
    return history


def _sigma_in_history(history: dict[str, Any], names: Iterable[str]) -> SigmaCurves:
    """Reads the logs `sigma/NETWORK/LAYER`. The `names` of all the run's logs tell the unit."""
    if "step" not in history:
        unit = "epochs"
    elif _LOGS_BY_UPDATE.isdisjoint(names):
        unit = "steps"
    else:
        unit = "updates"
    curves = {}
    for name, values in history.items():
        if name.startswith("sigma/"):
            _, network, layer = name.split("/", 2)
            steps = history.get("step", np.arange(len(values)) + 1)
            runs = runs_without_ids(np.array(steps, float), np.array(values, float))
            curves[Series(unit, network, layer)] = runs
    if not curves:
        raise ValueError(
            "This History has no sigma. It needs a network with noisy layers, as from "
            "`noisy=True`, and `kn.callbacks.SigmaLogger()` in `fit`. If that logger had a "
            "destination, pass the destination here."
        )
    return curves


def _sigma_in_rows(table: Table) -> dict[str, SigmaCurves]:
    """Reads the file of a `SigmaLogger`."""
    steps = table.steps()
    values = table.numbers("mean_abs")
    run_names = table.optional_text("run")
    run_ids = table.optional_text("run_id")
    units = table.optional_text("unit")
    networks = table.text("network")
    layers = table.text("layer")
    rows_by_curve: dict[tuple[str, str, Series], list[int]] = {}
    for row, variable in enumerate(table.text("variable")):
        if variable == "kernel":
            series = Series(units[row], networks[row], without_guard(layers[row]))
            key = (without_guard(run_names[row]), run_ids[row], series)
            rows_by_curve.setdefault(key, []).append(row)
    if not rows_by_curve:
        raise ValueError("This sigma log has no row whose `variable` is 'kernel'.")

    found: dict[str, SigmaCurves] = {}
    for (name, run_id, series), rows in rows_by_curve.items():
        runs = found.setdefault(name, {}).setdefault(series, [])
        if run_id:
            ordered_steps, first = np.unique(steps[rows], return_index=True)
            runs.append((ordered_steps, values[rows][first]))
        else:
            runs += runs_without_ids(steps[rows], values[rows])
    return found
