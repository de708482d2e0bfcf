"""The noisy layer for any product that `einsum` can write."""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_noisy._common.parts import register
from keras_noisy.layers._affine import NoisyAffine
from keras_noisy.layers._arguments import Activation
from keras_noisy.layers._noisy import LayerSample, Shape, Tensor


class _Axes(NamedTuple):
    """The three terms of an equation, with a letter for every axis."""

    inputs: str
    kernel: str
    outputs: str


def _name_axes(equation: str, input_rank: int) -> _Axes:
    """Splits an equation into its terms, and gives letters to the axes of an ellipsis."""
    operands, outputs = equation.replace(" ", "").split("->")
    inputs, kernel = operands.split(",")
    unused = [letter for letter in string.ascii_letters if letter not in equation]
    elided = "".join(unused[: input_rank - len(inputs.replace("...", ""))])
    return _Axes(inputs.replace("...", elided), kernel, outputs.replace("...", elided))


@register
class NoisyEinsumDense(NoisyAffine):
    """An `EinsumDense` whose weights carry Gaussian noise of a learned scale.

    Attention's projections are such layers. Factorised noise has one value for each entry of the
    axes that the kernel shares with the inputs, and one for each entry of those that it shares with
    the outputs. `fan_in` is the number of terms in each sum.

    Args:
        equation: As in `EinsumDense`, like the arguments from `output_shape` to `bias_axes`. The
            inputs and the outputs start with the batch axis.
        **kwargs: The other arguments of `NoisyDense`: `factorized`, `sigma0`, `per_sample`,
            `sigma_regularizer`, `seed`, and the initializers, regularizers and constraints.

    Examples:
        >>> layer = kn.layers.NoisyEinsumDense("abc,cde->abde", (None, 2, 8), bias_axes="de")
        >>> tuple(layer(np.ones((3, 5, 4)), training=True).shape)
        (3, 5, 2, 8)
    """

    plain_classes = (keras.layers.EinsumDense,)

    def __init__(
        self,
        equation: str,
        output_shape: int | Sequence[int | None],
        activation: Activation = None,
        bias_axes: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activation=activation, use_bias=bool(bias_axes), **kwargs)
        self.equation = equation
        self.bias_axes = bias_axes
        if not isinstance(output_shape, Sequence):
            output_shape = (output_shape,)
        self.partial_output_shape = tuple(output_shape)

    def build(self, input_shape: Shape) -> None:
        # A plain layer checks the equation, and works out the shapes of the weights.
        stock = keras.layers.EinsumDense(
            **self._geometry(), kernel_initializer="zeros", name="stock"
        )
        stock.build(input_shape)
        axes = _name_axes(self.equation, len(input_shape))
        batch = axes.inputs[0]
        if axes.outputs[0] != batch or batch in axes.kernel:
            raise ValueError(
                f"The inputs and the outputs of '{self.name}' must start with a batch axis, which "
                f"the kernel lacks. Received: equation={self.equation!r}"
            )
        sizes = dict(zip(axes.kernel, stock.kernel.shape, strict=True))
        self._row_equation = f"{axes.inputs},{batch}{axes.kernel}->{axes.outputs}"
        # The shape in which each array of a sample broadcasts over one row.
        self._input_layout = tuple(sizes.get(axis, 1) for axis in axes.inputs[1:])
        self._output_layout = tuple(sizes.get(axis, 1) for axis in axes.outputs[1:])
        bias_shape = tuple(stock.bias.shape) if self.use_bias else ()
        self._bias_layout = ((1,) * len(axes.outputs) + bias_shape)[-len(self._output_layout) :]
        self._add_weights(
            kernel_shape=tuple(stock.kernel.shape),
            bias_shape=bias_shape,
            fan_in=math.prod(size for axis, size in sizes.items() if axis not in axes.outputs),
        )
        self.input_spec = keras.InputSpec(ndim=len(input_shape))

    def noise_shapes(self) -> dict[str, Shape]:
        if not self.factorized:
            return super().noise_shapes()
        layouts = {"input": self._input_layout, "output": self._output_layout}
        # As in `NoisyDense`, a bias uses the outputs' noise, unless it has other axes.
        if self.use_bias and self._bias_layout != self._output_layout:
            layouts["bias"] = self._bias_layout
        return {name: (math.prod(layout),) for name, layout in layouts.items()}

    def _transform(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.einsum(self.equation, inputs, kernel)

    def _transform_rows(self, inputs: Tensor, kernels: Tensor) -> Tensor:
        return ops.einsum(self._row_equation, inputs, kernels)

    def _apply_factorized(self, inputs: Tensor, noise: LayerSample) -> Tensor:
        before = ops.reshape(noise["input"], (-1, *self._input_layout))
        after = ops.reshape(noise["output"], (-1, *self._output_layout))
        deviation = self._transform(inputs * before, self.kernel_sigma) * after
        outputs = self._apply(inputs, self.kernel, self.bias) + deviation
        if not self.use_bias:
            return outputs
        bias_noise = ops.reshape(noise.get("bias", noise["output"]), (-1, *self._bias_layout))
        return outputs + bias_noise * self.bias_sigma

    def _spread_bias(self, biases: Tensor, outputs: Tensor) -> Tensor:
        return ops.reshape(biases, (-1, *self._bias_layout))

    def _geometry(self) -> dict[str, Any]:
        return {
            "equation": self.equation,
            "output_shape": tuple(self.partial_output_shape),
            "bias_axes": self.bias_axes,
        }

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        axes = _name_axes(self.equation, len(input_shape))
        named = [axis for axis in axes.outputs if axis in self.equation]
        sizes = dict(zip(reversed(named), reversed(self.partial_output_shape), strict=False))
        sizes |= dict(zip(axes.inputs, input_shape, strict=True))
        return tuple(sizes[axis] for axis in axes.outputs)

    def without_noise(self) -> keras.layers.Layer:
        arguments = self._plain_arguments()
        del arguments["use_bias"]
        return keras.layers.EinsumDense(**self._geometry(), **arguments)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | self._geometry()
        del config["use_bias"]
        return config
