"""Runs Keras callbacks for an agent, and fits the stock ones to its logs."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from keras import callbacks as stock

from keras_noisy._common import paths
from keras_noisy.runtime import uninterrupted
from keras_noisy.training import _csv_logger, _monitors
from keras_noisy.training._backups import ExpectedBackup, drop_broken_metadata
from keras_noisy.training._budget import Budget
from keras_noisy.training._monitors import MONITORS
from keras_noisy.training._progress import Progress

_LOGGERS = (stock.CSVLogger, stock.TensorBoard)
_SCHEDULERS = (stock.LearningRateScheduler, stock.ReduceLROnPlateau)
_PATHS = {
    stock.ModelCheckpoint: "filepath",
    stock.CSVLogger: "filename",
    stock.TensorBoard: "log_dir",
}
_ALIASES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


class Callbacks:
    """Calls each hook on the callbacks that define it. `CallbackList` costs more than a burst.

    Args:
        callbacks: What the user passed to `fit`.
        progress: Keeps what a resumed `fit` must know.
        save_weights: Writes a backup.
        changed: Called after any hook has run, since it may have changed the weights.
        swap_averages: Puts the optimizers' averages in place of the weights, or undoes that.
        describe: Returns JSON values that tell this run's backup from another's.

    Attributes:
        all: The callbacks in the order of their calls. Give them their model and their params.
        history: What `fit` returns.
        averages: Whether they hold a `SwapEMAWeights`.
    """

    def __init__(
        self,
        callbacks: Any,
        progress: Progress,
        save_weights: Any,
        changed: Any,
        swap_averages: Callable[[bool], None],
        describe: Callable[[], dict[str, Any]],
    ) -> None:
        self._describe = describe
        self._progress, self._save_weights, self._changed = progress, save_weights, changed
        self.history = stock.History()
        given = getattr(callbacks, "callbacks", callbacks) or []
        given = list(given) if isinstance(given, list | tuple) else [given]
        for callback in given:
            if not isinstance(callback, stock.Callback):
                raise TypeError(f"`callbacks` must be Keras callbacks. Received: {callback!r}")
            _resolve_path(callback)
        # Keras's own swap knows one optimizer, and would swap in zeros before the first update.
        self._swap_averages, self.averages = swap_averages, stock.SwapEMAWeights in map(type, given)
        given = [self._swapper(x) if type(x) is stock.SwapEMAWeights else x for x in given]
        self._swapped_for_epoch = False
        keeper = stock.LambdaCallback(on_epoch_end=self._keep_bests)
        self.all = sorted([*given, keeper, self.history], key=_rank)
        self._listeners: dict[str, list[Any]] = {}
        self._begun: list[stock.Callback] = []

    @property
    def stop_quietly(self) -> bool:
        """Whether a value that is not finite ends `fit` with a warning, in place of an error."""
        guards = self._of_type(stock.TerminateOnNaN)
        return bool(guards) and not any(getattr(guard, "raise_error", False) for guard in guards)

    def begin(self, budget: Budget) -> int:
        """Starts the callbacks, and returns where `fit` ends. A restored backup brings its own."""
        progress = self._progress
        monitors = self._of_type(MONITORS)
        for monitor in monitors:
            _monitors.choose_direction(monitor)
        progress.forget_fit()
        progress.stopping = False
        with self._at_edge():
            self._restore_or_start_backups(budget)
            for callback in self.all:
                if not isinstance(callback, stock.BackupAndRestore):
                    self._begin(callback)
        if progress.resumed:
            _monitors.resume(monitors, progress.fit_bests or [], progress.fit_monitors)
        self._changed()
        assert progress.fit_end is not None
        return progress.fit_end

    def _restore_or_start_backups(self, budget: Budget) -> None:
        progress = self._progress
        start = budget.position()
        backups = self._of_type(stock.BackupAndRestore)
        description = None
        if backups:
            description = self._describe()
            if budget.total is not None:
                description |= {f"{budget.unit}s": budget.total, "trained_before": start > 0}
            progress.expected_backup = ExpectedBackup(description, progress.last_began)
        try:
            for backup in backups:
                drop_broken_metadata(backup.backup_dir)
                backup.on_train_begin()
        finally:
            progress.expected_backup = None
        # An agent that finds the end of its own last `fit` is asked for a further one.
        is_own = progress.fit_began == progress.last_began
        is_further = is_own and progress.fit_end is not None and start >= progress.fit_end
        progress.resumed = progress.fit_end is not None and not is_further
        if not progress.resumed:
            progress.forget_fit()
            progress.fit_end = start + budget.length
            progress.fit_began = time.time()
            progress.fit_description = description
            # This lets a run that is killed in its first epoch be recognised as resumable.
            for backup in backups:
                self._save_weights(os.path.join(backup.backup_dir, "latest.weights.h5"))

    def _begin(self, callback: stock.Callback) -> None:
        if isinstance(callback, stock.CSVLogger) and self._progress.resumed:
            callback.append = True  # Or it would erase the epochs before the backup.
        callback.on_train_begin({})
        self._begun.append(callback)

    @contextlib.contextmanager
    def _at_edge(self) -> Iterator[None]:
        self._progress.is_at_edge = True
        try:
            yield
        finally:
            self._progress.is_at_edge = False

    def __call__(self, name: str, *arguments: Any) -> None:
        if name not in self._listeners:
            self._listeners[name] = [
                getattr(callback, name)
                for callback in self.all
                if _defines(callback, name) or _defines(callback, _ALIASES.get(name, name))
            ]
        for listener in self._listeners[name]:
            if name == "on_epoch_end":
                self._end_epoch(listener, *arguments)
            else:
                listener(*arguments)
        if self._listeners[name]:
            self._changed()

    def test(self, play: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Returns what `play` does, between the test hooks. All its episodes are one batch."""
        try:
            self("on_test_begin", {})
            self("on_test_batch_begin", 0, {})
            results = play()
            logs = {key: value for key, value in results.items() if key != "returns"}
            self("on_test_batch_end", 0, logs)
            self("on_test_end", logs)
        finally:
            self._swap(False)
        return results

    def _end_epoch(self, listener: Any, epoch: int, logs: dict[str, float]) -> None:
        callback = getattr(listener, "__self__", None)
        if isinstance(callback, MONITORS) and not _monitors.should_see(callback, logs):
            return
        if isinstance(callback, _SCHEDULERS):
            # They would log the optimizer's starting rate in place of the rate in effect.
            listener(epoch, own := dict(logs))
            logs.update(own | {"learning_rate": logs["learning_rate"]})
        elif isinstance(callback, stock.CSVLogger):
            _watch(listener, epoch, _csv_logger.as_row(callback, logs))
        elif isinstance(callback, _LOGGERS):
            _watch(listener, epoch, logs)
        elif _keeps_validated(callback) and not self._swapped_for_epoch:
            self._swap(True)  # The weights that it keeps are those that were scored.
            listener(epoch, logs)
            self._swap(False)
        else:
            listener(epoch, logs)

    def _swapper(self, callback: stock.SwapEMAWeights) -> stock.Callback:
        def end_epoch(*_: Any) -> None:
            self._swap(callback.swap_on_epoch)
            self._swapped_for_epoch = callback.swap_on_epoch

        return stock.LambdaCallback(
            on_epoch_end=end_epoch,
            on_test_begin=lambda _: self._swap(True),
            on_test_end=lambda _: self._swap(False),
        )

    def _swap(self, averaged: bool) -> None:
        if self.averages:
            with uninterrupted():
                self._swap_averages(averaged)
                self._swapped_for_epoch = False
                self._changed()

    def _keep_bests(self, epoch: int, logs: dict[str, float]) -> None:
        """Runs between the monitoring callbacks and a backup."""
        self._swap(False)
        monitors = self._of_type(MONITORS)
        for monitor in monitors:
            _monitors.forget_unmeasured_best(monitor)
        self._progress.fit_bests = list(map(_monitors.best_of, monitors))
        if self._of_type(stock.BackupAndRestore):
            self._progress.fit_monitors = list(map(_monitors.memory_of, monitors))

    def end(self, logs: dict[str, float]) -> None:
        self._begun = []
        with self._at_edge():
            for callback in self.all:
                if isinstance(callback, _LOGGERS):
                    _watch(callback.on_train_end, logs)
                else:
                    callback.on_train_end(logs)
        self._changed()

    def abort(self) -> None:
        """Flushes the logs of a run that failed. It leaves any backup, and the weights, alone."""
        self._swap(False)
        for callback in self._begun:
            if isinstance(callback, _LOGGERS):
                _watch(callback.on_train_end, {})
            elif hasattr(callback, "_on_train_abort"):
                callback._on_train_abort()

    def _of_type(self, kind: Any) -> list[Any]:
        return [callback for callback in self.all if isinstance(callback, kind)]


