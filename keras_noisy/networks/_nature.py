"""The encoder of the DQN paper."""

from keras import layers

from keras_noisy.networks._image_encoders import Convolution, NamedEncoder


class NatureEncoder(NamedEncoder):
    """The three convolutions of Mnih et al. (2015)."""

    convolutions = (
        Convolution(filters=32, size=8, stride=4),
        Convolution(filters=64, size=4, stride=2),
        Convolution(filters=64, size=3, stride=1),
    )
    convolution_class = layers.Conv2D
    screen_widths = (512,)

    def image_layers(self) -> list[layers.Layer]:
        # Without padding, nothing would be left of an image that is smaller than a screen.
        padding = "valid" if self.is_screen else "same"
        return [
            self.convolve(convolution, f"conv_{number}", padding=padding)
            for number, convolution in enumerate(self.convolutions, 1)
        ]
