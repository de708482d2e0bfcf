"""Gives a trained layer noise that is small enough to keep what it has learned."""

import keras
import numpy as np
from keras import initializers, ops
from keras.layers import Layer

from keras_noisy.layers._affine import NoisyAffine
from keras_noisy.layers._inspect import layers_by_path, read

#: Each sigma of a trained layer starts at this share of its weight's size. A share suits inputs
#: in any units, and an absolute sigma does not.
_SIGMA_SHARE = 0.02
_AFFINE = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Conv1D, keras.layers.Conv2D)
_CONSTANT_INITIALIZERS = (initializers.Zeros, initializers.Ones, initializers.Constant)


def is_trained(layer: Layer) -> bool:
    """Whether a kernel in `layer`, or below it, has left its starting values."""
    parts = layers_by_path(layer).values()
    return any(_has_moved(part) for part in parts if isinstance(part, _AFFINE) and part.built)


def shrink_sigma(layer: Layer) -> None:
    """Sets each sigma in `layer`, or below it, to a small share of its weight."""
    for part in layers_by_path(layer).values():
        if isinstance(part, NoisyAffine) and part.built:
            for mean, sigma in part.means_and_sigmas().values():
                sigma.assign(_SIGMA_SHARE * ops.abs(mean))


def _has_moved(layer: Layer) -> bool:
    if layer.lora_enabled:
        return True
    # Training moves a bias too. Unlike a random kernel, its start is known in a loaded model.
    bias = layer.bias
    if bias is not None and isinstance(layer.bias_initializer, _CONSTANT_INITIALIZERS):
        return not _equal(bias, layer.bias_initializer(bias.shape, bias.dtype))
    # An initializer object gives the same values each time that it is used.
    same_start = {"kernel_initializer": layer.kernel_initializer, "activation": None}
    untrained = type(layer).from_config(layer.get_config() | same_start)
    untrained.build_from_config(layer.get_build_config())
    return not _equal(layer.kernel, untrained.kernel)


def _equal(weight: keras.Variable, start: keras.Variable) -> bool:
    return np.array_equal(read(weight), ops.convert_to_numpy(start))