def _rank(callback: stock.Callback) -> int:
    """The stock loggers come after a backup, so that a resumed run logs no step twice."""
    if isinstance(callback, (*_LOGGERS, stock.History)):
        return 2
    return int(isinstance(callback, stock.BackupAndRestore))


def _defines(callback: stock.Callback, name: str) -> bool:
    method, default = getattr(callback, name, None), getattr(stock.Callback, name, None)
    return method is not None and getattr(method, "__func__", method) is not default


def _keeps_validated(callback: Any) -> bool:
    is_keeper = isinstance(callback, MONITORS) and _monitors.keeps_best(callback)
    return is_keeper and callback.monitor.startswith("val_")


def _watch(hook: Any, *arguments: Any) -> None:
    """Calls a hook of a stock logger, whose full disk must not end the run."""
    try:
        hook(*arguments)
    except (OSError, tf.errors.OpError) as error:
        name = type(hook.__self__).__name__
        message = f"{name} cannot write. The run's History has every value: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _resolve_path(callback: stock.Callback) -> None:
    """Keras would make a local folder named `~`, or one named after a URL's scheme."""
    for kind, name in _PATHS.items():
        if isinstance(callback, kind):
            setattr(callback, name, paths.resolve(getattr(callback, name)))
    if isinstance(callback, stock.BackupAndRestore):
        folder = os.fspath(callback.backup_dir)
        if (meant := paths.resolve(folder)) != folder:
            raise ValueError(f"`BackupAndRestore` cannot expand '{folder}'. Pass '{meant}'.")
