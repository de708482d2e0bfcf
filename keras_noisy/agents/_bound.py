"""Keeps the default NAF network's best action within its range."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy._common.parts import register


@register
class Bound(keras.layers.Layer):
    """Clips to `[low, high]`, and adds a loss for what lay outside.

    A `tanh` saturates: an action that was driven to a bound early on would stay there for good.
    """

    def __init__(self, low: list[float], high: list[float], **kwargs: Any) -> None:
        super().__init__(**{"dtype": keras.config.dtype_policy().variable_dtype} | kwargs)
        self.low, self.high = tuple(low), tuple(high)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        low, high = (np.array(bound, self.compute_dtype) for bound in (self.low, self.high))
        clipped = ops.minimum(ops.maximum(inputs, low), high)
        if training:
            self.add_loss(ops.mean(ops.square(inputs - clipped)))
        return clipped

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"low": list(self.low), "high": list(self.high)}
