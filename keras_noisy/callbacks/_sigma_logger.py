"""Sigma in the logs, a CSV file or an SQL table."""

import datetime
import os
import warnings
from typing import Any

from keras_noisy.callbacks._sigma import SigmaCallback
from keras_noisy.callbacks._sigma_tables import CsvTable, SqlTable
from keras_noisy.layers import layer_sigma_stats


class SigmaLogger(SigmaCallback):
    """Records each noisy layer's sigma after every epoch, of an agent or of a plain model.

    A row has `step, timestamp, network, layer, variable, mean_abs, mean, std, min, max`. Rows are
    appended to those of earlier runs.

    Args:
        destination: `None` adds the mean absolute kernel sigma to the logs and the `History`,
            as `sigma/online/PATH` and `sigma/target/PATH`. A path that ends in `.csv` is a file.
            An SQLAlchemy URL or engine gets a table `sigma`, and needs the `sql` extra.

    Examples:
        >>> callbacks = [kn.callbacks.SigmaLogger()]
        >>> history = kn.agents.DQN().fit("CartPole-v1", steps=100, callbacks=callbacks, verbose=0)
        >>> "sigma/online/head/value" in history.history
        True
    """

    def __init__(self, destination: Any = None) -> None:
        super().__init__()
        self._table: CsvTable | SqlTable | None = None
        is_path = isinstance(destination, str | os.PathLike) and "://" not in str(destination)
        if is_path and os.fspath(destination).lower().endswith(".csv"):
            self._table = CsvTable(destination)
        elif is_path:
            raise ValueError(
                "`destination` must be a path that ends in `.csv`, or an SQLAlchemy URL such as "
                f"'sqlite:///sigma.db'. Received: {destination!r}"
            )
        elif destination is not None:
            self._table = SqlTable(destination)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        latest = self._table.open() if self._table else None
        self._logged_before = -1
        if latest and self._is_resumed():
            step, when = latest
            if (
                when.replace(tzinfo=when.tzinfo or datetime.UTC).timestamp()
                >= self.model._progress.fit_began
            ):
                self._logged_before = step

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        step, now, rows = self._step(), datetime.datetime.now(datetime.UTC), []
        if not self._noisy_layers():
            warnings.warn("SigmaLogger has nothing to log: there is no noisy layer.", stacklevel=2)
        for network, path, layer in self._noisy_layers():
            stats = layer_sigma_stats(layer)
            if self._table is None and logs is not None:
                logs[f"sigma/{network}/{path}"] = stats["kernel"]["mean_abs"]
            where = {"step": step, "timestamp": now, "network": network, "layer": path}
            rows += [where | {"variable": name} | values for name, values in stats.items()]
        if self._table is not None and rows and step > self._logged_before:
            self._table.append(rows)

    def on_train_end(self, logs: Any = None) -> None:
        if self._table is not None:
            self._table.close()
