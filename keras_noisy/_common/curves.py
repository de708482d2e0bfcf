"""Reads curves of sigma and of returns from a `History` or a CSV log."""

import os
from typing import Any

import numpy as np

from keras_noisy._common.csv_log import Log, read_log, without_guard

#: Steps and their values.
Curve = tuple[np.ndarray, np.ndarray]
#: For each network and layer, a curve for each run.
SigmaCurves = dict[tuple[str, str], list[Curve]]

# Only `fit_offline` and Imitation have these logs, and their `step` counts updates.
_LOGS_BY_UPDATE = frozenset({"updates_per_second", "train_seconds"})


def sigma_curves(source: Any) -> tuple[dict[str, SigmaCurves], str]:
    """Returns the curves by run name (which may be empty), and the unit of the x-axis."""
    if isinstance(source, str | os.PathLike):
        log = read_log(source, lambda name: name == "mean_abs" or name.startswith("sigma/"))
        if "mean_abs" in log.names:
            return _logged_curves(log), "steps"
        history = {name: log.numbers(name) for name in log.names if name.startswith("sigma/")}
        history |= {"step": log.steps()} if "step" in log.names else {}
    else:
        history = _history(source)
    curves = {}
    for name, values in history.items():
        if name.startswith("sigma/"):
            _, network, layer = name.split("/", 2)
            steps = history.get("step", np.arange(len(values)) + 1)
            curves[network, layer] = _runs(np.array(steps, float), np.array(values, float))
    if not curves:
        raise ValueError(
            "This History has no sigma. It needs a network with noisy layers, as from "
            "`noisy=True`, and `kn.callbacks.SigmaLogger()` in `fit`. If that logger had a "
            "destination, pass the destination here."
        )
    return {"": curves}, "steps" if "step" in history else "epochs"


def return_curve(source: Any, key: str) -> tuple[Curve, str]:
    """Returns the curve of the log `key`, and the unit of its x-axis."""
    if isinstance(source, str | os.PathLike):
        log = read_log(source, key.__eq__)
        names, steps, values = log.names, log.steps(), log.numbers(key)
    else:
        history = _history(source)
        names = list(history)
        if not {"step", key} <= history.keys():
            raise ValueError(f"Expected the logs 'step' and {key!r}. Received: {names}")
        steps, values = (np.array(history[name], float) for name in ("step", key))
    if len(np.unique(steps)) < len(steps):
        raise ValueError(f"{source} has a step twice, so it holds several runs. Give one for each.")
    order = [index for index in np.argsort(steps) if np.isfinite(values[index])]
    if not order:
        raise ValueError(f"{source} has no value of {key!r}: no episode had ended.")
    unit = "environment steps" if _LOGS_BY_UPDATE.isdisjoint(names) else "updates"
    return (steps[order], values[order]), unit


def _history(source: Any) -> dict[str, Any]:
    history = getattr(source, "history", source)
    if not isinstance(history, dict):
        raise TypeError(f"Expected a History or the path of a CSV log. Received: {source!r}")
    return history


def _logged_curves(log: Log) -> dict[str, SigmaCurves]:
    steps, values = log.steps(), log.numbers("mean_abs")
    runs = log.text("run") if "run" in log.names else [""] * len(steps)
    cells = zip(runs, *map(log.text, ("network", "layer", "variable")), strict=True)
    rows: dict[tuple[str, str, str], list[int]] = {}
    for index, (run, network, layer, variable) in enumerate(cells):
        if variable == "kernel":
            rows.setdefault((without_guard(run), network, without_guard(layer)), []).append(index)
    if not rows:
        raise ValueError("This sigma log has no row whose `variable` is 'kernel'.")
    found: dict[str, SigmaCurves] = {}
    for (run, network, layer), chosen in rows.items():
        found.setdefault(run, {})[network, layer] = _runs(steps[chosen], values[chosen])
    return found


def _runs(steps: np.ndarray, values: np.ndarray) -> list[Curve]:
    """Splits a curve into runs wherever the step count restarts."""
    if len(np.unique(steps)) == len(steps) and (np.diff(steps) < 0).sum() != 1:
        return [(np.sort(steps), values[np.argsort(steps)])]  # One run, possibly out of order.
    restarts = np.flatnonzero(np.diff(steps) <= 0) + 1
    return list(zip(np.split(steps, restarts), np.split(values, restarts), strict=True))
