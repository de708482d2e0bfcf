"""A matrix product that becomes a row look-up when its input is one-hot."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_noisy._common import configs
from keras_noisy._common.parts import register
from keras_noisy.layers._gradients import custom_gradient
from keras_noisy.layers._noisy import Tensor

#: Below this width or number of rows, a dense matmul costs no more than the one-hot check.
LOOKUP_WIDTH = 256
_LOOKUP_ROWS = 16


def product(inputs: Tensor, kernel: Any) -> Tensor:
    """Returns `inputs @ kernel`, by a look-up if each input row has at most one non-zero entry.

    A space does not say that it is one-hot, so a traced function tests each batch.
    """
    if not (tf.is_symbolic_tensor(inputs) and len(inputs.shape) == 2):
        return ops.matmul(inputs, kernel)
    rows = inputs.shape[0] or 0
    width = inputs.shape[1]
    if rows < _LOOKUP_ROWS or width < LOOKUP_WIDTH:
        return ops.matmul(inputs, kernel)

    # TensorFlow's default gradient of `tf.cond` is a hundred times slower in an XLA loop.
    @custom_gradient
    def multiply(x: tf.Tensor, weights: tf.Tensor) -> Any:
        # A matmul finds the non-zero entries faster than a reduction. The index is split into two
        # base-1024 digits, which stay exact when a GPU multiplies at reduced precision.
        probe = np.stack([np.ones(width), *np.divmod(np.arange(width), 1024)], 1).astype("float32")
        count, high, low = tf.unstack(tf.cast(x != 0, tf.float32) @ probe, axis=1)
        is_one_hot = tf.reduce_max(count) <= 1
        index = tf.cast(tf.minimum(1024 * high + low, width - 1), tf.int32)
        size = tf.gather(x, index, batch_dims=1)[:, None]

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.matmul(upstream, weights, transpose_b=True), tf.cond(
                is_one_hot,
                lambda: tf.math.unsorted_segment_sum(upstream * size, index, width),
                lambda: tf.matmul(x, upstream, transpose_a=True),
            )

        result = tf.cond(is_one_hot, lambda: tf.gather(weights, index) * size, lambda: x @ weights)
        return result, gradients

    return multiply(inputs, ops.cast(ops.convert_to_tensor(kernel), inputs.dtype))


@register
class Dense(keras.layers.Dense):
    """Keras's `Dense`, using `product`. The class name is the same, since weight files use it."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        stock = {"module": "keras.layers", "class_name": "Dense", "config": config}
        return super().from_config(configs.for_this_keras(stock)["config"])

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.activation(product(inputs, self.kernel) + self.bias)
