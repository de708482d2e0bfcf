"""A convolution that is traced as one matrix product."""

from typing import Any

import keras
import tensorflow as tf

from keras_noisy._common import configs
from keras_noisy._common.parts import register
from keras_noisy.layers._gradients import custom_gradient
from keras_noisy.layers._noisy import Tensor


@register
class Conv2D(keras.layers.Conv2D):
    """Keras's `Conv2D`, as a product of the image's windows and the kernel.

    On a CPU, XLA runs a convolution op slowly inside a loop, and a product at full speed. So a
    burst of updates with this layer compiles whole. An export, whose batch has no fixed size, keeps
    the convolution op. The class name is the same, since weight files use it.
    """

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        stock = {"module": "keras.layers", "class_name": "Conv2D", "config": config}
        return super().from_config(configs.for_this_keras(stock)["config"])

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        is_traced = tf.is_symbolic_tensor(inputs) and inputs.shape.is_fully_defined()
        if not (is_traced and self._is_usual()):
            return super().convolution_op(inputs, kernel)
        if self.strides == self.kernel_size:
            windows = _tiles(inputs, self.kernel_size, pads=self.padding == "same")
        elif self.strides == (1, 1) and self.padding == "valid" and inputs.shape[0] > 1:
            windows = _sliding_windows(inputs, *self.kernel_size)
        else:  # For the one image of an action, NumPy's convolution is faster than the slices.
            return super().convolution_op(inputs, kernel)
        depth = windows.shape[-1]
        matrix = tf.reshape(tf.cast(kernel, inputs.dtype), (depth, self.filters))
        outputs = _tall_product(tf.reshape(windows, (-1, depth)), matrix)
        return tf.reshape(outputs, (*windows.shape[:-1], self.filters))

    def _is_usual(self) -> bool:
        is_dense = self.groups == 1 and self.dilation_rate == (1, 1)
        return is_dense and self.data_format == "channels_last"


@custom_gradient
def _tall_product(windows: tf.Tensor, matrix: tf.Tensor) -> Any:
    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # With few filters, the transpose of the kernel's gradient is formed twice as fast. A
        # product turns it back, since XLA would merge a transposition with the product before it.
        transposed = tf.matmul(upstream, windows, transpose_a=True)
        identity = tf.eye(matrix.shape[1], dtype=matrix.dtype)
        of_matrix = tf.matmul(transposed, identity, transpose_a=True)
        return tf.matmul(upstream, matrix, transpose_b=True), of_matrix

    return windows @ matrix, gradients


def _tiles(images: tf.Tensor, size: tuple[int, int], pads: bool) -> tf.Tensor:
    """Returns the windows that lie side by side, each flat on the last axis."""
    height, width = size
    missing = [-images.shape[1] % height, -images.shape[2] % width]
    if pads and any(missing):
        margins = [(count // 2, count - count // 2) for count in missing]
        images = tf.pad(images, [(0, 0), *margins, (0, 0)])
    batch, image_height, image_width, channels = images.shape
    rows = image_height // height
    columns = image_width // width
    if image_height % height or image_width % width:
        images = images[:, : rows * height, : columns * width]
    strips = tf.reshape(images, (batch * rows, height, columns, width * channels))
    tiles = tf.transpose(strips, (0, 2, 1, 3))
    return tf.reshape(tiles, (batch, rows, columns, height * width * channels))


def _sliding_windows(images: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Returns the window at every position, each flat on the last axis."""
    rows = images.shape[1] - height + 1
    columns = images.shape[2] - width + 1
    shifted = [
        images[:, top : top + rows, left : left + columns]
        for top in range(height)
        for left in range(width)
    ]
    return tf.concat(shifted, axis=-1)
