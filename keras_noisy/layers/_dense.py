"""The noisy dense layer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.parts import register
from keras_noisy.layers._affine import NoisyAffine
from keras_noisy.layers._arguments import Activation, Regularizer
from keras_noisy.layers._lookup import Dense as LookupDense
from keras_noisy.layers._noisy import LayerSample, Shape, Tensor

# With this many rows, or a kernel this small, building the noisy kernel beats a second matmul.
_MANY_ROWS = 8
_SMALL_KERNEL = 128 * 128


@register
class NoisyDense(NoisyAffine):
    """A dense layer whose weights carry Gaussian noise of a learned scale.

    `y = activation(x (kernel + kernel_sigma * E) + bias + bias_sigma * e)`

    With `training=True` the noise `E, e` is drawn afresh at each call. Otherwise it is zero,
    unless `call_with_noise` supplies a sample. Inputs are `(batch, ..., features)` and outputs
    `(batch, ..., units)`. `get_weights()` gives `kernel, bias, kernel_sigma, bias_sigma`.

    Args:
        units: Size of the output's last axis.
        activation: Activation function; `None` is linear.
        use_bias: Whether there is a bias.
        factorized: Whether the noise is the outer product of an input and an output vector.
            Otherwise every weight has its own, which costs far more to draw.
        sigma0: Sigma starts at `sigma0 / sqrt(fan_in)`. `None` gives the NoisyNet paper's
            values: `sigma0=0.5` when factorised, and a sigma of 0.017 when not.
        per_sample: Whether each row of a training batch gets its own noise.
        sigma_regularizer: Regularizer of `kernel_sigma` and `bias_sigma`.
        seed: Seeds the noise and the default initializers.
        **kwargs: The initializer, regularizer and constraint arguments of `Dense`, which touch
            the means only, and those of `Layer`. The initializers default to the paper's.

    Examples:
        >>> layer = kn.layers.NoisyDense(3, activation="relu")
        >>> tuple(layer(np.ones((2, 4)), training=True).shape)
        (2, 3)
    """

    plain_classes = (keras.layers.Dense, LookupDense)

    def __init__(
        self,
        units: int,
        activation: Activation = None,
        use_bias: bool = True,
        *,
        factorized: bool = True,
        sigma0: float | None = None,
        per_sample: bool = False,
        sigma_regularizer: Regularizer = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if "sigma" in kwargs or "use_factorised" in kwargs or isinstance(activation, int | float):
            raise ValueError(
                "These are arguments of TensorFlow Addons' layer. Pass its `sigma` as `sigma0=` "
                "and its `use_factorised` as `factorized=`."
            )
        super().__init__(
            activation=activation,
            use_bias=use_bias,
            factorized=factorized,
            sigma0=sigma0,
            per_sample=per_sample,
            sigma_regularizer=sigma_regularizer,
            seed=seed,
            **kwargs,
        )
        self.units = checks.integer("units", units)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        features = self._count_features(input_shape)
        self._features = features
        self._add_weights((features, self.units), bias_shape=(self.units,), fan_in=features)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: features})

    def _transform(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.matmul(inputs, kernel)

    def _apply_factorized(self, inputs: Tensor, noise: LayerSample) -> Tensor:
        before = noise["input"]
        after = noise["output"]
        rows = inputs.shape[0]
        is_cheaper = not rows or rows >= _MANY_ROWS or self._features * self.units <= _SMALL_KERNEL
        if not (is_cheaper and before.shape[0] == after.shape[0] == 1):
            return super()._apply_factorized(inputs, noise)
        kernel = ops.reshape(before, (-1, 1)) * after * self.kernel_sigma + self.kernel
        bias = after * self.bias_sigma + self.bias if self.use_bias else None
        return self._apply(inputs, kernel, bias)

    def _transform_rows(self, inputs: Tensor, kernels: Tensor) -> Tensor:
        shape = ops.shape(inputs)
        outputs = ops.matmul(ops.reshape(inputs, (shape[0], -1, self._features)), kernels)
        return ops.reshape(outputs, (*shape[:-1], self.units))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def set_addons_weights(self, arrays: Sequence[np.ndarray]) -> None:
        """Takes the `get_weights()` list of TensorFlow Addons' `NoisyDense`.

        That list holds each sigma before its mean, so `set_weights` would swap them unnoticed.
        The stored noise at its end is ignored.
        """
        if not self.built:
            raise ValueError(f"Build layer '{self.name}' first, by calling it or `build(shape)`.")
        count = len(self.weights)
        if len(arrays) not in (count, count + count // 2):
            raise ValueError(
                f"Expected the {count} or {count + count // 2} arrays of an Addons layer with "
                f"use_bias={self.use_bias}. Received {len(arrays)}."
            )
        self.set_weights([*arrays[1:count:2], *arrays[0:count:2]])

    def without_noise(self) -> keras.layers.Layer:
        return keras.layers.Dense(self.units, **self._plain_arguments())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}
