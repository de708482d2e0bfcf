"""Sigma in the logs, a CSV file or an SQL table."""

from __future__ import annotations

import contextlib
import datetime
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from keras_noisy._common.paths import PathLike
from keras_noisy.callbacks._runs import Fit
from keras_noisy.callbacks._sigma import Logs, SigmaCallback, run_name
from keras_noisy.callbacks._sigma_csv import CsvTable
from keras_noisy.callbacks._sigma_curve import SigmaCurve
from keras_noisy.callbacks._sigma_rows import Row, Table
from keras_noisy.callbacks._sigma_sql import SqlTable
from keras_noisy.callbacks._watched import Watched
from keras_noisy.layers import layer_sigma_stats
from keras_noisy.runtime import uninterrupted

if TYPE_CHECKING:
    import sqlalchemy

Destination: TypeAlias = "PathLike | sqlalchemy.URL | sqlalchemy.Engine"

# Seconds to wait before each retry at the end of `fit`, when no later epoch can retry.
_LAST_PAUSES = (0, 1, 4)


class SigmaLogger(SigmaCallback[SigmaCurve | None]):
    """Records each noisy layer's sigma after every epoch, of an agent or of a plain model.

    A file or a table also gets the sigma before training. A row has `step, timestamp, network,
    layer, variable, mean_abs, mean, std, min, max, run, run_id, fit_id, unit`. Any number of runs
    may append to one log, and the rows of one `run_id` are one curve, with no step twice. A wrong
    destination fails before the first step. Later, rows that cannot be written are kept for the
    next epoch, with a warning. In your own training loop, call `write`.

    Args:
        destination: `None` adds the mean absolute kernel sigma to the logs and the `History`,
            as `sigma/online/PATH` and `sigma/target/PATH`, and an agent's
            `layer_disagreement/PATH`. A path that ends in `.csv` is a file.
            An SQLAlchemy URL or engine gets a table `sigma`, and needs the `sql` extra.
        run: A name or a number for the column `run`, which labels this run in plots.
            `None` leaves it empty.

    Examples:
        >>> callbacks = [kn.callbacks.SigmaLogger()]
        >>> history = kn.agents.DQN().fit("CartPole-v1", steps=100, callbacks=callbacks, verbose=0)
        >>> "sigma/online/head/value" in history.history
        True
    """

    def __init__(
        self, destination: Destination | None = None, run: str | int | None = None
    ) -> None:
        super().__init__()
        self._run = run_name(run)
        if run is not None and destination is None:
            raise ValueError(
                "`run` names the rows of a file or a table, so it needs a `destination`, such as "
                f"'sigma.csv'. Received: run={run!r}"
            )
        self._table = _open_table(destination, self._run)
        self._is_prepared = False
        # The last curve is the latest. Those before it have rows still to write.
        self._curves: list[SigmaCurve] = []

    def on_layer_logs(self, measure: Callable[[], Logs]) -> None:
        if self._table is None:  # A table has no column for them.
            super().on_layer_logs(measure)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        curve, watched = self._running(logs)
        self._add_point(curve, watched, self._clock.after_epoch(logs or {}), logs or {})
        if self._table is None and logs is not None:
            logs.update(self._layer_logs | watched.sigma_logs())

    @uninterrupted()  # An interrupted SQL statement may keep its lock.
    def _prepare(self) -> None:
        if self._table is None:
            return
        self._is_prepared = False
        try:
            self._table.prepare()
            self._is_prepared = True
        except Exception as error:
            # A database that is only locked is tried again with the first rows.
            if getattr(getattr(error, "orig", None), "sqlite_errorname", "") != "SQLITE_BUSY":
                raise

    def _read(self, watched: Watched) -> list[Row]:
        """Returns rows that lack only their step."""
        now = datetime.datetime.now(datetime.UTC)
        return [
            {"timestamp": now, "network": network, "layer": path, "variable": variable} | values
            for network, path, layer in watched.layers()
            for variable, values in layer_sigma_stats(layer).items()
        ]

    def _open(self, fit: Fit, step: int, reading: list[Row]) -> SigmaCurve | None:
        if self._table is None:
            return None
        curve = SigmaCurve(self._table, fit, step=step, start=reading)
        self._flush_or_warn(curve)
        return curve

    def _add_point(self, curve: SigmaCurve | None, watched: Watched, step: int, logs: Logs) -> None:
        if not watched.layers():
            warnings.warn("SigmaLogger has nothing to log: there is no noisy layer.", stacklevel=3)
        elif curve is not None:
            curve.add(step, self._read(watched))
            self._flush_or_warn(curve)

    def _close(self, curve: SigmaCurve | None) -> None:
        if self._table is None:
            return
        error = None
        for pause in _LAST_PAUSES:
            if self._waiting():
                time.sleep(pause)
                error = self._flush()
        if error is not None:
            self._warn(error, f"its next `fit`{self._save_elsewhere()}")
        self._table.close()

    def _waiting(self) -> list[Row]:
        return [row for curve in self._curves for row in curve.labelled(curve.waiting)]

    @uninterrupted()
    def _flush(self) -> Exception | None:
        """Writes the waiting rows, and returns the error that prevented it, if any."""
        assert self._table is not None
        try:
            if not self._is_prepared:
                self._table.prepare()
                self._is_prepared = True
            for curve in self._curves:
                curve.flush()
        except Exception as error:
            return error
        return None

    def _flush_or_warn(self, curve: SigmaCurve) -> None:
        others = [other for other in self._curves if other.waiting and other is not curve]
        self._curves = [*others, curve]
        error = self._flush()
        if error is not None:
            self._warn(error, "the next epoch")

    def _warn(self, error: Exception, until: str) -> None:
        warnings.warn(
            f"SigmaLogger cannot write {len(self._waiting())} rows, and keeps them for {until}: "
            f"{getattr(error, 'orig', None) or error}",
            RuntimeWarning,
            stacklevel=3,
        )

    def _save_elsewhere(self) -> str:
        """Saves the waiting rows in a temporary file, since there may be no next `fit`."""
        with contextlib.suppress(OSError):
            path = os.path.join(tempfile.mkdtemp(prefix="keras_noisy-"), "sigma.csv")
            table = CsvTable(path, self._run)
            with table.transaction(None):
                table.append(self._waiting())
            return f" and in '{path}'"
        return ""


def _open_table(destination: Destination | None, run: str | None) -> Table | None:
    if destination is None:
        return None
    if not isinstance(destination, str | os.PathLike):
        return SqlTable(destination, run)
    text = os.fspath(destination)
    if text.lower().endswith(".csv") and not text.startswith("sqlite:"):
        return CsvTable(text, run)
    # Text with `:`, `@` or `=` may contain a password, so it must not reach the message below.
    if any(mark in text for mark in ":@="):
        return SqlTable(text, run)
    raise ValueError(
        "`destination` must be a path that ends in `.csv`, or an SQLAlchemy URL such as "
        f"'sqlite:///sigma.db'. Received: {destination!r}"
    )
