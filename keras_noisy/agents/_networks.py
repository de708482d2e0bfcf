"""Pieces of the default networks. They depend on the spaces alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from gymnasium.spaces import Box
from keras import layers

from keras_noisy.agents._encoder import encoded_shape
from keras_noisy.envs._spaces import Leaf, Spaces
from keras_noisy.layers import NoisyDense

Seeds = Iterator[int | None]

# Filters, size and stride: Mnih et al. (2015) for screens, and one layer for small grids.
_LARGE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_CONVOLUTIONS = ((16, 3, 1),)
# A wider bound stands for "unbounded" more often than it tells the scale.
_WIDEST_BOUND = 1000


def observe(
    spaces: Spaces, seeds: Seeds, rescale: bool = True, recurrent: bool = False
) -> tuple[Any, keras.KerasTensor]:
    """Returns the inputs for `spaces`, and one vector of features of them.

    Images go through convolutions. With `rescale`, very narrow or wide ranges become [-1, 1].
    """
    leaves = [leaf for leaf in spaces.leaves if leaf is not spaces.mask_leaf] or spaces.leaves
    time = (None,) if recurrent else ()
    inputs = [
        keras.Input((*time, *(encoded_shape(x) or (1,))), name=f"input_{x.name}") for x in leaves
    ]
    features = []
    for leaf, x in zip(leaves, inputs, strict=True):
        suffix = "" if len(leaves) == 1 else f"_{leaf.name}"
        for layer in _feature_layers(leaf, seeds, rescale, suffix):
            if recurrent and len(x.shape) > 3:
                layer = layers.TimeDistributed(layer, name=f"each_{layer.name}")
            x = layer(x)
        features.append(x)
    if len(leaves) == 1:
        return inputs[0], features[0]
    return inputs, layers.Concatenate(name="features")(features)


def has_screen(spaces: Spaces) -> bool:
    """Whether the observation has an image that is large enough for three convolutions."""
    return any(_image_side(leaf) >= 36 for leaf in spaces.leaves)


def hidden_layers(
    x: keras.KerasTensor,
    widths: Sequence[int],
    seeds: Seeds,
    *,
    noisy: bool = False,
    normalize: bool = True,
) -> keras.KerasTensor:
    """Applies dense layers. With `noisy` the last is noisy, as the NoisyNet paper has it."""
    for number, width in enumerate(widths, 1):
        x = dense(width, next(seeds), noisy and number == len(widths), f"hidden_{number}")(x)
        if normalize:
            x = layers.LayerNormalization(epsilon=1e-5, name=f"norm_{number}")(x)
        x = layers.Activation("relu", name=f"relu_{number}")(x)
    return x


def memory_layer(units: int, seeds: Seeds) -> layers.Layer:
    return layers.GRU(
        units,
        return_sequences=True,
        kernel_initializer=keras.initializers.GlorotUniform(next(seeds)),
        recurrent_initializer=keras.initializers.Orthogonal(seed=next(seeds)),
        seed=next(seeds),
        name="memory",
    )


def dense(units: int, seed: int | None, noisy: bool, name: str) -> layers.Layer:
    if noisy:
        return NoisyDense(units, seed=seed, name=name)
    return layers.Dense(
        units,
        kernel_initializer=keras.initializers.GlorotUniform(seed),
        # With no bias, LayerNormalization would make the layer blind to its input's size.
        bias_initializer=keras.initializers.RandomUniform(-0.1, 0.1, seed and seed + 1),
        name=name,
    )


def _feature_layers(leaf: Leaf, seeds: Seeds, rescale: bool, suffix: str) -> list[layers.Layer]:
    space, side, stack = leaf.space, _image_side(leaf), []
    if side:
        if rescale and space.dtype == np.uint8 and space.high.max() > 1:
            stack.append(layers.Rescaling(1 / int(space.high.max()), name=f"rescale{suffix}"))
        if space.shape[0] < space.shape[-1] and space.shape[0] < space.shape[1]:
            stack.append(layers.Permute((2, 3, 1), name=f"channels_last{suffix}"))
        for index, shape in enumerate(_LARGE_CONVOLUTIONS if side >= 36 else _SMALL_CONVOLUTIONS):
            stack.append(
                layers.Conv2D(
                    *shape,
                    activation="relu",
                    kernel_initializer=keras.initializers.HeUniform(next(seeds)),
                    data_format="channels_last",
                    name=f"conv_{index + 1}{suffix}",
                )
            )
    if len(encoded_shape(leaf)) > 1:
        stack.append(layers.Flatten(name=f"flatten{suffix}"))
    if rescale and not side and isinstance(space, Box):
        low, high = (np.ravel(bound).astype(np.float64) for bound in (space.low, space.high))
        bounded = (np.maximum(-low, high) <= _WIDEST_BOUND) & (high > low)
        # Generous bounds would shrink the usual values, and flags are best left sparse.
        bounded &= (high - low < 1) | (high - low > 64)
        if bounded.any():
            low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
            scale, offset = 2 / (high - low), (high + low) / (low - high)
            stack.append(layers.Rescaling(scale.tolist(), offset.tolist(), name=f"rescale{suffix}"))
    return stack


def _image_side(leaf: Leaf) -> int:
    """Returns the shorter side of an image, or 0 for anything else."""
    shape = leaf.space.shape
    if not isinstance(leaf.space, Box) or len(shape) != 3:
        return 0
    side = min(shape[1:] if shape[0] < min(shape[1:]) else shape[:2])
    return side if side >= 5 else 0
