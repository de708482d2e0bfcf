"""Says which parts of an observation are images, and makes the convolutions that read them."""

import math
from collections.abc import Iterator

import keras
import numpy as np
from gymnasium.spaces import Box
from keras import initializers, layers

from keras_noisy.envs import Leaf, Spaces
from keras_noisy.layers import layers_by_path

# Filters, size and stride: Mnih et al. (2015) for screens, and one layer for small grids.
_LARGE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_CONVOLUTIONS = ((16, 3, 1),)
# Minimum side lengths. A 2D array needs longer sides, since a few stacked byte vectors are 2D too.
_GRID, _GREY_FRAME, _SCREEN = 5, 16, 36


def is_image(leaf: Leaf) -> bool:
    """Whether a default network convolves `leaf`.

    A `Box` of three or more axes is an image if its height and width are at least 5. One of two
    axes is an image if both are at least 16, and it holds integers with the bounds 0 and 255.
    """
    space = leaf.space
    if not isinstance(space, Box) or len(space.shape) < 2:
        return False
    if len(space.shape) > 2:
        return min(_read(space.shape)[1]) >= _GRID
    pixels = space.dtype.kind in "iu" and np.all((space.low == 0) & (space.high == 255))
    return bool(pixels) and min(space.shape) >= _GREY_FRAME


def is_screen(leaf: Leaf) -> bool:
    """Whether `leaf` is an image that is large enough for three convolutions."""
    return is_image(leaf) and min(_read(leaf.space.shape)[1]) >= _SCREEN


def image_layers(
    leaf: Leaf, seeds: Iterator[int | None], rescale: bool, suffix: str
) -> list[layers.Layer]:
    """Returns the layers from an image to its feature maps. `rescale` takes uint8 to 0..1."""
    space, stack = leaf.space, []
    order, sides, channels = _read(space.shape)
    if rescale and space.dtype == np.uint8 and space.high.max() > 1:
        stack.append(layers.Rescaling(1 / int(space.high.max()), name=f"rescale{suffix}"))
    if order != sorted(order):
        stack.append(layers.Permute([axis + 1 for axis in order], name=f"channels_last{suffix}"))
    if len(order) != 3:
        stack.append(layers.Reshape((*sides, channels), name=f"planes{suffix}"))
    for number, shape in enumerate(_LARGE_CONVOLUTIONS if is_screen(leaf) else _SMALL_CONVOLUTIONS):
        own = {"data_format": "channels_last", "name": f"conv_{number + 1}{suffix}"}
        start = initializers.HeUniform(next(seeds))
        stack.append(layers.Conv2D(*shape, activation="relu", kernel_initializer=start, **own))
    return stack


def describe_images(spaces: Spaces, network: keras.Model) -> dict[str, str]:
    """Describes how a default network reads each image. A saved network may convolve fewer."""
    names, lines = {layer.name for layer in layers_by_path(network).values()}, {}
    for leaf in spaces.leaves:
        if is_image(leaf) and names & {"conv_1", f"conv_1_{leaf.name}"}:
            order, (height, width), channels = _read(leaf.space.shape)
            lines[f"Image '{leaf.name}'"] = (
                f"{leaf.space.shape} is read as {height} x {width} (axes {order[0]} and "
                f"{order[1]}) with {channels} channel{'s' * (channels > 1)}"
            )
    return lines


def _read(shape: tuple[int, ...]) -> tuple[list[int], tuple[int, ...], int]:
    """Returns the axes with the height and width first, those two sizes, and the channels."""
    if len(shape) == 3:
        first = int(shape[0] < min(shape[1:]))
    else:
        # Pick the largest adjacent axes. Ties prefer a square, then a pair followed by one axis.
        first = max(
            range(len(shape) - 1),
            key=lambda i: (min(shape[i : i + 2]), shape[i] == shape[i + 1], i == len(shape) - 3),
        )
    rest = [axis for axis in range(len(shape)) if axis not in (first, first + 1)]
    return [first, first + 1, *rest], shape[first : first + 2], math.prod(shape[i] for i in rest)
