"""The convolutions that read images."""

from typing import NamedTuple

import numpy as np
from keras import initializers, layers

from keras_noisy.envs import Leaf
from keras_noisy.layers import ProductConv2D
from keras_noisy.networks._encoders import Encoder
from keras_noisy.networks._images import image_axes, is_image

# The shortest side that the three convolutions of a screen can take.
_SCREEN_SIDE = 36


class Convolution(NamedTuple):
    filters: int
    size: int
    stride: int


class ImageEncoder(Encoder):
    """Brings an image into the form `(height, width, channels)`, and convolves it once.

    That suits a small grid. For another network, override `convolutions` or `image_layers`.
    """

    convolutions: tuple[Convolution, ...] = (Convolution(filters=16, size=3, stride=1),)
    convolution_class: type[layers.Conv2D] = ProductConv2D
    may_be_one_hot = False

    @classmethod
    def takes(cls, leaf: Leaf) -> bool:
        return is_image(leaf)

    def feature_layers(self) -> list[layers.Layer]:
        flatten = layers.Flatten(name=f"flatten{self.suffix}")
        return [*self._preparing_layers(), *self.image_layers(), flatten]

    def image_layers(self) -> list[layers.Layer]:
        """Returns the layers from a prepared image to its feature maps."""
        return [
            self.convolution_class(
                convolution.filters,
                convolution.size,
                strides=convolution.stride,
                activation="relu",
                kernel_initializer=initializers.HeUniform(next(self.seeds)),
                data_format="channels_last",
                name=f"conv_{number}{self.suffix}",
            )
            for number, convolution in enumerate(self.convolutions, 1)
        ]

    def _preparing_layers(self) -> list[layers.Layer]:
        """Returns the layers that scale bytes to 0..1, and put all channels on the last axis."""
        space = self.leaf.space
        axes = image_axes(space.shape)
        stack = []
        if space.dtype == np.uint8 and space.high.max() > 1 and not self.is_standardized:
            stack.append(layers.Rescaling(1 / int(space.high.max()), name=f"rescale{self.suffix}"))
        if axes.order != sorted(axes.order):
            order = [axis + 1 for axis in axes.order]
            stack.append(layers.Permute(order, name=f"channels_last{self.suffix}"))
        if len(axes.order) != 3:
            shape = (axes.height, axes.width, axes.channels)
            stack.append(layers.Reshape(shape, name=f"planes{self.suffix}"))
        return stack


class ScreenEncoder(ImageEncoder):
    """The three convolutions of Mnih et al. (2015), for an image that is large enough."""

    convolutions = (
        Convolution(filters=32, size=8, stride=4),
        Convolution(filters=64, size=4, stride=2),
        Convolution(filters=64, size=3, stride=1),
    )
    convolution_class = layers.Conv2D
    is_screen = True

    @classmethod
    def takes(cls, leaf: Leaf) -> bool:
        return is_image(leaf) and image_axes(leaf.space.shape).shorter_side >= _SCREEN_SIDE
