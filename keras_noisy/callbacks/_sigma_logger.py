"""Sigma in the logs, a CSV file or an SQL table."""

import collections
import datetime
import os
import time
import warnings
from typing import Any

from keras_noisy.agents import Agent, overview_of
from keras_noisy.callbacks._sigma import SigmaCallback, run_name
from keras_noisy.callbacks._sigma_tables import CsvTable, Logged, SqlTable
from keras_noisy.layers import layer_sigma_stats
from keras_noisy.runtime import uninterrupted

# Seconds to wait before each retry at the end of `fit`, when no later epoch can retry.
_LAST_PAUSES = (0, 1, 4)


class SigmaLogger(SigmaCallback):
    """Records each noisy layer's sigma after every epoch, of an agent or of a plain model.

    A file or a table also gets the sigma before training. A row has `step, timestamp, network,
    layer, variable, mean_abs, mean, std, min, max, run`. Rows are appended to those of earlier
    runs, and a resumed run logs no step twice. A wrong destination fails before the first step.
    Later, rows that cannot be written are kept for the next epoch, with a warning.

    Args:
        destination: `None` adds the mean absolute kernel sigma to the logs and the `History`,
            as `sigma/online/PATH` and `sigma/target/PATH`. A path that ends in `.csv` is a file.
            An SQLAlchemy URL or engine gets a table `sigma`, and needs the `sql` extra.
        run: A name or a number for the column `run`, which tells apart the runs of one file or
            table. `None` leaves it empty.

    Examples:
        >>> callbacks = [kn.callbacks.SigmaLogger()]
        >>> history = kn.agents.DQN().fit("CartPole-v1", steps=100, callbacks=callbacks, verbose=0)
        >>> "sigma/online/head/value" in history.history
        True
    """

    def __init__(self, destination: Any = None, run: str | int | None = None) -> None:
        super().__init__()
        self._run = run_name(run)
        if run is not None and destination is None:
            raise ValueError(
                "`run` names the rows of a file or a table, so it needs a `destination`, such as "
                f"'sigma.csv'. Received: run={run!r}"
            )
        self._table: CsvTable | SqlTable | None = None
        self._waiting: list[dict[str, Any]] = []
        self._has_failed = False
        text = os.fspath(destination) if isinstance(destination, str | os.PathLike) else ""
        if text.lower().endswith(".csv") and not text.startswith("sqlite:"):
            self._table = CsvTable(text, self._run)
        # Text with `:`, `@` or `=` may contain a password, so it must not reach this message.
        elif text and not any(mark in text for mark in ":@="):
            raise ValueError(
                "`destination` must be a path that ends in `.csv`, or an SQLAlchemy URL such as "
                f"'sqlite:///sigma.db'. Received: {destination!r}"
            )
        elif destination is not None:
            self._table = SqlTable(text or destination, self._run)

    @uninterrupted()  # An interrupted SQL statement may keep its lock.
    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        if self._waiting:
            self._write([])
        try:
            self._earlier = self._table.open() if self._table else []
        except Exception as error:
            if getattr(getattr(error, "orig", None), "sqlite_errorname", "") != "SQLITE_BUSY":
                raise
            self._earlier, self._has_failed = [], True  # The database is only locked; retry later.
        self._logged_before, self._started = -1, False
        if self._is_resumed():
            began = overview_of(self.model).progress.fit_began or 0.0
            self._earlier = _first_run([x for x in self._earlier if x.time.timestamp() >= began])
            self._logged_before = max((row.step for row in self._earlier), default=-1)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not in `on_train_begin`, where a callback later in the list may yet restore a backup.
        if not self._started and self.model.built:
            self._log_start(epoch)
        self._started = True

    def _log_start(self, epoch: int) -> None:
        """Logs the sigma that this `fit` starts with, unless the log has it."""
        earlier, self._earlier = self._earlier, []
        if self._table is None or not (rows := self._rows()):
            return
        step = rows[0]["step"]
        # Keras does not report restoring a plain model's backup; the sign is a later first epoch.
        resumes = epoch > 0 and step > 0 and not isinstance(self.model, Agent)
        if resumes and earlier and (self._run is not None or _last_run_has(earlier, rows)):
            self._logged_before = earlier[-1].step
        if step:
            is_logged = any(row.step == step for row in earlier)
        else:  # Every run logs step 0. Skip it only if the last run ended there with these sigmas.
            is_logged = _last_run_has(earlier, rows) and earlier[-1].step == 0
        if not is_logged and step > self._logged_before:
            self._write(rows)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        rows = self._rows()
        if not rows:
            warnings.warn("SigmaLogger has nothing to log: there is no noisy layer.", stacklevel=2)
        elif self._table is not None:
            if rows[0]["step"] > self._logged_before:
                self._write(rows)
        elif logs is not None:
            kernels = (row for row in rows if row["variable"] == "kernel")
            logs.update({f"sigma/{x['network']}/{x['layer']}": x["mean_abs"] for x in kernels})

    def on_train_end(self, logs: Any = None) -> None:
        if self._table is None:
            return
        for pause in _LAST_PAUSES:
            if self._waiting:
                time.sleep(pause)
                self._write([], "its next `fit`" if pause == _LAST_PAUSES[-1] else None)
        self._table.close()

    @uninterrupted()
    def _write(self, rows: list[dict[str, Any]], until: str | None = "the next epoch") -> None:
        assert self._table is not None
        self._waiting += rows
        try:
            if self._has_failed:  # The failed write may have succeeded, with only its reply lost.
                logged = collections.Counter((x.step, x.time) for x in self._table.open())
                self._waiting = _unlogged(self._waiting, logged)
            self._has_failed = True
            if self._waiting:
                self._table.append(self._waiting)
            self._waiting, self._has_failed = [], False
        except Exception as error:
            if until:
                warnings.warn(
                    f"SigmaLogger cannot write {len(self._waiting)} rows, and keeps them for "
                    f"{until}: {getattr(error, 'orig', None) or error}",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _rows(self) -> list[dict[str, Any]]:
        when = {"step": self._step(), "timestamp": datetime.datetime.now(datetime.UTC)}
        return [
            when | {"network": network, "layer": path, "variable": variable} | values
            for network, path, layer in self._noisy_layers()
            for variable, values in layer_sigma_stats(layer).items()
        ]


def _unlogged(rows: list[dict[str, Any]], logged: Any) -> list[dict[str, Any]]:
    """Returns the rows not yet written. `logged` counts written rows by `(step, timestamp)`."""
    left = []
    for row in rows:
        logged[key := (row["step"], row["timestamp"])] -= 1
        if logged[key] < 0:
            left.append(row)
    return left


def _first_run(rows: list[Logged]) -> list[Logged]:
    """Returns the first run's rows, skipping those that other unnamed runs wrote in between."""
    own: list[Logged] = []
    is_own = True
    for before, row in zip(rows[:1] + rows, rows, strict=False):
        if row.step < before.step or (row.step == before.step and row.time != before.time):
            is_own = row.step > own[-1].step  # Steps went back: a new run, or this one resumed.
        if is_own:
            own.append(row)
    return own


def _last_run_has(earlier: list[Logged], rows: list[dict[str, Any]]) -> bool:
    """Whether the last run in `earlier` has logged exactly these sigmas at this step."""
    restarts = (i for i in range(1, len(earlier)) if earlier[i].step < earlier[i - 1].step)
    logged = collections.Counter((x.step, x.mean_abs) for x in earlier[max(restarts, default=0) :])
    return collections.Counter((row["step"], row["mean_abs"]) for row in rows) <= logged
