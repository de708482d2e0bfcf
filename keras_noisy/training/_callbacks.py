"""Runs Keras callbacks for an agent, and fits the stock ones to its logs."""

import json
import math
import time
from pathlib import Path
from typing import Any

from keras import callbacks as stock

from keras_noisy.training._progress import Progress

_LOGGERS = (stock.CSVLogger, stock.TensorBoard)
_MONITORS = (stock.EarlyStopping, stock.ModelCheckpoint, stock.ReduceLROnPlateau)
_SCHEDULERS = (stock.LearningRateScheduler, stock.ReduceLROnPlateau)
_HIGHER_IS_BETTER = ("return", "success_rate")
_ALIASES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


class Callbacks:
    """Calls each hook on the callbacks that define it. `CallbackList` costs more than a burst.

    Args:
        callbacks: What the user passed to `fit`.
        progress: Keeps what a resumed `fit` must know.
        save_weights: Writes a backup.
        changed: Called after any hook has run, since it may have changed the weights.

    Attributes:
        all: The callbacks in the order of their calls. Give them their model and their params.
        history: What `fit` returns.
    """

    def __init__(self, callbacks: Any, progress: Progress, save_weights: Any, changed: Any) -> None:
        self._progress, self._save_weights, self._changed = progress, save_weights, changed
        self.history = stock.History()
        given = getattr(callbacks, "callbacks", callbacks) or []
        given = list(given) if isinstance(given, list | tuple) else [given]
        for callback in given:
            if not isinstance(callback, stock.Callback):
                raise TypeError(f"`callbacks` must be Keras callbacks. Received: {callback!r}")
        keeper = stock.LambdaCallback(on_epoch_end=self._keep_bests)
        self.all = sorted([*given, keeper, self.history], key=_rank)
        self._listeners: dict[str, list[Any]] = {}
        self._begun: list[stock.Callback] = []

    @property
    def stop_quietly(self) -> bool:
        """Whether a value that is not finite ends `fit` with a warning, in place of an error."""
        guards = self._of_type(stock.TerminateOnNaN)
        return bool(guards) and not any(getattr(guard, "raise_error", False) for guard in guards)

    def begin(self, fit_end: int) -> int:
        """Starts the callbacks, and returns where `fit` ends. A restored backup brings its own."""
        progress = self._progress
        for callback in self.all:
            if isinstance(callback, _MONITORS) and callback.mode == "auto":
                if any(word in callback.monitor for word in _HIGHER_IS_BETTER):
                    callback.mode = "max"
                elif callback.monitor.endswith("loss"):
                    callback.mode = "min"
        backups = self._of_type(stock.BackupAndRestore)
        progress.fit_end, progress.stopping = None, False
        for backup in backups:
            _drop_broken_metadata(Path(backup.backup_dir))
            backup.on_train_begin()
        progress.resumed = progress.fit_end is not None
        if not progress.resumed:
            progress.fit_end, progress.fit_began = fit_end, time.time()
            # So a run that is killed in its first epoch is also known as one to resume.
            for backup in backups:
                self._save_weights(Path(backup.backup_dir, "latest.weights.h5"))
        for callback in self.all:
            if not isinstance(callback, stock.BackupAndRestore):
                self._begun.append(callback)
                callback.on_train_begin({})
        if progress.resumed:
            self._take_up()
        self._changed()
        return progress.fit_end or fit_end

    def _take_up(self) -> None:
        progress, monitors = self._progress, self._of_type(_MONITORS)
        if len(progress.fit_bests or ()) == len(monitors):
            # Else the first epoch would count as the best, and replace a better checkpoint.
            for callback, best in zip(monitors, progress.fit_bests or (), strict=True):
                callback.best = best

    def __call__(self, name: str, *arguments: Any) -> None:
        if name not in self._listeners:
            self._listeners[name] = [
                getattr(callback, name)
                for callback in self.all
                if _defines(callback, name) or _defines(callback, _ALIASES.get(name, name))
            ]
        for listener in self._listeners[name]:
            if name == "on_epoch_end" and isinstance(
                getattr(listener, "__self__", None), _SCHEDULERS
            ):
                # They would log the optimizer's starting rate in place of the rate in effect.
                listener(arguments[0], own := dict(arguments[1]))
                arguments[1].update(own | {"learning_rate": arguments[1]["learning_rate"]})
            else:
                listener(*arguments)
        if self._listeners[name]:
            self._changed()

    def _keep_bests(self, epoch: int, logs: dict[str, float]) -> None:
        """Runs between the monitoring callbacks and a backup."""
        monitors = self._of_type(_MONITORS)
        for callback in monitors:
            # No value beats NaN, which an epoch reports until something has been measured.
            if callback.best is not None and math.isnan(callback.best):
                callback.best = None
        self._progress.fit_bests = [None if m.best is None else float(m.best) for m in monitors]

    def end(self, logs: dict[str, float]) -> None:
        self._begun = []
        self("on_train_end", logs)

    def abort(self) -> None:
        """Flushes the logs of a run that failed. It leaves any backup, and the weights, alone."""
        for callback in self._begun:
            if isinstance(callback, _LOGGERS):
                callback.on_train_end({})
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


def _drop_broken_metadata(folder: Path) -> None:
    """Keras refuses a metadata file that a kill cut short. The weights file holds all of it."""
    path = folder / "training_metadata.json"
    try:
        json.loads(path.read_bytes())["epoch"]
    except (OSError, ValueError, KeyError, TypeError):
        path.unlink(missing_ok=True)
