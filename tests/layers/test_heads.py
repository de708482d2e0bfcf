import tracemalloc

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_noisy.layers import (
    DuelingHead,
    NAFHead,
    PosteriorHead,
    call_with_noise,
    sample_noise,
    sigma_stats,
)

array = keras.ops.convert_to_numpy


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("mean", [[-1, 1], [-10, 10]]), ("max", [[-2, 0], [-20, 0]])]
)
def test_dueling_centres_each_row_by_itself(aggregation, expected):
    head, x = DuelingHead(2, aggregation=aggregation), np.array([[1, 3], [10, 30]], "float32")
    head.build(x.shape)
    head.value.set_weights([np.zeros((2, 1)), np.array([5.0])])
    head.advantage.set_weights([np.eye(2), np.zeros(2)])
    assert_allclose(array(head(x)) - 5, expected)
    assert_allclose(array(head(x[:1])) - 5, expected[:1])


def test_dueling_atoms_are_centred_over_the_actions():
    head, x = DuelingHead(2, num_atoms=3), np.random.rand(4, 5).astype("float32")
    assert_allclose(array(head(x)).mean(1), array(head.value(x)), atol=1e-6)
    with pytest.raises(ValueError, match='aggregation="mean"'):
        DuelingHead(2, num_atoms=3, aggregation="max")


def test_a_head_passes_sigma0_on_and_seeds_its_streams_apart():
    head = DuelingHead(4, noisy=True, sigma0=0.2, hidden_units=100, seed=0)
    head.build((None, 100))
    stats = sigma_stats(head)
    assert set(stats) == {"value", "advantage", "value_hidden", "advantage_hidden"}
    assert_allclose([s["kernel"]["mean_abs"] for s in stats.values()], 0.02, rtol=1e-6)
    assert not np.allclose(
        head.value_hidden.get_weights()[0], head.advantage_hidden.get_weights()[0]
    )


def fixed_naf(dim, entries, **arguments):
    head = NAFHead(dim, **arguments)
    head.build((None, 1))
    head.mu.set_weights([np.zeros((1, dim)), np.zeros(dim)])
    head.cholesky.set_weights([np.zeros((1, len(entries))), np.array(entries, float)])
    return head


@pytest.mark.parametrize(
    ("entries", "action", "expected"),
    [
        ([0, 2, np.log(3)], [1, 1], -9),
        ([0, 0.5, np.log(2)], [1, -1], -2.125),
        ([0, 2, 0, 3, 4, 0], [1, 10, 100], -(321**2 + 410**2 + 100**2) / 2),
    ],
)
def test_naf_advantage_by_hand(entries, action, expected):
    outputs = fixed_naf(len(action), entries)(np.ones((1, 1)), np.array([action], "float32"))
    assert_allclose(array(outputs["advantage"]), [expected], rtol=1e-5)


@pytest.mark.parametrize("dim", [1, 2, 5])
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_naf_peaks_at_mu(dim, covariance):
    head, x = NAFHead(dim, covariance=covariance), np.random.randn(6, 3).astype("float32")
    outputs = head(x)
    assert set(outputs) == {"value", "mu", "cholesky"}
    assert_allclose(array(head(x, array(outputs["mu"]))["q"]), array(outputs["value"]))
    assert (array(head(x, np.random.randn(6, dim))["advantage"]) < 0).all()


@pytest.mark.parametrize("raw", [-100, 100])
def test_naf_survives_an_extreme_diagonal(raw):
    features, actions = keras.Input((1,)), keras.Input((2,))
    head = fixed_naf(2, [raw, 1, raw])
    model = keras.Model([features, actions], head(features, actions)["q"])
    model.compile(keras.optimizers.SGD(1e-20), "mse")
    assert np.isfinite(model.train_on_batch([np.ones((1, 1)), np.ones((1, 2))], np.zeros(1)))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert array(head(np.ones((1, 1)), np.ones((1, 2)))["advantage"]) <= 0


def test_posterior_head_matches_its_formula():
    inputs = keras.Input((3,)), keras.Input((2, 2))
    head = PosteriorHead(2, index_dim=4, prior_scale=3, name="head")
    model = keras.Model(inputs, head(*inputs))
    features, seen = np.random.randn(5, 3), np.random.randn(5, 2, 2)
    kernel, bias, slopes, slope_bias, frequency, phase, amplitude = head.get_weights()
    prior = 3 * np.cos(seen.reshape(5, 4) @ frequency + phase) @ amplitude
    mean = features @ kernel + bias + 0.1 * prior[:, :2]
    noise = sample_noise(model, 5, seed=0)
    index = noise["head"]["index"]
    spread = (features @ slopes + slope_bias + prior[:, 2:]).reshape(5, 2, 4)
    assert_allclose(np.linalg.norm(index, axis=1), 1, rtol=1e-5)
    assert_allclose(array(model((features, seen))), mean, atol=1e-4)
    noisy = array(call_with_noise(model, (features, seen), noise))
    assert_allclose(noisy, mean + np.einsum("bad,bd->ba", spread, index), atol=1e-4)
    assert len(head.trainable_weights) == 4
    assert_allclose(sigma_stats(model)["head"]["kernel"]["mean_abs"], np.abs(slopes).mean(), 1e-5)


def test_naf_takes_memory_in_the_square_of_its_actions():
    head, features = NAFHead(70), np.ones((2, 3), "float32")
    head(features)
    tracemalloc.start()
    cholesky = array(head(features)["cholesky"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1000 * 70**2 and not np.triu(cholesky, 1).any() and np.tril(cholesky)[:, -1].all()


@pytest.mark.parametrize("atoms", [None, 2])
def test_each_decision_has_an_advantage_stream_of_its_own(atoms):
    head = DuelingHead([2, 2, 3], num_atoms=atoms, seed=0)
    model = keras.Sequential([keras.Input((None, 4)), head])
    x = np.random.default_rng(0).normal(size=(5, 2, 4)).astype("float32")
    value, advantage = (
        keras.ops.convert_to_numpy(layer(x)).reshape(5, 2, -1, atoms or 1)
        for layer in (head.value, head.advantage)
    )
    streams = [part - part.mean(2, keepdims=True) for part in np.split(advantage, [2, 4], axis=2)]
    found = keras.ops.convert_to_numpy(model(x))
    assert found.shape[1:] == (2, 7, atoms)[: 2 + bool(atoms)] == (2, *model.output_shape[2:])
    np.testing.assert_allclose(
        found.ravel(), (value + np.concatenate(streams, 2)).ravel(), atol=1e-5
    )
    assert DuelingHead.from_config(head.get_config()).num_actions == (2, 2, 3)
