"""The columns of a sigma log, and what a table of its rows must offer."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, Protocol

from keras_noisy.callbacks._runs import CurveEnd, digest

STATISTICS = ("mean_abs", "mean", "std", "min", "max")
COLUMNS = (
    "step",
    "timestamp",
    "network",
    "layer",
    "variable",
    *STATISTICS,
    "run",
    "run_id",
    "fit_id",
    "unit",
)

#: A value for each column.
Row = dict[str, Any]


class Table(Protocol):
    """The rows that have one name in the column `run`."""

    def prepare(self) -> None:
        """Makes the table ready for more rows. Raises if it cannot be written."""

    def transaction(self, taken_over: str | None) -> contextlib.AbstractContextManager[None]:
        """Keeps others from appending, at least to the curve `taken_over`, within the block."""

    def ends(self, run_id: str | None) -> dict[str, CurveEnd]:
        """Returns the end of that curve, or of every curve, by id. Needs a transaction."""

    def append(self, rows: list[Row]) -> None:
        """Needs a transaction."""

    def close(self) -> None:
        """Releases what stays open between epochs."""


def curve_end(rows: list[Row]) -> CurveEnd:
    """Describes the rows of a curve's last step."""
    last = rows[-1]
    return CurveEnd(
        run_id=last["run_id"],
        fit_id=last["fit_id"],
        unit=last["unit"],
        step=last["step"],
        fingerprint=sigma_fingerprint(rows),
    )


def sigma_fingerprint(rows: Iterable[Row]) -> str:
    """Ignores the order of the rows, and values that SQL stores as NULL."""
    values = [row["mean_abs"] for row in rows]
    finite = sorted(float(x) for x in values if x is not None and math.isfinite(x))
    return digest(repr(finite).encode())
