"""`add_noise` and `strip_noise` keep the function of a user's own layer, or refuse."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_noisy as kn


class Negated(kn.layers.NoisyDense):
    def call(self, inputs, training=None):
        return -super().call(inputs, training=training)


class Gain(keras.layers.Layer):
    def build(self, input_shape):
        self.gain = self.add_weight(input_shape[1:], "ones", name="gain")

    def call(self, inputs):
        return inputs * self.gain


class MisnamedGain(kn.layers.NoisyLayer):
    plain_classes = (Gain,)

    def build(self, input_shape):
        self.mean = self.add_weight(input_shape[1:], "zeros", name="mean")
        self.sigma = self.add_weight(input_shape[1:], "ones", name="sigma")

    def call(self, inputs):
        return inputs * self.mean


def test_a_subclass_with_its_own_call_keeps_its_function():
    model = keras.Sequential([keras.Input((3,)), Negated(2)])
    inputs = np.ones((4, 3), np.float32)
    clean = ops.convert_to_numpy(model(inputs))
    stripped = kn.layers.strip_noise(model)
    np.testing.assert_allclose(
        ops.convert_to_numpy(stripped(inputs, training=True)), clean, atol=1e-6
    )
    assert not np.allclose(ops.convert_to_numpy(model(inputs, training=True)), clean)


@pytest.mark.parametrize(
    ("convert", "layer_class"), [(kn.layers.add_noise, Gain), (kn.layers.strip_noise, MisnamedGain)]
)
def test_a_weight_with_no_partner_is_refused(convert, layer_class):
    model = keras.Sequential([keras.Input((3,)), layer_class()])
    with pytest.raises(ValueError, match="would lose weights"):
        convert(model)
