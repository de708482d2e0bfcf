"""The weights next to a change of units, and how they move so that no output does."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_noisy.layers import PosteriorHead, Prior, layers_by_path

Tensor = Any
#: New values for variables, by the `id` of each.
Values = dict[int, tuple[keras.Variable, Tensor]]
#: Maps the `id` of a layer or a variable to its counterpart, such as that of a target network.
Counterparts = Mapping[int, Any]

#: These bring their inputs near to 1 by themselves.
SELF_SCALING = layers.BatchNormalization, layers.Normalization, layers.Rescaling


@dataclasses.dataclass(frozen=True, eq=False)
class Affine:
    """A layer that begins with `inputs @ kernel + bias`, or with such a convolution.

    Attributes:
        hosts: The layer, and any that runs it at each position: an RNN, or a `TimeDistributed`.
        kernels: The kernel, and its sigma.
        bias: `None` if it has none, or if none can stand for an offset of its inputs.
        others: The further weights that its outputs are proportional to.
        axis: The kernels' axis of the input features.
    """

    hosts: tuple[layers.Layer, ...]
    kernels: tuple[keras.Variable, ...]
    bias: keras.Variable | None
    others: tuple[keras.Variable, ...]
    axis: int

    @property
    def layer(self) -> layers.Layer:
        return self.hosts[0]

    @property
    def has_channels_first(self) -> bool:
        return getattr(self.layer, "data_format", None) == "channels_first"

    @property
    def variables(self) -> list[keras.Variable]:
        return [x for x in (*self.kernels, self.bias, *self.others) if x is not None]

    def counterpart(self, found: Counterparts) -> "Affine | None":
        """Returns the same in a copy of the model, if the copy has it."""
        if id(self.kernels[0] if self.kernels else self.layer) not in found:
            return None
        return Affine(
            hosts=tuple(found[id(host)] for host in self.hosts if id(host) in found),
            kernels=tuple(found[id(x)] for x in self.kernels if id(x) in found),
            bias=found.get(id(self.bias)),
            others=tuple(found[id(x)] for x in self.others if id(x) in found),
            axis=self.axis,
        )

    def for_new_inputs(self, values: Values, ratio: Tensor, offset: Tensor) -> None:
        """Changes `values` for inputs `new`, where the layer had got `new * ratio + offset`."""
        kernel = current(values, self.kernels[0])
        shape = (-1,) + (1,) * (kernel.shape.rank - 1 - self.axis)
        if self.bias is not None:
            # A GPU would round a matrix product to fewer digits than this sum.
            terms = kernel * tf.reshape(tf.cast(offset, kernel.dtype), shape)
            added = tf.reduce_sum(terms, list(range(self.axis + 1)))
            if tuple(self.bias.shape) == (2, *added.shape):  # A GRU's second bias is the state's.
                added = tf.stack([added, tf.zeros_like(added)])
            values[id(self.bias)] = self.bias, current(values, self.bias) + added
        factor = tf.reshape(tf.cast(ratio, kernel.dtype), shape)
        for variable in self.kernels:
            values[id(variable)] = variable, current(values, variable) * factor

    def scale_outputs(self, values: Values, factor: Tensor) -> None:
        for variable in self.variables:
            value = current(values, variable)
            values[id(variable)] = variable, value * tf.cast(factor, value.dtype)

    def shift_outputs(self, values: Values, amount: float) -> None:
        assert self.bias is not None
        values[id(self.bias)] = self.bias, current(values, self.bias) + amount


def current(values: Values, variable: keras.Variable) -> tf.Tensor:
    if id(variable) in values:
        return values[id(variable)][1]
    return tf.convert_to_tensor(variable.value)


def assign(values: Values) -> None:
    for variable, value in values.values():
        variable.value.assign(value, read_value=False)


def with_counterparts(affine: Affine, copies: Iterable[Counterparts]) -> list[Affine]:
    found = [affine.counterpart(copy) for copy in copies]
    return [affine, *(x for x in found if x is not None)]


def affines_of(model: layers.Layer) -> list[Affine]:
    """Returns the layers that have a kernel, and with no kernel those that scale by themselves."""
    every = list(layers_by_path(model).values())
    runners = [(layer.cell, layer) for layer in every if isinstance(layer, layers.RNN)]
    runners += [(x.layer, x) for x in every if isinstance(x, layers.TimeDistributed)]
    found = []
    for layer in every:
        hosts = (layer, *(runner for inner, runner in runners if inner is layer))
        kernels = _variables(layer, "kernel", "kernel_sigma")
        if isinstance(layer, Prior):
            found.append(Affine(hosts, (layer.frequency,), layer.phase, others=(), axis=0))
        elif isinstance(layer, SELF_SCALING):
            found.append(Affine(hosts, kernels=(), bias=None, others=(), axis=0))
        elif _variables(layer, "depthwise_kernel"):
            found.append(
                Affine(hosts, (layer.depthwise_kernel,), bias=None, others=(), axis=layer.rank)
            )
        elif _variables(layer, "kernel"):
            others = _variables(layer, "bias_sigma")
            if isinstance(layer, PosteriorHead):
                others += (layer.prior.amplitude,)
            [bias] = _variables(layer, "bias") or [None]
            axis = kernels[0].ndim - 2 if hasattr(layer, "strides") else 0
            found.append(Affine(hosts, kernels, bias, others, axis))
    return found


def could_show_training(layer: layers.Layer) -> bool:
    is_zero = isinstance(getattr(layer, "bias_initializer", None), keras.initializers.Zeros)
    return is_zero and bool(_variables(layer, "bias"))


def hosts_of(affines: list[Affine]) -> list[layers.Layer]:
    return [host for affine in affines for host in affine.hosts]


def shows_training(layer: layers.Layer) -> bool:
    """Whether a weight that starts as a constant has left it."""
    for sigma in _variables(layer, "bias_sigma"):
        values = sigma.numpy()
        if values.min() != values.max():
            return True
    if getattr(layer, "unit_forget_bias", False):  # A part of such a bias starts at 1.
        return any((bias.numpy() % 1).any() for bias in _variables(layer, "bias"))
    return any(
        variable.numpy().any()
        for name in ("bias", "beta")
        if isinstance(getattr(layer, f"{name}_initializer", None), keras.initializers.Zeros)
        for variable in _variables(layer, name)
    )


def _variables(layer: layers.Layer, *names: str) -> tuple[keras.Variable, ...]:
    found = [getattr(layer, name, None) for name in names] if layer.built else []
    return tuple(x for x in found if isinstance(x, keras.Variable) and "float" in x.dtype)
