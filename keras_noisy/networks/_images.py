"""Says which parts of an observation are images, and which axes are their sides."""

import math
from typing import NamedTuple

import keras
import numpy as np
from gymnasium.spaces import Box

from keras_noisy.envs import Leaf, Spaces
from keras_noisy.layers import SubtractBackground, layers_by_path

# The shortest side of an image.
_GRID_SIDE = 5
# An array of two axes needs longer sides, since a few stacked byte vectors have two axes too.
_GREY_FRAME_SIDE = 16
# The shortest side of an image that makes an update cost several times as much as a vector does.
_LARGE_SIDE = 8
# The shortest side of a screen. A smaller image is a grid.
_SCREEN_SIDE = 36


class ImageAxes(NamedTuple):
    """How an array is read as an image.

    Attributes:
        order: The array's axes: that of the height, that of the width, and then the others.
        channels: The size of those other axes together.
    """

    order: list[int]
    height: int
    width: int
    channels: int

    @property
    def shorter_side(self) -> int:
        return min(self.height, self.width)


def is_image(leaf: Leaf) -> bool:
    """Whether a default network convolves `leaf`.

    A `Box` of three or more axes is an image if its height and width are at least 5. One of two
    axes is an image if both are at least 16, and it holds integers with the bounds 0 and 255.
    """
    space = leaf.space
    if not isinstance(space, Box) or len(space.shape) < 2:
        return False
    if len(space.shape) > 2:
        return image_axes(space.shape).shorter_side >= _GRID_SIDE
    pixels = space.dtype.kind in "iu" and np.all((space.low == 0) & (space.high == 255))
    return bool(pixels) and min(space.shape) >= _GREY_FRAME_SIDE


def is_screen(leaf: Leaf) -> bool:
    """Whether `leaf` is an image of pixels, each of which says little, and not a grid of cells."""
    return is_image(leaf) and image_axes(leaf.space.shape).shorter_side >= _SCREEN_SIDE


def is_large_image(leaf: Leaf) -> bool:
    """Whether `leaf` is a screen, or a grid whose sides are at least 8."""
    return is_image(leaf) and image_axes(leaf.space.shape).shorter_side >= _LARGE_SIDE


def has_screen(spaces: Spaces) -> bool:
    return any(map(is_screen, spaces.leaves))


def has_large_image(spaces: Spaces) -> bool:
    return any(map(is_large_image, spaces.leaves))


def channels_last_space(space: Box) -> Box:
    """Returns an image's space in the form `(height, width, channels)`."""
    axes = image_axes(space.shape)
    shape = (axes.height, axes.width, axes.channels)
    low = space.low.transpose(axes.order).reshape(shape)
    high = space.high.transpose(axes.order).reshape(shape)
    return Box(low, high, dtype=space.dtype.type)


def background_layer(network: keras.Model, leaf: Leaf) -> SubtractBackground | None:
    """Returns the layer with which a default network takes the background off `leaf`, if any."""
    for layer in network.layers:
        is_for_leaf = layer.name in ("standardize", f"standardize_{leaf.name}")
        if is_for_leaf and isinstance(layer, SubtractBackground):
            return layer
    return None


def describe_images(spaces: Spaces, network: keras.Model, has_encoder: bool) -> dict[str, str]:
    """Describes how a default network reads each image. A saved network may convolve fewer."""
    names = {layer.name for layer in layers_by_path(network).values()}
    lines = {}
    for leaf in spaces.leaves:
        is_convolved = has_encoder or names & {"conv_1", f"conv_1_{leaf.name}"}
        if is_image(leaf) and is_convolved:
            axes = image_axes(leaf.space.shape)
            plural = "s" if axes.channels > 1 else ""
            lines[f"Image '{leaf.name}'"] = (
                f"{leaf.space.shape} is read as {axes.height} x {axes.width} (axes {axes.order[0]} "
                f"and {axes.order[1]}) with {axes.channels} channel{plural}"
            )
    return lines


def image_axes(shape: tuple[int, ...]) -> ImageAxes:
    """Finds the two adjacent axes that are the height and the width."""
    if len(shape) == 3:
        has_channels_first = shape[0] < min(shape[1:])
        first = 1 if has_channels_first else 0
    else:
        # Pick the largest adjacent axes. Ties prefer a square, then a pair followed by one axis.
        first = max(
            range(len(shape) - 1),
            key=lambda i: (min(shape[i : i + 2]), shape[i] == shape[i + 1], i == len(shape) - 3),
        )
    rest = [axis for axis in range(len(shape)) if axis not in (first, first + 1)]
    return ImageAxes(
        order=[first, first + 1, *rest],
        height=shape[first],
        width=shape[first + 1],
        channels=math.prod(shape[axis] for axis in rest),
    )
