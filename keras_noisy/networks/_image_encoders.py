"""The base of the encoders that read images, which is also the one for small grids."""

from typing import NamedTuple

import numpy as np
from keras import initializers, layers

from keras_noisy.envs import Leaf
from keras_noisy.layers import ProductConv2D
from keras_noisy.networks._encoders import Encoder
from keras_noisy.networks._images import image_axes, is_image, is_screen


class Convolution(NamedTuple):
    filters: int
    size: int | tuple[int, ...]
    stride: int | tuple[int, ...]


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

    @property
    def is_screen(self) -> bool:
        return is_screen(self.leaf)

    def feature_layers(self) -> list[layers.Layer]:
        flatten = layers.Flatten(name=f"flatten{self.suffix}")
        return [*self.rescaling_layers(), *self._arranging_layers(), *self.image_layers(), flatten]

    def image_layers(self) -> list[layers.Layer]:
        """Returns the layers from a prepared image to its feature maps."""
        return [
            self.convolve(convolution, f"conv_{number}")
            for number, convolution in enumerate(self.convolutions, 1)
        ]

    def convolve(
        self,
        convolution: Convolution,
        name: str,
        padding: str = "valid",
        activation: str | None = "relu",
    ) -> layers.Layer:
        """Returns a seeded convolution, whose weights start at the size that keeps a variance."""
        initializer_class = initializers.HeUniform if activation else initializers.GlorotUniform
        return self.convolution_class(
            convolution.filters,
            convolution.size,
            strides=convolution.stride,
            padding=padding,
            activation=activation,
            kernel_initializer=initializer_class(next(self.seeds)),
            data_format="channels_last",
            name=f"{name}{self.suffix}",
        )

    def rescaling_layers(self) -> list[layers.Layer]:
        """Returns the layer that scales bytes to 0..1, where no statistics scale them."""
        space = self.leaf.space
        if space.dtype == np.uint8 and space.high.max() > 1 and not self.is_standardized:
            return [layers.Rescaling(1 / int(space.high.max()), name=f"rescale{self.suffix}")]
        return []

    def _arranging_layers(self) -> list[layers.Layer]:
        """Returns the layers that put all channels on the last axis."""
        axes = image_axes(self.leaf.space.shape)
        stack = []
        if axes.order != sorted(axes.order):
            order = [axis + 1 for axis in axes.order]
            stack.append(layers.Permute(order, name=f"channels_last{self.suffix}"))
        if len(axes.order) != 3:
            shape = (axes.height, axes.width, axes.channels)
            stack.append(layers.Reshape(shape, name=f"planes{self.suffix}"))
        return stack


class NamedEncoder(ImageEncoder):
    """An encoder that is selected by more than the part's space, as by the argument `encoder`."""

    @classmethod
    def takes(cls, leaf: Leaf) -> bool:
        return False
