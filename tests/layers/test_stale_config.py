"""A converted layer that makes its own sub-layers is never saved or cloned as it was before."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_array_equal

import keras_noisy as kn
from keras_noisy.layers import add_noise, noisy_layers, strip_noise

X = np.ones((2, 4), np.float32)


@keras.saving.register_keras_serializable("stale_config")
class Block(keras.layers.Layer):
    def __init__(self, units=2, **kwargs):
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape):
        self.dense = keras.layers.Dense(self.units, name="own")
        self.dense.build(input_shape)

    def call(self, inputs, training=None):
        return self.dense(inputs, training=training)


@keras.saving.register_keras_serializable("stale_config")
class Net(keras.Model):
    def __init__(self, noisy=False, **kwargs):
        super().__init__(**kwargs)
        self.head = kn.layers.DuelingHead(2, noisy=noisy, name="own")

    def call(self, inputs, training=None):
        return self.head(inputs, training=training)


@keras.saving.register_keras_serializable("stale_config")
class Around(Block):
    """It is given one layer, and makes another."""

    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def build(self, input_shape):
        super().build(input_shape)
        if not self.inner.built:
            self.inner.build(input_shape)

    def call(self, inputs, training=None):
        return super().call(inputs, training) + self.inner(inputs, training=training)

    def get_config(self):
        return super().get_config() | {"inner": keras.saving.serialize_keras_object(self.inner)}

    @classmethod
    def from_config(cls, config):
        return cls(**config | {"inner": keras.saving.deserialize_keras_object(config["inner"])})


def called(model):
    model(X)
    return model


def around():
    given = keras.layers.Dense(2, name="given")
    return keras.Sequential([keras.Input((4,)), Around(given, name="around")])


CONVERTED = {
    "layer": lambda: add_noise(keras.Sequential([keras.Input((4,)), Block()])),
    "model": lambda: add_noise(called(Net())),
    "stripped": lambda: strip_noise(called(Net(noisy=True))),
    "partly given": lambda: add_noise(around()),
    "copied again": lambda: add_noise(add_noise(around(), ["around/own"])),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_saving_and_cloning_refuse_and_the_way_on_works(name, tmp_path):
    model = CONVERTED[name]()
    with pytest.raises(NotImplementedError, match=r"its layers \['own.*`save_weights`"):
        model.save(tmp_path / "model.keras")
    with pytest.raises(NotImplementedError, match="Cannot save or clone"):
        keras.models.clone_model(model)
    for weight in model.weights:
        weight.assign(weight + 1)
    model.save_weights(tmp_path / "model.weights.h5")
    other = CONVERTED[name]()
    other.load_weights(tmp_path / "model.weights.h5")
    for saved, loaded in zip(model.get_weights(), other.get_weights(), strict=True):
        assert_array_equal(saved, loaded)


@pytest.mark.parametrize(
    "convert",
    [lambda model: add_noise(model, ["around/given"]), lambda model: strip_noise(add_noise(model))],
)
def test_a_config_that_still_holds_is_given(convert, tmp_path):
    model = convert(around())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_array_equal(ops.convert_to_numpy(loaded(X)), ops.convert_to_numpy(model(X)))
    for copy in (loaded, keras.models.clone_model(model)):
        assert len(noisy_layers(copy)) == len(noisy_layers(model))


def test_a_conversion_that_was_undone_keeps_the_constructors_arguments():
    model = strip_noise(add_noise(keras.Sequential([keras.Input((4,)), Block(units=3)])))
    assert tuple(keras.models.clone_model(model)(X).shape) == (2, 3)
