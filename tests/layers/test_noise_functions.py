import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy import layers
from tests.helpers import network
from tests.layers.models import Subclassed

array = keras.ops.convert_to_numpy
X = np.ones((3, 4), "float32")


def test_paths_are_unique_at_any_depth_and_a_shared_layer_has_one():
    shared, inputs = layers.NoisyDense(4, name="hidden"), keras.Input((4,))
    inner = keras.Sequential(network().layers, name="inner")
    model = keras.Model(inputs, inner(shared(shared(inputs))))
    paths = ["hidden", "inner/hidden", "inner/head/value", "inner/head/advantage"]
    assert list(layers.noisy_layers(model)) == paths


def test_sigma_stats_by_hand():
    layer = layers.NoisyDense(2, use_bias=False, name="only")
    layer.build((None, 1))
    layer.kernel_sigma.assign([[-3.0, 1.0]])
    expected = {"mean_abs": 2, "mean": -1, "std": 2, "min": -3, "max": 1}
    assert layers.sigma_stats(layer) == {"only": {"kernel": expected}}


def test_sampled_noise_has_the_papers_variance_and_no_correlation():
    noise = layers.sample_noise(network(8, 8), 5000, seed=0)
    columns = np.concatenate(keras.tree.flatten(noise), axis=1)
    assert_allclose(columns.var(0).mean(), (2 / np.pi) ** 0.5, rtol=0.01)
    assert np.abs(np.corrcoef(columns.T) - np.eye(columns.shape[1])).max() < 0.07


def test_a_seeded_heads_own_noise_is_not_correlated():
    head = layers.DuelingHead(1, hidden_units=1, noisy=True, per_sample=True, seed=0)
    head.build((None, 1))
    x = np.zeros((5000, 1), "float32")
    draws = [array(layer(x, training=True))[:, 0] for layer in (head.value, head.advantage)]
    assert abs(np.corrcoef(draws)[0, 1]) < 0.07


def test_supplied_noise_replaces_the_layers_own():
    model = network()
    noise = layers.sample_noise(model, seed=0)
    noisy = array(layers.call_with_noise(model, X, noise))
    assert not np.allclose(noisy, array(model(X)))
    assert_array_equal(noisy, array(layers.call_with_noise(model, X, noise, training=True)))
    assert_array_equal(
        array(model(X)), array(layers.call_with_noise(model, X, None, training=True))
    )
    partial = array(layers.call_with_noise(model, X, {"head/value": noise["head/value"]}))
    assert_allclose(np.diff(partial), np.diff(array(model(X))), atol=1e-6)


def test_wrong_noise_is_refused():
    model = network()
    with pytest.raises(ValueError, match="no noisy layer at 'nope'"):
        layers.call_with_noise(model, X, {"nope": {}})
    with pytest.raises(ValueError, match="must have the shapes"):
        layers.call_with_noise(model, X, {"hidden": {"input": np.ones(4), "output": np.ones(8)}})
    with pytest.raises(ValueError, match="no weights yet"):
        layers.sample_noise(keras.Sequential([layers.NoisyDense(2)]))


@pytest.mark.parametrize("wrap", [lambda model: model, Subclassed])
def test_add_noise_keeps_the_weights(wrap):
    dense = [keras.layers.Dense(3, "relu", name="a"), keras.layers.Dense(2, name="b")]
    model = wrap(keras.Sequential([keras.Input((4,)), *dense], name="inner"))
    expected = array(model(X))
    noisy = layers.add_noise(model, sigma0=0.2)
    assert [path[-1] for path in layers.noisy_layers(noisy)] == ["a", "b"]
    assert_allclose(array(noisy(X)), expected, atol=1e-6)
    assert not np.allclose(array(noisy(X, training=True)), expected)
    assert [path[-1] for path in layers.noisy_layers(layers.add_noise(model, dense[1:]))] == ["b"]
    assert not layers.noisy_layers(model)
    with pytest.raises(ValueError, match="Cannot add noise to 'c'"):
        layers.add_noise(model, ["c"])
