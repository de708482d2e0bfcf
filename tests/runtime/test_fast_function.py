import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from numpy.testing import assert_allclose

from keras_noisy.runtime import _numpy_ops
from keras_noisy.runtime._fast_function import FastFunction
from keras_noisy.runtime._snapshot import Snapshot

ACTIVATIONS = "relu relu6 leaky_relu elu selu silu sigmoid tanh softplus softsign softmax"


class Gate(layers.Layer):
    """A user's own layer."""

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        left, right = ops.split(x * self.gain, 2, axis=-1)
        return ops.concatenate([ops.sin(left[..., ::-1]), ops.clip(right, -0.01, 0.01)], -1)


STACKS = {
    "activations": lambda: [layers.Dense(4, name) for name in ACTIVATIONS.split()],
    "norms": lambda: [
        layers.LayerNormalization(),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
    ],
    "convolutions": lambda: [
        layers.Conv2D(3, 3, strides=2, padding="same"),
        layers.Conv2D(2, (2, 1)),
        layers.Permute((3, 1, 2)),
        layers.Flatten(),
    ],
    "pooling": lambda: [layers.ZeroPadding2D(), layers.GlobalAveragePooling2D()],
    "custom": lambda: [Gate(), layers.Dense(2)],
}


def fast(model, fallback="xla"):
    x = np.random.randn(2, 6, 5, 4).astype("float32")
    model(x)
    snapshot = Snapshot(model.weights)
    return FastFunction(lambda x: [model(x)], [x], snapshot, fallback), snapshot


def assert_agrees(function, model):
    x = np.random.randn(2, 6, 5, 4).astype("float32")
    assert_allclose(function.call(x)[0], model(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", STACKS)
def test_numpy_agrees_with_tensorflow_before_and_after_set_weights(name):
    model = keras.Sequential(STACKS[name]())
    function, snapshot = fast(model)
    assert function.description == "NumPy"
    assert_agrees(function, model)
    model.set_weights([np.random.rand(*weight.shape) / 2 for weight in model.get_weights()])
    snapshot.expire()
    assert_agrees(function, model)


def test_an_unknown_op_falls_back_and_says_why():
    model = keras.Sequential([layers.Lambda(lambda x: tf.math.lgamma(x * x + 1))])
    function, _ = fast(model)
    assert function.description == "XLA, since the op Lgamma has no NumPy translation"
    assert_agrees(function, model)


def test_a_wrong_translation_is_caught(monkeypatch):
    monkeypatch.setitem(_numpy_ops.RULES, "Tanh", _numpy_ops.RULES["Sin"])
    model = keras.Sequential([layers.Dense(3, "tanh")])
    function, _ = fast(model, "graph")
    assert function.description == "graph, since its NumPy translation gave other results"
    assert_agrees(function, model)


def test_a_large_network_runs_in_tensorflow():
    function, _ = fast(keras.Sequential([layers.Dense(512), layers.Dense(512)]))
    assert "TensorFlow to be faster" in function.description
