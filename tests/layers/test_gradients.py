import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.layers._lookup import product

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It is traced.")

X = np.eye(16, 256, dtype="f")


def traced():
    layer, kernel = kn.layers.LayerNormalization(), np.random.default_rng(0).normal(size=(256, 3))
    layer.build((16, 3))

    def first_column(x):
        return layer(product(x, tf.constant(kernel, "float32")))[:, 0]

    return first_column, tf.function(first_column, autograph=False).get_concrete_function(X)


def test_a_custom_gradient_lasts_as_long_as_its_graph():
    functions, x, found = traced(), tf.constant(X), []
    gc.collect()
    for function in functions:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        found.append(tape.gradient(y, x))
    assert_allclose(found[1], found[0], rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(
    tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22),
    reason="An older `tf.custom_gradient` holds the result itself.",
)
def test_a_custom_gradient_lets_its_graph_be_freed():
    graph = weakref.ref(traced()[1].graph)
    gc.collect()
    assert graph() is None
