"""Runs Keras callbacks for an agent, and fits the stock ones to its logs."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras import callbacks as stock

from keras_noisy._common import paths
from keras_noisy.training import _csv_logger, _monitors
from keras_noisy.training._averages import AverageSwap
from keras_noisy.training._metrics import LATE_LOGS, Logs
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
        weights_changed: Called after any hook has run, since it may have changed the weights.
        swap_averages: Puts the optimizers' averages in place of the weights, or undoes that.

    Attributes:
        all: The callbacks in the order of their calls. Give them their model and their params.
        history: What `fit` returns.
    """

    def __init__(
        self,
        callbacks: Sequence[stock.Callback] | stock.Callback | None,
        progress: Progress,
        weights_changed: Callable[[], None],
        swap_averages: Callable[[bool], None],
    ) -> None:
        self.history = stock.History()
        self._progress = progress
        self._weights_changed = weights_changed
        self._average_swap: AverageSwap | None = None
        self._listeners: dict[str, list[Callable[..., None]]] = {}
        self._begun: list[stock.Callback] = []

        def swap(averaged: bool) -> None:
            swap_averages(averaged)
            weights_changed()

        given = _checked(callbacks)
        for index, callback in enumerate(given):
            if type(callback) is stock.SwapEMAWeights:
                self._average_swap = AverageSwap(swap, callback.swap_on_epoch)
                given[index] = self._average_swap
        keeper = stock.LambdaCallback(on_epoch_end=self._keep_bests)
        self.all = sorted([*given, keeper, self.history], key=_rank)

    @property
    def backups(self) -> list[stock.BackupAndRestore]:
        return self._of_type(stock.BackupAndRestore)

    @property
    def swaps_averages(self) -> bool:
        return self._average_swap is not None

    @property
    def stop_quietly(self) -> bool:
        """Whether a value that is not finite ends `fit` with a warning, in place of an error."""
        guards = self._of_type(stock.TerminateOnNaN)
        return bool(guards) and not any(getattr(guard, "raise_error", False) for guard in guards)

    def begin(self) -> None:
        """Starts all callbacks but the `backups`, which have restored the agent by now."""
        progress = self._progress
        monitors = self._of_type(MONITORS)
        for monitor in monitors:
            _monitors.choose_direction(monitor)
        for callback in self.all:
            if isinstance(callback, stock.BackupAndRestore):
                continue
            if isinstance(callback, stock.CSVLogger) and progress.resumed:
                callback.append = True  # Otherwise it would erase the epochs before the backup.
            callback.on_train_begin({})
            self._begun.append(callback)
        if progress.resumed:
            _monitors.resume(monitors, progress.fit_bests or [], progress.fit_monitors)
        self._weights_changed()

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
            self._weights_changed()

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
            self._swap(averaged=False)
        return results

    def _end_epoch(self, listener: Callable[..., None], epoch: int, logs: Logs) -> None:
        callback = getattr(listener, "__self__", None)
        if isinstance(callback, MONITORS) and not _monitors.should_see(callback, logs):
            return
        is_averaged = self._average_swap is not None and self._average_swap.is_swapped_for_epoch
        if isinstance(callback, _SCHEDULERS):
            # They would log the optimizer's starting rate in place of the rate in effect.
            own = dict(logs)
            listener(epoch, own)
            logs.update(own | {"learning_rate": logs["learning_rate"]})
        elif isinstance(callback, stock.History):
            _add_late_logs(callback, logs)
            listener(epoch, logs)
        elif isinstance(callback, stock.CSVLogger):
            _watch(listener, epoch, _csv_logger.as_row(callback, logs))
        elif isinstance(callback, _LOGGERS):
            _watch(listener, epoch, logs)
        elif _keeps_validated(callback) and not is_averaged:
            self._swap(averaged=True)  # The weights that it keeps are those that were scored.
            listener(epoch, logs)
            self._swap(averaged=False)
        else:
            listener(epoch, logs)

    def _swap(self, averaged: bool) -> None:
        if self._average_swap is not None:
            self._average_swap.swap(averaged)

    def _keep_bests(self, epoch: int, logs: Logs) -> None:
        """Runs between the monitoring callbacks and a backup."""
        self._swap(averaged=False)
        monitors = self._of_type(MONITORS)
        for monitor in monitors:
            _monitors.forget_unmeasured_best(monitor)
        self._progress.fit_bests = list(map(_monitors.best_of, monitors))
        if self.backups:
            self._progress.fit_monitors = list(map(_monitors.memory_of, monitors))

    def end(self, logs: Logs) -> None:
        self._begun = []
        for callback in self.all:
            if isinstance(callback, _LOGGERS):
                _watch(callback.on_train_end, logs)
            else:
                callback.on_train_end(logs)
        self._weights_changed()

    def abort(self) -> None:
        """Flushes the logs of a run that failed. It leaves any backup, and the weights, alone."""
        self._swap(averaged=False)
        for callback in self._begun:
            if isinstance(callback, _LOGGERS):
                _watch(callback.on_train_end, {})
            elif hasattr(callback, "on_train_abort"):
                callback.on_train_abort()

    def _of_type(self, kind: type | tuple[type, ...]) -> list[Any]:
        return [callback for callback in self.all if isinstance(callback, kind)]


def _checked(callbacks: object) -> list[stock.Callback]:
    """Returns a list, given one, a `CallbackList`, a single callback or `None`."""
    given: Any = getattr(callbacks, "callbacks", callbacks) or []
    given = list(given) if isinstance(given, list | tuple) else [given]
    for callback in given:
        if not isinstance(callback, stock.Callback):
            raise TypeError(f"`callbacks` must be Keras callbacks. Received: {callback!r}")
        _resolve_path(callback)
    return given


def _rank(callback: stock.Callback) -> int:
    """The stock loggers come after a backup, so that a resumed run logs no step twice."""
    if isinstance(callback, (*_LOGGERS, stock.History)):
        return 2
    return int(isinstance(callback, stock.BackupAndRestore))


def _defines(callback: stock.Callback, name: str) -> bool:
    method = getattr(callback, name, None)
    default = getattr(stock.Callback, name, None)
    return method is not None and getattr(method, "__func__", method) is not default


def _add_late_logs(history: stock.History, logs: Logs) -> None:
    """Gives a log that has only now appeared NaN for the earlier epochs."""
    for key in (logs.keys() & LATE_LOGS) - history.history.keys():
        history.history[key] = [math.nan] * len(history.epoch)


def _keeps_validated(callback: Any) -> bool:
    is_keeper = isinstance(callback, MONITORS) and _monitors.keeps_best(callback)
    return is_keeper and callback.monitor.startswith("val_")


def _watch(hook: Any, *arguments: object) -> None:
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
        meant = paths.resolve(folder)
        if meant != folder:
            raise ValueError(f"`BackupAndRestore` cannot expand '{folder}'. Pass '{meant}'.")
