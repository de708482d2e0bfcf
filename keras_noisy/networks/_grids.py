"""The encoder for a grid with too many cells to learn each by itself."""

from keras import layers

from keras_noisy.layers import Blur
from keras_noisy.networks._image_encoders import NamedEncoder

_BLUR_CELLS = 3.0


class BlurredEncoder(NamedEncoder):
    """Convolves once, and blurs. A pattern that is learned in one place then counts in others."""

    def image_layers(self) -> list[layers.Layer]:
        return [*super().image_layers(), Blur(_BLUR_CELLS, name=f"blur{self.suffix}")]
