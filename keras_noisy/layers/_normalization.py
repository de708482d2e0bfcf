"""The layer normalisation of default networks."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common.parts import register
from keras_noisy.layers._gradients import custom_gradient
from keras_noisy.layers._noisy import Tensor


@register
class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's layer, with half as many compute kernels.

    The class name is the same, since weight files use it.
    """

    def call(self, inputs: Tensor) -> Tensor:
        is_traced_batch = tf.is_symbolic_tensor(inputs) and len(inputs.shape) == 2
        is_usual = self.scale and self.center and self.axis in (-1, [-1], 1, [1])
        if not (is_traced_batch and inputs.shape[0] and is_usual and inputs.dtype == tf.float32):
            return super().call(inputs)
        return _normalize(inputs, self.gamma.value, self.beta.value, self.epsilon)


def _normalize(inputs: tf.Tensor, gamma: Any, beta: Any, epsilon: float) -> tf.Tensor:
    width = inputs.shape[1]
    mean = np.full((width, 1), 1 / width, np.float32)  # A matmul is faster than a reduction.

    @custom_gradient
    def normalize(x: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor) -> Any:
        centred = x - x @ mean
        gain = tf.math.rsqrt((centred * centred) @ mean + epsilon)
        unit = centred * gain

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            along = upstream * unit
            weights = scale[:, None] / width
            own = gain * (upstream * scale - upstream @ weights - unit * (along @ weights))
            return own, tf.reduce_sum(along, 0), tf.reduce_sum(upstream, 0)

        return unit * scale + shift, gradients

    return normalize(inputs, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))
