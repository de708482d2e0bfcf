import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.layers import ProductConv2D
from keras_noisy.runtime import op_types, trace

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It is traced.")

IMAGES = np.random.default_rng(0).normal(size=(2, 7, 9, 3)).astype("float32")


def outputs_and_gradients(layer, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = layer(images)
        loss = tf.reduce_sum(tf.sin(outputs))
    return [outputs, *tape.gradient(loss, [images, layer.kernel.value, layer.bias.value])]


@pytest.mark.parametrize(
    ("geometry", "is_product"),
    [
        ({"kernel_size": (3, 2)}, True),
        ({"kernel_size": (7, 3), "strides": (7, 3)}, True),
        ({"kernel_size": (3, 2), "strides": (3, 2)}, True),  # A row and a column are left over.
        ({"kernel_size": (5, 2), "strides": (5, 2), "padding": "same"}, True),
        ({"kernel_size": 3, "strides": 2}, False),
        ({"kernel_size": 3, "padding": "same"}, False),
    ],
)
def test_it_computes_what_the_stock_layer_does(geometry, is_product):
    ours = ProductConv2D(4, bias_initializer="random_normal", **geometry)
    stock = keras.layers.Conv2D(4, **geometry)
    ours.build(IMAGES.shape)
    stock.build(IMAGES.shape)
    stock.set_weights(ours.get_weights())
    traced = trace(lambda images: outputs_and_gradients(ours, images), [IMAGES])
    assert ("Conv2D" not in op_types(traced.graph)) == is_product
    expected = outputs_and_gradients(stock, tf.constant(IMAGES))
    for found, wanted in zip(traced(IMAGES), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-4)


def test_it_takes_the_stock_layers_weight_file_and_noise(tmp_path):
    def model(layer_class):
        return keras.Sequential([keras.Input((7, 9, 3)), layer_class(4, 3, name="conv")])

    stock = model(keras.layers.Conv2D)
    stock.save_weights(tmp_path / "stock.weights.h5")
    ours = model(ProductConv2D)
    ours.load_weights(tmp_path / "stock.weights.h5")
    noisy = kn.layers.add_noise(ours, layers="conv")
    assert isinstance(noisy.get_layer("conv"), kn.layers.NoisyConv2D)
    assert_allclose(noisy(IMAGES), stock(IMAGES), atol=1e-6)
