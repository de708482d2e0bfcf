"""The residual encoder of the IMPALA paper."""

import keras
from keras import layers

from keras_noisy.networks._image_encoders import Convolution, NamedEncoder

_FILTERS = (16, 32, 32)
_BLOCKS = 2


class ImpalaEncoder(NamedEncoder):
    """The deep network of Espeholt et al. (2018).

    Each of three stages is a convolution, a pooling that halves the sides, and two residual blocks.
    """

    convolution_class = layers.Conv2D

    def image_layers(self) -> list[layers.Layer]:
        stack = []
        for stage, filters in enumerate(_FILTERS, 1):
            stack.append(self._linear(filters, f"conv_{stage}"))
            name = f"pool_{stage}{self.suffix}"
            stack.append(
                layers.MaxPooling2D(3, 2, padding="same", data_format="channels_last", name=name)
            )
            for block in range(1, _BLOCKS + 1):
                stack.append(self._residual_block(filters, f"block_{stage}_{block}"))
        return [*stack, layers.Activation("relu", name=f"maps{self.suffix}")]

    def _residual_block(self, filters: int, name: str) -> keras.Model:
        inputs = keras.Input((None, None, filters))
        x = layers.Activation("relu", name="relu_1")(inputs)
        x = self._linear(filters, "first")(x)
        x = layers.Activation("relu", name="relu_2")(x)
        x = self._linear(filters, "second")(x)
        outputs = layers.Add(name="sum")([inputs, x])
        return keras.Model(inputs, outputs, name=f"{name}{self.suffix}")

    def _linear(self, filters: int, name: str) -> layers.Layer:
        convolution = Convolution(filters, size=3, stride=1)
        return self.convolve(convolution, name, padding="same", activation=None)
