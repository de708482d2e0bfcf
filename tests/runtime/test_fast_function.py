import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers, ops
from numpy.testing import assert_allclose

import keras_noisy as kn
from keras_noisy.runtime import _numpy_ops, trace
from keras_noisy.runtime._fast_function import FastFunction
from keras_noisy.runtime._numpy_graph import NumpyGraph
from keras_noisy.runtime._snapshot import Snapshot, WeightsVersion
from tests.helpers import Counter, linear

ACTIVATIONS = "relu relu6 leaky_relu elu gelu selu silu sigmoid tanh softplus softsign softmax"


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
    snapshot = Snapshot(model.weights, WeightsVersion())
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
    snapshot.version.advance()
    assert_agrees(function, model)


def test_a_sigmoid_keeps_tiny_results():
    function = choice(lambda x: [tf.sigmoid(x)], [0, 0, 0])
    assert function.description == "NumPy"
    assert_allclose(function.call(np.float32([-50, 0, 200]))[0], [np.exp(-50), 0.5, 1], rtol=1e-5)


def test_linear_ops_after_a_product_are_folded_into_it():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5), kn.layers.DuelingHead(3)])
    snapshot = Snapshot(model.weights, WeightsVersion())
    x, gain = np.random.randn(2, 4).astype("float32"), np.float32([1, 2, 3])
    graph = NumpyGraph(trace(lambda x, y: [1 - model(x) * y], [x, gain]), [x, gain], snapshot, 1)
    assert graph.calls == 2  # One product, and one sum.
    assert_allclose(graph(x + 1, gain)[0], 1 - model(x + 1) * gain, atol=1e-5)
    assert_allclose(graph(x, -gain)[0], 1 + model(x) * gain, atol=1e-5)
    model.set_weights([np.random.rand(*weight.shape) for weight in model.get_weights()])
    snapshot.version.advance()
    assert_allclose(graph(x, gain)[0], 1 - model(x) * gain, atol=1e-5)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y - tf.reduce_mean(y, 0, keepdims=True),
        lambda y: y * tf.constant([[1.0], [2.0], [3.0]]),
        lambda y: 2 / (y + 9),
        lambda y: y * y,
        lambda y: tf.reduce_sum(y, 1) + y,
        lambda y: tf.reshape(y, (1, 9)) + 1,
    ],
)
def test_ops_that_mix_rows_or_are_not_linear_stay_right(after):
    kernel = tf.constant(np.random.randn(3, 3), "float32")
    first, second = np.random.randn(2, 3, 3).astype("float32")
    function = choice(lambda x: [after(x @ kernel + 1)], first)
    assert function.description == "NumPy"
    assert_allclose(function.call(second)[0], after(second @ kernel + 1), rtol=1e-4, atol=1e-5)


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


def choice(function, x):
    return FastFunction(function, [np.array(x, "float32")], Snapshot([], WeightsVersion()), "graph")


def replace_rule(monkeypatch, op, function):
    monkeypatch.setitem(_numpy_ops.RULES, op, lambda node: (function, [0]))


def lowest(x):
    return x.argmin(-1).astype("int32")


def last_highest(x):
    return (x.shape[-1] - 1 - x[..., ::-1].argmax(-1)).astype("int32")


@pytest.mark.parametrize(
    ("wrong", "values"),
    [(lowest, [[1, 3, 2]]), (lowest, [[0, 0, 0], [1, 3, 2]]), (last_highest, [[0, 0, 0]])],
)
def test_a_wrong_argmax_is_caught_even_beside_exact_ties(wrong, values, monkeypatch):
    def function(x):
        return [kn.losses.best_action(x), x]

    assert choice(function, values).description == "NumPy"
    replace_rule(monkeypatch, "ArgMax", wrong)
    assert choice(function, values).description.endswith("gave other results")


@pytest.mark.parametrize("chooses", [False, True])
def test_another_wrong_integer_op_is_caught(chooses, monkeypatch):
    def function(x):
        return [-(kn.losses.best_action(x) if chooses else tf.cast(x, tf.int32)), x]

    replace_rule(monkeypatch, "Neg", np.abs)
    assert choice(function, [[1, 3, 2]]).description.endswith("gave other results")


@pytest.mark.parametrize(("error", "is_rounding"), [(1e-7, True), (0.1, False)])
def test_only_rounding_may_break_a_tie_the_other_way(error, is_rounding, monkeypatch):
    def function(x):  # No output holds the masked values, and the highest value is illegal.
        return [kn.losses.best_action(tf.abs(x), tf.constant([[True, True, False]])), x]

    replace_rule(monkeypatch, "Abs", lambda x: np.abs(x) + np.float32([0, error, 0]))
    fast = choice(function, [[1, 1, 5]])
    assert (fast.description == "NumPy") == is_rounding
    assert fast.call(np.float32([[1, 1, 5]]))[0].tolist() == [1 if is_rounding else 0]


@pytest.mark.parametrize(
    ("values", "wrong", "path"),
    [([0, 0, 0], False, "NumPy"), ([1, 3, 2], False, "NumPy"), ([1, 3, 2], True, "other results")],
)
def test_an_agent_acts_greedily_whether_or_not_argmax_is_right(values, wrong, path, monkeypatch):
    if wrong:
        replace_rule(monkeypatch, "ArgMax", lowest)
    env = Counter()
    agent = kn.agents.DQN(linear(values))
    lines = []
    env.action_space = spaces.Discrete(3)
    agent.compile(jit_compile=False)
    agent.build_for(env)
    assert agent.act(env.reset()[0]) == np.argmax(values)
    agent.summary(print_fn=lambda line, **_: lines.append(line))
    assert any("Acts with" in line and line.endswith(path) for line in lines)


def test_a_large_network_runs_in_tensorflow():
    function, _ = fast(keras.Sequential([layers.Dense(512), layers.Dense(512)]), "graph")
    assert "TensorFlow to be faster" in function.description


@pytest.mark.parametrize("equation", ["btf,bsf->bts", "...tf,...sf->...ts"])
@pytest.mark.parametrize(("features", "is_large"), [(390, False), (410, True)])
def test_an_einsum_counts_as_its_products(equation, features, is_large):
    """100 x 100 results of 400 products each are the limit."""
    function = FastFunction(
        lambda x: [tf.einsum(equation, x, x)],
        [np.ones((1, 100, features), np.float32)],
        snapshot=Snapshot([], WeightsVersion()),
        fallback="graph",
    )
    assert ("TensorFlow to be faster" in function.description) == is_large
