import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from keras_noisy.layers import (
    NoisyConv1D,
    NoisyConv2D,
    NoisyDense,
    NoisyEinsumDense,
    call_with_noise,
    sample_noise,
)

array = keras.ops.convert_to_numpy


def randomized(layer, shape, seed=0):
    rng = np.random.default_rng(seed)
    layer.build(shape)
    layer.set_weights([rng.normal(size=w.shape) for w in layer.get_weights()])
    return layer, rng.normal(size=shape).astype("float32")


def noisy_weights(layer, sample, row):
    """The paper's formula, with the noise matrix written out."""
    kernel, bias, kernel_sigma, bias_sigma = layer.get_weights()
    sample = {name: value[row % len(value)] for name, value in sample.items()}
    if layer.factorized:
        sample = {"kernel": np.outer(sample["input"], sample["output"]), "bias": sample["output"]}
    return kernel + kernel_sigma * sample["kernel"], bias + bias_sigma * sample["bias"]


@given(
    st.lists(st.integers(1, 3), min_size=2, max_size=4),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_dense_matches_the_formula(shape, units, factorized, each_row):
    layer, x = randomized(NoisyDense(units, factorized=factorized, name="n"), tuple(shape))
    noise = sample_noise(layer, shape[0] if each_row else None, seed=1)
    outputs = array(call_with_noise(layer, x, noise))
    for row in range(shape[0]):
        kernel, bias = noisy_weights(layer, noise["n"], row)
        assert_allclose(outputs[row], x[row] @ kernel + bias, atol=1e-4)


@pytest.mark.parametrize("factorized", [True, False])
@pytest.mark.parametrize("geometry", [{"strides": 2, "padding": "same"}, {"dilation_rate": 2}])
def test_convolution_matches_a_stock_one_with_the_noisy_weights(factorized, geometry):
    layer, x = randomized(
        NoisyConv2D(4, 2, factorized=factorized, name="n", **geometry), (2, 5, 5, 3)
    )
    noise = sample_noise(layer, 2, seed=1)
    outputs, stock = array(call_with_noise(layer, x, noise)), keras.layers.Conv2D(4, 2, **geometry)
    stock.build(x.shape)
    for row in range(2):
        stock.set_weights(noisy_weights(layer, noise["n"], row))
        assert_allclose(outputs[row], array(stock(x))[row], atol=1e-4)


@pytest.mark.parametrize("factorized", [True, False])
@pytest.mark.parametrize("geometry", [{"strides": 2}, {"padding": "causal", "dilation_rate": 2}])
def test_a_1d_convolution_matches_a_stock_one_with_the_noisy_weights(factorized, geometry):
    layer, x = randomized(NoisyConv1D(4, 2, factorized=factorized, name="n", **geometry), (2, 5, 3))
    noise = sample_noise(layer, 2, seed=1)
    outputs, stock = array(call_with_noise(layer, x, noise)), keras.layers.Conv1D(4, 2, **geometry)
    stock.build(x.shape)
    for row in range(2):
        stock.set_weights(noisy_weights(layer, noise["n"], row))
        assert_allclose(outputs[row], array(stock(x))[row], atol=1e-4)


# The inputs are (2, 3, 4). `outer` builds the kernel's noise from arrays of the two shapes.
@pytest.mark.parametrize("factorized", [True, False])
@pytest.mark.parametrize(
    ("equation", "output_shape", "bias_axes", "outer", "shapes", "fan_in"),
    [
        ("abc,cde->abde", (None, 2, 5), "de", "c,de->cde", [(4,), (2, 5)], 4),
        ("abc,cde->abde", (None, 2, 5), "d", "c,de->cde", [(4,), (2, 5)], 4),
        ("abc,dcb->ad", 5, "d", "bc,d->dcb", [(3, 4), (5,)], 12),
        ("abc,bcd->adb", (5, 3), "b", "bc,db->bcd", [(3, 4), (5, 3)], 4),
        ("...x,xy->...y", 5, "y", "x,y->xy", [(4,), (5,)], 4),
        ("ab...,bc->ac...", 5, "c", "b,c->bc", [(3,), (5,)], 3),
    ],
)
def test_einsum_matches_a_stock_layer_with_the_noisy_weights(
    equation, output_shape, bias_axes, outer, shapes, fan_in, factorized
):
    geometry = {"equation": equation, "output_shape": output_shape, "bias_axes": bias_axes}
    layer = NoisyEinsumDense(**geometry, factorized=factorized, sigma0=1.0, name="n")
    stock = keras.layers.EinsumDense(**geometry)
    stock.build((2, 3, 4))
    layer.build((2, 3, 4))
    assert_allclose(array(layer.kernel_sigma), fan_in**-0.5, rtol=1e-6)
    rng = np.random.default_rng(0)
    kernel, bias, kernel_sigma, bias_sigma = (rng.normal(size=w.shape) for w in layer.weights)
    layer.set_weights([kernel, bias, kernel_sigma, bias_sigma])
    x = rng.normal(size=(2, 3, 4)).astype("float32")
    for rows in (1, 2):
        noise = sample_noise(layer, rows, seed=1)
        outputs = array(call_with_noise(layer, x, noise))
        assert layer.compute_output_shape(x.shape) == outputs.shape
        own = {name: value[-1] for name, value in noise["n"].items()}
        if factorized:
            vectors = own["input"].reshape(shapes[0]), own["output"].reshape(shapes[1])
            own = {"kernel": np.einsum(outer, *vectors), "bias": own.get("bias", own["output"])}
        noisy_bias = bias + bias_sigma * own["bias"].reshape(bias.shape)
        stock.set_weights([kernel + kernel_sigma * own["kernel"], noisy_bias])
        assert_allclose(outputs[-1], array(stock(x))[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "sigma", "limit"),
    [({}, 0.05, 0.1), ({"sigma0": 0.2}, 0.02, 0.1), ({"factorized": False}, 0.017, 0.03**0.5)],
)
def test_weights_start_as_in_the_paper(arguments, sigma, limit):
    layer = NoisyDense(4, **arguments)
    layer.build((None, 100))
    kernel, _, kernel_sigma, bias_sigma = layer.get_weights()
    assert [w.name for w in layer.weights] == ["kernel", "bias", "kernel_sigma", "bias_sigma"]
    assert_allclose([*kernel_sigma.ravel(), *bias_sigma], sigma, rtol=1e-6)
    assert 0.9 * limit < np.abs(kernel).max() <= limit


@pytest.mark.parametrize("per_sample", [False, True])
def test_only_training_draws_noise(per_sample):
    layer, x = NoisyDense(3, per_sample=per_sample, seed=1), np.ones((2, 4), "float32")
    first, second = array(layer(x, training=True)), array(layer(x, training=True))
    assert not np.allclose(first, second)
    assert np.allclose(first[0], first[1]) != per_sample
    kernel, bias = layer.get_weights()[:2]
    assert_allclose(array(layer(x)), x @ kernel + bias, atol=1e-6)


def test_regularizers_and_constraints_touch_what_they_name():
    layer = NoisyDense(
        1,
        kernel_regularizer=keras.regularizers.L1(1.0),
        sigma_regularizer=keras.regularizers.L1(10.0),
        kernel_constraint="non_neg",
    )
    layer.build((None, 1))
    layer.set_weights([np.array([[2.0]]), np.array([100.0]), np.array([[3.0]]), np.array([-4.0])])
    assert sum(float(array(loss)) for loss in layer.losses) == 72
    assert [w.constraint is not None for w in layer.weights] == [True, False, False, False]


@pytest.mark.parametrize("count", [4, 6])
def test_addons_weights_are_put_in_order(count):
    layer = NoisyDense(1)
    layer.build((None, 1))
    layer.set_addons_weights([np.full((1,) * (2 - i // 2 % 2), i) for i in range(count)])
    assert [w.item() for w in layer.get_weights()] == [1, 3, 0, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"units": 0}, "units=0"),
        ({"per_sample": True, "factorized": False}, "needs `factorized=True`"),
        ({"activation": 0.5}, "sigma0"),
        ({"sigma0": float("nan")}, "sigma0=nan"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        NoisyDense(**{"units": 2} | arguments)
