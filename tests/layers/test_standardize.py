"""`Standardize` in a plain Keras model, on any backend."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

import keras_noisy as kn

RNG = np.random.default_rng


def run(layer, x, **options):
    return ops.convert_to_numpy(layer(x, **options))


def test_it_starts_as_the_identity_and_adapts_by_hand():
    layer = kn.layers.Standardize(spread=2.0)
    x = np.float32([[4950, 0.001, 7], [5050, 0.003, 7]])
    assert_allclose(run(layer, x), x)
    layer.adapt(x)
    assert_allclose(run(layer, np.float32([[5100, 1e6, 8]])), [[4, 20, 0]], rtol=1e-5)


@pytest.mark.parametrize(
    ("axis", "shape"), [(-1, (3,)), (1, (2, 1)), ((1, 2), (2, 3)), (None, (1,))]
)
def test_positions_off_its_axes_share_their_statistics(axis, shape):
    x = RNG(0).normal(RNG(1).uniform(0, 9, (2, 3)), 1, (500, 2, 3)).astype(np.float32)
    layer = kn.layers.Standardize(axis)
    layer.adapt(x)
    shared = tuple({0, 1, 2} - {a % 3 for a in np.ravel(axis or [])})
    expected = (x - x.mean(shared, keepdims=True)) / x.std(shared, keepdims=True)
    assert tuple(layer.statistics.shape[1:]) == shape
    assert_allclose(run(layer, x), expected, atol=1e-4)


def test_fit_measures_dirty_data_and_a_saved_model_keeps_that(tmp_path):
    clean = RNG(0).normal(size=(1024, 2))
    x = (clean * [50, 1e-4] + [5000, 0]).astype(np.float32)
    x[::20] = -9999
    head = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((2,)), kn.layers.Standardize(), head])
    model.compile(keras.optimizers.Adam(0.02), "mae")
    is_valid = np.float32(x[:, 0] != -9999)  # The other rows say nothing about their targets.
    model.fit(x, clean.sum(1), sample_weight=is_valid, epochs=8, shuffle=False, verbose=0)
    assert_allclose(run(model.layers[0], x)[1::20], clean[1::20], atol=0.2)
    assert np.abs(model.predict(x, verbose=0)[:, 0] - clean.sum(1))[1::20].mean() < 0.4
    model.save(tmp_path / "model.keras")
    assert_allclose(run(keras.saving.load_model(tmp_path / "model.keras"), x), run(model, x))


def test_a_feature_that_varies_late_is_measured_then():
    layer = kn.layers.Standardize()
    layer(np.full((20_000, 1), 5, np.float32), training=True)
    x = RNG(0).normal(5, 2, (5000, 1)).astype(np.float32)
    for _ in range(2):
        layer(x, training=True)
    assert run(layer, x).std() == pytest.approx(1, abs=0.5)


def test_training_calls_leave_an_adapted_or_frozen_layer_as_it_is():
    x = RNG(0).normal(size=(64, 2)).astype(np.float32)
    adapted = kn.layers.Standardize()
    adapted.adapt(x)
    for layer in (adapted, kn.layers.Standardize(trainable=False)):
        before = run(layer, x)
        layer(x + 100, training=True)
        assert_allclose(run(layer, x), before)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Keras narrows the inputs.")
def test_a_float64_offset_costs_no_digits():
    x = 1.7e9 + np.float64([[-30], [30]])
    model = keras.Sequential([keras.Input((1,), dtype="float64"), kn.layers.Standardize()])
    model.layers[0].adapt(x + 1)
    assert_allclose(run(model, x + 1), [[-1], [1]], atol=1e-6)


@pytest.mark.parametrize("data", [np.zeros((0, 2)), [[np.nan, 1]], np.zeros((4, 3))])
def test_data_that_gives_no_statistics_is_refused(data):
    layer = kn.layers.Standardize()
    layer.build((None, 2))
    with pytest.raises(ValueError, match="Received"):
        layer.adapt(data)
