"""Sigma in the logs, a CSV file or an SQL table."""

from __future__ import annotations

import contextlib
import datetime
import os
import tempfile
import time
import warnings
from typing import TYPE_CHECKING, TypeAlias

from keras_noisy._common.paths import PathLike
from keras_noisy.callbacks._runs import begin_fit
from keras_noisy.callbacks._sigma import Logs, SigmaCallback, run_name
from keras_noisy.callbacks._sigma_csv import CsvTable
from keras_noisy.callbacks._sigma_curve import SigmaCurve
from keras_noisy.callbacks._sigma_rows import Row, Table
from keras_noisy.callbacks._sigma_sql import SqlTable
from keras_noisy.layers import layer_sigma_stats
from keras_noisy.runtime import uninterrupted

if TYPE_CHECKING:
    import sqlalchemy

Destination: TypeAlias = "PathLike | sqlalchemy.URL | sqlalchemy.Engine"

# Seconds to wait before each retry at the end of `fit`, when no later epoch can retry.
_LAST_PAUSES = (0, 1, 4)


class SigmaLogger(SigmaCallback):
    """Records each noisy layer's sigma after every epoch, of an agent or of a plain model.

    A file or a table also gets the sigma before training. A row has `step, timestamp, network,
    layer, variable, mean_abs, mean, std, min, max, run, run_id, fit_id, unit`. Any number of runs
    may append to one log, and the rows of one `run_id` are one curve, with no step twice. A wrong
    destination fails before the first step. Later, rows that cannot be written are kept for the
    next epoch, with a warning.

    Args:
        destination: `None` adds the mean absolute kernel sigma to the logs and the `History`,
            as `sigma/online/PATH` and `sigma/target/PATH`. A path that ends in `.csv` is a file.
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
        # The curve of the running `fit` is the last. Those before it have rows still to write.
        self._curves: list[SigmaCurve] = []
        self._curve: SigmaCurve | None = None

    @uninterrupted()  # An interrupted SQL statement may keep its lock.
    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self._curve = None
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

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Not in `on_train_begin`, where a callback later in the list may yet restore a backup.
        if self._table is not None and self._curve is None:
            start = self._rows() if self.model.built else []
            self._begin_curve(self._table, start)
            self._flush_or_warn()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        rows = self._rows()
        if not rows:
            warnings.warn("SigmaLogger has nothing to log: there is no noisy layer.", stacklevel=2)
        elif self._table is not None:
            curve = self._curve or self._begin_curve(self._table, [])
            curve.waiting += rows
            self._flush_or_warn()
        elif logs is not None:
            for row in rows:
                if row["variable"] == "kernel":
                    logs[f"sigma/{row['network']}/{row['layer']}"] = row["mean_abs"]

    def on_train_end(self, logs: Logs | None = None) -> None:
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

    def _begin_curve(self, table: Table, start: list[Row]) -> SigmaCurve:
        fit = begin_fit(self.model, self.params)
        self._curve = SigmaCurve(table, fit, step=self._step(), start=start)
        self._curves = [curve for curve in self._curves if curve.waiting] + [self._curve]
        return self._curve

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

    def _flush_or_warn(self) -> None:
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

    def _rows(self) -> list[Row]:
        when = {"step": self._step(), "timestamp": datetime.datetime.now(datetime.UTC)}
        return [
            when | {"network": network, "layer": path, "variable": variable} | values
            for network, path, layer in self._noisy_layers()
            for variable, values in layer_sigma_stats(layer).items()
        ]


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
