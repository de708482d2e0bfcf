"""The noisy convolutions."""

import math
from typing import Any, ClassVar

import keras
from keras import ops

from keras_noisy._common.parts import register
from keras_noisy.layers._affine import NoisyAffine
from keras_noisy.layers._arguments import Activation
from keras_noisy.layers._noisy import Shape, Tensor
from keras_noisy.layers._products import Conv2D as ProductConv2D

_GEOMETRY = (
    "filters",
    "kernel_size",
    "strides",
    "padding",
    "data_format",
    "dilation_rate",
    "groups",
)


class _NoisyConv(NoisyAffine):
    """A noisy convolution over `_rank` axes."""

    _rank: ClassVar[int]
    # The NoisyNet paper leaves the convolutions plain.
    is_added_by_default = False

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, ...],
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: int | tuple[int, ...] = 1,
        groups: int = 1,
        activation: Activation = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(activation=activation, use_bias=use_bias, **kwargs)
        # A plain layer validates and normalises these arguments, with Keras's error messages.
        stock = self._stock_class()(
            filters, kernel_size, strides, padding, data_format, dilation_rate, groups, name="stock"
        )
        for name in _GEOMETRY:
            setattr(self, name, getattr(stock, name))
        self._feature_axis = -1 if self.data_format == "channels_last" else 1
        self.input_spec = keras.InputSpec(ndim=self._rank + 2)

    def _stock_class(self) -> type[keras.layers.Layer]:
        return getattr(keras.layers, f"Conv{self._rank}D")

    def build(self, input_shape: Shape) -> None:
        channels = self._count_features(input_shape)
        if channels % self.groups:
            raise ValueError(
                f"`groups` must divide the {channels} input channels. "
                f"Received: groups={self.groups}"
            )
        self._features = channels
        window = (*self.kernel_size, channels // self.groups)
        self._add_weights(
            (*window, self.filters), bias_shape=(self.filters,), fan_in=math.prod(window)
        )
        self.input_spec = keras.InputSpec(ndim=self._rank + 2, axes={self._feature_axis: channels})

    def _transform(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return self._convolve(inputs, kernel, self.padding)

    def _convolve(self, inputs: Tensor, kernel: Tensor, padding: str) -> Tensor:
        return ops.conv(
            inputs, kernel, list(self.strides), padding, self.data_format, self.dilation_rate
        )

    def _transform_rows(self, inputs: Tensor, kernels: Tensor) -> Tensor:
        return ops.vectorized_map(
            lambda row: self._transform(row[0][None], row[1])[0], [inputs, kernels]
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.without_noise().compute_output_shape(input_shape)

    def without_noise(self) -> keras.layers.Layer:
        geometry = {name: getattr(self, name) for name in _GEOMETRY}
        return self._stock_class()(**geometry, **self._plain_arguments())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in _GEOMETRY}


@register
class NoisyConv1D(_NoisyConv):
    """A 1D convolution whose weights carry Gaussian noise of a learned scale.

    It is to `Conv1D` what `NoisyDense` is to `Dense`. Factorised noise has one value for each
    input and each output channel, and `fan_in` counts the kernel's length too.

    Args:
        filters: Number of output channels.
        kernel_size: As in `Conv1D`, like the arguments from `strides` to `use_bias`.
        **kwargs: The other arguments of `NoisyDense`: `factorized`, `sigma0`, `per_sample`,
            `sigma_regularizer`, `seed`, and the initializers, regularizers and constraints.

    Examples:
        >>> layer = kn.layers.NoisyConv1D(8, 3, padding="causal")
        >>> tuple(layer(np.ones((2, 5, 3)), training=True).shape)
        (2, 5, 8)
    """

    plain_classes = (keras.layers.Conv1D,)
    _rank = 1

    def _transform(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self.padding != "causal":
            return super()._transform(inputs, kernel)
        time_axis = 1 if self.data_format == "channels_last" else 2
        widths = [(0, 0), (0, 0), (0, 0)]
        widths[time_axis] = (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0)
        return self._convolve(ops.pad(inputs, widths), kernel, padding="valid")


@register
class NoisyConv2D(_NoisyConv):
    """A 2D convolution whose weights carry Gaussian noise of a learned scale.

    It is to `Conv2D` what `NoisyDense` is to `Dense`. Factorised noise has one value for each
    input and each output channel, and `fan_in` counts the kernel's area too.

    Args:
        filters: Number of output channels.
        kernel_size: As in `Conv2D`, like the arguments from `strides` to `use_bias`.
        **kwargs: The other arguments of `NoisyDense`: `factorized`, `sigma0`, `per_sample`,
            `sigma_regularizer`, `seed`, and the initializers, regularizers and constraints.

    Examples:
        >>> layer = kn.layers.NoisyConv2D(8, 3, padding="same", sigma0=0.2)
        >>> tuple(layer(np.ones((2, 5, 5, 3)), training=True).shape)
        (2, 5, 5, 8)
    """

    plain_classes = (keras.layers.Conv2D, ProductConv2D)
    _rank = 2
