"""The x-axis of a callback's curves."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common import checks
from keras_noisy.agents import Agent, Summary


class Clock:
    """Says at which step a hook is called.

    An agent's run counts its own steps. Otherwise the step is the log "step", or else the count
    of the model's updates. A user's own loop may have neither, so then each call counts as one.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._step = 0
        self._has_seen_batch = False

    def at_start(self) -> int:
        self._step = self._counted()
        return self._step

    def after_batch(self, logs: Mapping[str, Any]) -> int:
        self._has_seen_batch = True
        return self._advance(logs, least=self._step + 1)

    def after_epoch(self, logs: Mapping[str, Any]) -> int:
        least = self._step if self._has_seen_batch else self._step + 1
        self._has_seen_batch = False
        return self._advance(logs, least)

    def _advance(self, logs: Mapping[str, Any], least: int) -> int:
        if self._is_in_run():
            self._step = self._counted()
        elif "step" in logs:
            self._step = checked_step(logs["step"])
        else:
            self._step = max(self._counted(), least)
        return self._step

    def _is_in_run(self) -> bool:
        if not isinstance(self._model, Agent):
            return False
        return Summary(self._model).progress.fit_began is not None

    def _counted(self) -> int:
        if self._is_in_run():
            return Summary(self._model).progress.log_step
        if isinstance(self._model, Agent):
            return self._model.updates
        optimizer = getattr(self._model, "optimizer", None)
        if optimizer is None:
            return 0
        return checked_step(optimizer.iterations)


def checked_step(step: Any) -> int:
    """Takes a whole number, also in a tensor or a variable such as `optimizer.iterations`."""
    return checks.integer("step", as_python(step), 0)


def as_python(value: Any) -> Any:
    """Returns the number in a tensor, a variable or an array of one, and anything else as it is."""
    if isinstance(value, tf.Variable | keras.Variable):
        value = value.numpy()
    elif keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return value.item()
    return value
