"""The form in which gradients leave the learner and come back: for users, and from workers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.learning._optimizers import Optimizers
from keras_noisy.runtime import Arrays, Tensors


class Gradients(NamedTuple):
    """One update, computed and not yet applied. A worker sends the steps that it `observed`."""

    values: list[tf.Tensor]
    results: Arrays
    observed: Arrays | None = None


class _Entry(NamedTuple):
    """A place in the list. `objective` is `None` for a variable that nothing trains."""

    objective: str | None
    variable: keras.Variable


class GradientList:
    """Converts between the gradients of each objective and the one list that users see.

    The list has an entry for each trainable variable. A variable that several objectives train has
    a further entry at the end for each later objective. No entry is multiplied by a loss scale.
    """

    def __init__(self, optimizers: Optimizers, variables: Sequence[keras.Variable]) -> None:
        self._optimizers = optimizers
        first_owner: dict[int, str] = {}
        later = []
        for name, trained in optimizers.trained.items():
            for variable in trained:
                if first_owner.setdefault(id(variable), name) != name:
                    later.append(_Entry(name, variable))
        first = [_Entry(first_owner.get(id(v)), v) for v in variables if v.trainable]
        self._entries = first + later

    def join(self, by_objective: Mapping[str, list[tf.Tensor]]) -> list[tf.Tensor]:
        """Returns the list, given the gradients of each objective's scaled loss."""
        unscaled = {}
        for name, gradients in by_objective.items():
            scale = self._optimizers[name].scale_loss(tf.constant(1.0))
            for variable, gradient in zip(self._optimizers.trained[name], gradients, strict=True):
                unscaled[name, id(variable)] = gradient / tf.cast(scale, gradient.dtype)
        return [
            tf.zeros_like(variable.value) if name is None else unscaled[name, id(variable)]
            for name, variable in self._entries
        ]

    def as_columns(self, gradients: Sequence[tf.Tensor]) -> Arrays:
        """Checks a list, and returns it as the data of a burst of one update."""
        shapes = [tuple(entry.variable.shape) for entry in self._entries]
        received = [np.shape(gradient) for gradient in gradients]
        if received != shapes:
            raise ValueError(
                "Expected a gradient for each of `agent.trainable_variables`, of shapes "
                f"{shapes}. Received: {received}"
            )
        return {
            str(place): np.asarray(gradients[place], entry.variable.dtype)[None]
            for place, entry in enumerate(self._entries)
        }

    def of_objective(self, name: str, columns: Tensors) -> list[tf.Tensor]:
        """Returns the gradients of one objective's scaled loss, from a row of `as_columns`."""
        own = {
            id(entry.variable): columns[str(place)]
            for place, entry in enumerate(self._entries)
            if entry.objective == name
        }
        scale_loss = self._optimizers[name].scale_loss
        return [scale_loss(own[id(variable)]) for variable in self._optimizers.trained[name]]
