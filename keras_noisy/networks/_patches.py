"""The encoder that a CPU can afford for a screen."""

import math

from keras import layers

from keras_noisy._common import limits
from keras_noisy.envs import Leaf
from keras_noisy.layers import SubtractBackground
from keras_noisy.networks._image_encoders import Convolution, ImageEncoder
from keras_noisy.networks._images import image_axes, is_screen

# The last feature map has about this many cells along each side.
_CELLS = 7
_FILTERS = (16, 32)
# A batch of 32 transitions has 64 images, and each of their values becomes a float32.
_BATCH_BYTES_PER_VALUE = 64 * 4


class PatchEncoder(ImageEncoder):
    """Takes the background off, and applies two convolutions whose stride is their size.

    Each is a reshape and one matrix product. For 84 x 84 pixels they are 4 x 4 and 3 x 3.
    """

    standardizer_class = SubtractBackground

    @classmethod
    def takes(cls, leaf: Leaf) -> bool:
        return is_screen(leaf)

    def image_layers(self) -> list[layers.Layer]:
        shape = self.leaf.space.shape
        limits.require_within(
            limit=limits.NETWORK_BYTES,
            size=math.prod(shape) * _BATCH_BYTES_PER_VALUE,
            what=f"In the default network, a batch of 32 transitions with images of {shape}",
            way_on="Shrink the observations with a wrapper, or pass a network of your own.",
        )
        axes = image_axes(shape)
        heights = _patch_sides(axes.height)
        widths = _patch_sides(axes.width)
        stack = []
        for number, (filters, *size) in enumerate(zip(_FILTERS, heights, widths, strict=True), 1):
            convolution = Convolution(filters, size=tuple(size), stride=tuple(size))
            # Without padding, the pixels that fill no whole patch would go unseen.
            stack.append(self.convolve(convolution, f"conv_{number}", padding="same"))
        return stack


def _patch_sides(side: int) -> tuple[int, int]:
    """Returns the patch's side in each of the two layers, given a side of the image."""
    shrinkage = max(1.0, side / _CELLS)
    second = math.floor(math.sqrt(shrinkage))
    return round(shrinkage / second), second
