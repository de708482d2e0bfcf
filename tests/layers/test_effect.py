"""`noise_effect` against a plain count."""

import math

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy.layers import (
    DuelingHead,
    NoisyDense,
    call_with_noise,
    noise_effect,
    noisy_layers,
    sample_noise,
)

X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")
SAMPLES = 6


def plain_count(model, x, q_values=lambda q: q, mask=None, only=None):
    """Returns the disagreement, the gap and the spread, by one sample and one row at a time."""

    def rows(noise):
        q = q_values(
            keras.tree.map_structure(ops.convert_to_numpy, call_with_noise(model, x, noise))
        )
        return q.reshape(-1, q.shape[-1])

    rng = np.random.default_rng(7)
    noises = [sample_noise(model, seed=rng) for _ in range(SAMPLES)]
    passes = [rows({only: noise[only]} if only else noise) for noise in noises]
    changes, gaps, spreads = [], [], []
    for row, q in enumerate(rows({})):
        legal = [a for a in range(len(q)) if mask is None or mask[row, a]]
        ranked = sorted(legal, key=lambda a: -q[a])
        if ranked:
            changes += [max(legal, key=each[row].__getitem__) != ranked[0] for each in passes]
        if len(ranked) > 1:
            gaps.append(q[ranked[0]] - q[ranked[1]])
            spreads.append(np.std([each[row, ranked[0]] - each[row, ranked[1]] for each in passes]))
    return np.mean(changes), np.median(gaps), np.median(spreads)


def assert_counts_agree(model, x, **arguments):
    effect = noise_effect(model, x, SAMPLES, seed=7, **arguments)
    reference = {"q_values": arguments.get("q_values", lambda q: q)}
    reference["mask"] = arguments.get("action_mask")
    found = effect["disagreement"], effect["action_gap"], effect["spread"]
    assert_allclose(found, plain_count(model, x, **reference), rtol=1e-3)
    assert 0 < effect["disagreement"] < 1
    alone = {path: plain_count(model, x, only=path, **reference)[0] for path in noisy_layers(model)}
    assert effect["layers"] == pytest.approx(alone)
    return effect


def nested(width=8, actions=3, **noise):
    inner = keras.Sequential([NoisyDense(width, "relu", name="hidden", **noise)], name="inner")
    head = DuelingHead(actions, noisy=True, name="head", **noise)
    return keras.Sequential([keras.Input((4,)), inner, keras.layers.Dropout(0.5), head])


@pytest.mark.parametrize("factorized", [True, False])
def test_it_agrees_with_a_plain_count(factorized):
    effect = assert_counts_agree(nested(factorized=factorized, sigma0=0.5), X)
    assert effect["layers"]["head/value"] == 0  # It moves every action alike.


def test_the_numbers_of_one_noisy_bias_by_hand():
    layer = NoisyDense(2, factorized=False)
    layer.build((None, 1))
    layer.set_weights([np.zeros((1, 2)), np.array([2.0, 0]), np.zeros((1, 2)), np.array([0, 2.0])])
    effect = noise_effect(layer, np.ones((1, 1)), samples=300, seed=0)
    assert effect["action_gap"] == 2
    assert effect["spread"] == pytest.approx(2, abs=0.25)
    assert effect["disagreement"] == pytest.approx(0.159, abs=0.06)  # One deviation's tail.


@pytest.mark.parametrize("width", [1, 7, 64, 256, 515])
def test_no_noise_changes_nothing_even_between_nearly_equal_actions(width):
    model = nested(width, actions=9, sigma0=0)
    advantage = model.layers[-1].advantage
    nearly_one = 1 + 1e-7 * np.random.default_rng(0).normal(size=(width, 9))
    advantage.kernel.assign(nearly_one)
    advantage.bias.assign(np.zeros(9))
    effect = noise_effect(model, X[:7], SAMPLES)
    assert effect["disagreement"] == effect["spread"] == 0
    assert set(effect["layers"].values()) == {0}


def test_a_model_with_no_noisy_layer_has_a_gap_alone():
    effect = noise_effect(keras.layers.Identity(), np.array([[0, 5, 2], [1, 0, 0], [9, 0, 1.0]]))
    assert effect == {"disagreement": 0, "action_gap": 3, "spread": 0, "layers": {}}


def test_several_inputs_and_outputs():
    inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((2,), name="b")}
    features = ops.concatenate([inputs["a"], inputs["b"]], -1)
    model = keras.Model(inputs, {"q": NoisyDense(3)(features), "value": NoisyDense(1)(features)})
    x = {"a": X, "b": X[::-1, :2]}
    assert_counts_agree(model, x, q_values=lambda outputs: outputs["q"])
    with pytest.raises(ValueError, match="2 outputs.*q_values="):
        noise_effect(model, x)


def test_a_distributional_output_needs_its_meaning():
    model = keras.Sequential([keras.Input((4,)), DuelingHead(3, num_atoms=5, noisy=True)])
    assert_counts_agree(model, X, q_values=lambda z: z.mean(-1))
    with pytest.raises(ValueError, match="for quantiles"):
        noise_effect(model, X)


def test_illegal_actions_and_empty_rows_do_not_count():
    mask = np.random.default_rng(1).random((12, 3)) < 0.7
    mask[:2] = [[False, False, False], [False, True, False]]
    model = keras.Sequential([keras.Input((4,)), NoisyDense(3)])
    effect = assert_counts_agree(model, X, action_mask=mask)
    inside = noise_effect(model, X, SAMPLES, 7, q_values=lambda q: np.where(mask, q, -np.inf))
    assert inside == effect
    with pytest.raises(ValueError, match="shape of the Q-values"):
        noise_effect(model, X, action_mask=mask[:, :1])


def test_a_model_that_folds_items_into_the_batch():
    inputs = keras.Input((4,))
    scores = NoisyDense(1)(ops.reshape(inputs, (-1, 2)))
    assert_counts_agree(keras.Model(inputs, ops.reshape(scores, (-1, 2))), X)


def test_a_stateful_model_keeps_its_state():
    memory = keras.layers.SimpleRNN(3, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(12, 1, 4)), memory, NoisyDense(2, sigma0=0)])
    assert noise_effect(model, X[:, None], 2)["spread"] == 0
    assert_array_equal(ops.convert_to_numpy(memory.states[0]), 0)


def test_one_output_and_no_rows_are_refused_and_nan_is_no_agreement():
    with pytest.raises(ValueError, match="no choice"):
        noise_effect(keras.Sequential([keras.Input((4,)), NoisyDense(1)]), X)
    with pytest.raises(ValueError, match="at least one observation"):
        noise_effect(nested(), X[:0])
    model = keras.Sequential([keras.Input((4,)), NoisyDense(2)])
    assert math.isnan(noise_effect(model, X * np.nan)["disagreement"])
