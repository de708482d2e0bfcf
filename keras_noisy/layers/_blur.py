"""A layer that spreads each cell of a feature map over its neighbours."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy import saving
from keras_noisy._common.parts import register
from keras_noisy.layers._noisy import Tensor

Shape = tuple[Any, ...]

# What a cell keeps for itself, beside the Gaussian's peak of 1. With it, no detail is lost.
_OWN_SHARE = 0.5


@register
class Blur(keras.layers.Layer):
    """Adds a Gaussian blur to feature maps of the form `(height, width, channels)`.

    The map is invertible, so a dense layer behind it can compute all that it could before. But
    what that layer learns about one place now holds for the places around it too.

    Args:
        deviation: That of the Gaussian, in cells.
    """

    def __init__(self, deviation: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deviation = deviation

    def build(self, input_shape: Shape) -> None:
        _, height, width, _ = input_shape
        self.vertical = self._add_mixing(height, name="vertical")
        self.horizontal = self._add_mixing(width, name="horizontal")

    def _add_mixing(self, side: int, name: str) -> keras.Variable:
        """Adds the fixed weights along one axis. They keep the variance of independent cells."""
        places = np.arange(side)
        distances = (places[:, None] - places) / self.deviation
        mixing = np.exp(-(distances**2) / 2) + _OWN_SHARE * np.eye(side)
        mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)
        return self.add_weight(
            shape=mixing.shape,
            initializer=lambda shape, dtype: ops.convert_to_tensor(mixing, dtype),
            trainable=False,
            name=name,
        )

    def call(self, maps: Tensor) -> Tensor:
        _, height, width, channels = maps.shape
        rows = ops.matmul(self.vertical, ops.reshape(maps, (-1, height, width * channels)))
        cells = ops.matmul(self.horizontal, ops.reshape(rows, (-1, width, channels)))
        return ops.reshape(cells, (-1, height, width, channels))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(saving.migrate_blur(store, self))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"deviation": self.deviation}
