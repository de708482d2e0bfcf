"""Compares the scores of several agents over seeds and tasks (Agarwal et al., 2021)."""

import dataclasses
import itertools
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from keras_noisy._common import checks

__all__ = ["Comparison", "compare"]

_RESAMPLES = 10_000
_SCORES_AT_ONCE = 1_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a table.

    Attributes:
        runs: The number of runs of each name.
        iqm: The interquartile mean of each name: the mean of its scores, less the highest and
            the lowest quarter.
        interval: The 95% interval of that, as `(low, high)`. Both are NaN if there is one run.
        improvement: Under `[a, b]`, the probability that a run of `a` scores more than a run of
            `b` on a random task. A tie counts as half.
    """

    runs: dict[str, int]
    iqm: dict[str, float]
    interval: dict[str, tuple[float, float]]
    improvement: dict[tuple[str, str], float]

    def __repr__(self) -> str:
        rivals = list(self.iqm) if self.improvement else []
        header = ["", "runs", "IQM", "95% interval", *(f"P(> {rival})" for rival in rivals)]
        rows = [header, *(self._row(name, rivals) for name in self.runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for name, *cells in rows:
            aligned = map(str.rjust, cells, widths[1:])
            lines.append("  ".join([name.ljust(widths[0]), *aligned]))
        return "\n".join(lines)

    def _row(self, name: str, rivals: list[str]) -> list[str]:
        interval = "unknown"
        if self.runs[name] > 1:
            interval = " to ".join(map(_number, self.interval[name]))
        row = [str(name), str(self.runs[name]), _number(self.iqm[name]), interval]
        for rival in rivals:
            row.append("-" if rival == name else f"{self.improvement[name, rival]:.2f}")
        return row


def compare(scores: Mapping[str, ArrayLike], seed: int = 0) -> Comparison:
    """Returns each interquartile mean with its interval, and how often one beats another.

    The interval is a stratified bootstrap: runs are resampled within each task, 10,000 times,
    and the 2.5th and 97.5th percentiles are taken. With few runs it is too narrow.

    Args:
        scores: For each name, an array of shape `(runs,)` or `(runs, tasks)`. Higher is better.
            The tasks must be the same, in the same order, and on one scale. The number of runs
            may differ.
        seed: Seeds the bootstrap.

    Examples:
        >>> result = kn.stats.compare({"noisy": [3, 5, 7, 90], "plain": [1, 2, 4, 5]})
        >>> result.iqm["noisy"], result.improvement["noisy", "plain"]
        (6.0, 0.84375)
    """
    if not isinstance(scores, Mapping) or not scores:
        raise ValueError(
            "`scores` must be a dict of names and their scores, such as "
            f"{{'noisy': [3, 5], 'plain': [1, 2]}}. Received: {scores!r}"
        )
    seed = checks.integer("seed", seed, 0)
    tables = {name: _table(name, values) for name, values in scores.items()}
    if len({table.shape[1] for table in tables.values()}) > 1:
        shapes = {name: table.shape for name, table in tables.items()}
        raise ValueError(
            "All scores must have the same number of tasks, with a row for each run and a column "
            f"for each task. Received the shapes {shapes}."
        )
    return Comparison(
        runs={name: len(table) for name, table in tables.items()},
        iqm={name: float(_iqm(table.ravel())) for name, table in tables.items()},
        interval={name: _interval(table, seed) for name, table in tables.items()},
        improvement={
            (a, b): _improvement(tables[a], tables[b]) for a, b in itertools.permutations(tables, 2)
        },
    )


def _table(name: str, values: ArrayLike) -> np.ndarray:
    """Returns one name's scores as `(runs, tasks)`."""
    expected = f"The scores of {name!r} must be numbers of shape (runs,) or (runs, tasks)"
    try:
        table = np.asarray(values, float)
    except (TypeError, ValueError):
        raise ValueError(
            f"{expected}, with every task in every run. Received: {values!r}"
        ) from None
    if table.ndim not in (1, 2) or not table.size:
        raise ValueError(f"{expected}, with at least one score. Received the shape {table.shape}.")
    if not np.isfinite(table).all():
        where = np.argwhere(~np.isfinite(table))[0].tolist()
        raise ValueError(
            f"The scores of {name!r} must be finite. Received {table[tuple(where)]} at {where}. "
            "Give a failed run the lowest score of its task: leaving it out flatters the rest."
        )
    return table.reshape(len(table), -1)


def _iqm(scores: np.ndarray) -> np.ndarray:
    """Returns the IQM over the last axis. Trimming rounds down, so up to three scores all count."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def _interval(table: np.ndarray, seed: int) -> tuple[float, float]:
    runs, tasks = table.shape
    if runs == 1:  # Every resample would be the same, which would look like certainty.
        return math.nan, math.nan
    # A generator for each name, so that an interval does not depend on what it is compared with.
    rng = np.random.default_rng(seed)
    means = []
    batch = max(1, _SCORES_AT_ONCE // table.size)
    for done in range(0, _RESAMPLES, batch):
        drawn = rng.integers(runs, size=(min(batch, _RESAMPLES - done), runs, tasks))
        means.append(_iqm(table[drawn, np.arange(tasks)].reshape(len(drawn), -1)))
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5])
    return float(low), float(high)


def _improvement(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.mean(first[:, None] > second) + np.mean(first[:, None] == second) / 2)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def __dir__() -> list[str]:
    return __all__
