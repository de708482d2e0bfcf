"""Stops training at a given return."""

import math

import keras

from keras_noisy._common import checks
from keras_noisy.callbacks._sigma import Logs


class StopOnReturn(keras.callbacks.Callback):
    """Ends `fit` after the first epoch whose return reaches a threshold.

    An epoch in which no episode ended has a return of NaN, and never stops it.

    Args:
        threshold: `None` is the environment's own `reward_threshold`.
        monitor: The log to watch. The default needs a `validation_env`; `"episode_return"` is
            the return while exploring.

    Attributes:
        stopped_epoch: The epoch at which it stopped the run, or `None`.
    """

    def __init__(self, threshold: float | None = None, monitor: str = "val_episode_return") -> None:
        super().__init__()
        if threshold is not None:
            threshold = checks.number("threshold", threshold, low=-math.inf)
        self.threshold = threshold
        self.monitor = monitor
        self.stopped_epoch: int | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        known = (self.params or {}).get("reward_thresholds", {})
        if known and self.monitor.startswith("val_") and "val_episode_return" not in known:
            raise ValueError(
                f"StopOnReturn watches '{self.monitor}': pass `validation_env` to `fit`, or "
                "`monitor='episode_return'` here."
            )
        goal = known.get(self.monitor) if self.threshold is None else self.threshold
        if goal is None:
            raise ValueError("The environment has no `reward_threshold`: pass `threshold`.")
        self._goal = goal
        self.stopped_epoch = None

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        if self.monitor not in logs:
            raise ValueError(f"There is no log '{self.monitor}'. The logs are {list(logs)}.")
        if logs[self.monitor] >= self._goal:
            self.model.stop_training = True
            self.stopped_epoch = epoch
