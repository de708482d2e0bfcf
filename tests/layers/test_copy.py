from collections import namedtuple

import keras
import numpy as np
import pytest
from keras.ops import convert_to_numpy
from numpy.testing import assert_array_equal

from keras_noisy.layers._copy import attributes, copy_model

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


class Network(keras.Model):
    def __init__(self, hold=list):
        super().__init__()
        self.scale = self.add_weight(shape=(4,), initializer="ones", regularizer="l2")
        self.body = hold([keras.layers.Dense(4), keras.layers.Dense(4)])
        self.heads = {"out": keras.layers.Dense(4)}
        self.finish = self.scaled
        self.activation_function = lambda x: x**3

    def scaled(self, x):
        return x * self.scale

    def call(self, x):
        for layer in self.body:
            x = layer(x)
        return self.finish(self.activation_function(self.heads["out"](x)))


def test_the_copy_of_a_fitted_model_stands_alone():
    model = Network()
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(X, X, verbose=0)
    before = model.predict(X, verbose=0)
    assert attributes(model)["predict_function"] is None
    copy = copy_model(model)
    assert not copy.compiled
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert_array_equal(copy.predict(X, verbose=0), before)
    assert convert_to_numpy(copy.losses[0]) != convert_to_numpy(model.losses[0])
    copy.trainable = False
    assert not copy.trainable_weights and len(model.trainable_weights) == 7


@pytest.mark.parametrize("hold", [tuple, namedtuple("Pair", "first second")._make])
def test_layers_in_a_tuple_are_copied(hold):
    model = Network(hold)
    expected = convert_to_numpy(model(X))
    copy = copy_model(model)
    assert copy.body.__class__ is model.body.__class__
    assert not set(map(id, copy.weights)) & set(map(id, model.weights))
    assert_array_equal(convert_to_numpy(copy(X)), expected)
