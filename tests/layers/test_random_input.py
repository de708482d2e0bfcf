"""`RandomInput` is random when noise is on, and gives its means otherwise."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.layers import RandomInput, call_with_noise, sample_noise

X = np.ones((4000, 3), np.float32)
MIDPOINTS = [0.125, 0.375, 0.625, 0.875]


def model_of(*layers, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *layers])


@pytest.mark.parametrize(
    ("distribution", "means"), [("stratified", MIDPOINTS), ("normal", [0] * 4)]
)
def test_inference_and_a_sample_of_zeros_give_the_means(distribution, means):
    model = model_of(RandomInput(4, distribution))
    zeros = keras.tree.map_structure(np.zeros_like, sample_noise(model))
    for outputs in (model(X[:2]), call_with_noise(model, X[:2], zeros)):
        assert_array_equal(ops.convert_to_numpy(outputs), [means] * 2)


@pytest.mark.parametrize(
    "run",
    [
        lambda model: model(X, training=True),
        lambda model: call_with_noise(model, X),
        lambda model: call_with_noise(model, X, sample_noise(model, len(X), seed=0)),
        lambda model: kn.layers.HeldNoise(model, len(X), seed=0)(X),
    ],
)
def test_stratified_numbers_lie_evenly_and_independently_in_their_parts(run):
    levels = ops.convert_to_numpy(run(model_of(RandomInput(4, "stratified", seed=0))))
    within = 4 * levels - np.arange(4)
    assert within.min() >= 0 and within.max() <= 1
    evenly = np.linspace(0, 1, len(X))[:, None]
    assert np.abs(np.sort(within, 0) - evenly).max() < 0.035
    assert_allclose(np.corrcoef(within.T), np.eye(4), atol=0.06)


def test_normal_numbers_are_the_sample_at_every_time_step():
    model = model_of(RandomInput(2, "normal", name="code"), shape=(3, 5))
    noise = {"code": {"normal": np.float32([[1, 2], [3, 4]])}}
    outputs = ops.convert_to_numpy(call_with_noise(model, np.ones((2, 3, 5)), noise))
    assert_array_equal(outputs, [[[1, 2]] * 3, [[3, 4]] * 3])


def test_levels_keep_their_digits(precision):
    levels = ops.convert_to_numpy(model_of(RandomInput(1000, "stratified"))(X[:1]))
    assert_allclose(levels[0], (np.arange(1000) + 0.5) / 1000, rtol=1e-6)


def test_it_has_no_sigma_and_outlasts_conversion_and_saving(tmp_path):
    model = model_of(RandomInput(4, "stratified", name="taus"), keras.layers.Dense(1, name="out"))
    noisy = kn.layers.add_noise(model)
    assert list(kn.layers.noisy_layers(noisy)) == list(kn.layers.sigma_stats(noisy)) == ["out"]
    kn.layers.strip_noise(noisy).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    noise = sample_noise(model, 2, seed=0)
    assert list(noise) == ["taus"]
    first, second = (
        ops.convert_to_numpy(call_with_noise(x, X[:2], noise)) for x in (model, loaded)
    )
    assert_array_equal(first, second)


def test_it_refuses_a_list_of_tensors():
    with pytest.raises(ValueError, match="one tensor"):
        RandomInput(2, "normal")([keras.Input((3,)), keras.Input((3,))])
