"""Noise in a loop of the user's own: fresh, held, compiled, and in a target network."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy.layers import (
    DuelingHead,
    HeldNoise,
    NoisyDense,
    add_noise,
    call_with_noise,
    noise_effect,
    noisy_layers,
    sample_noise,
    strip_noise,
)
from keras_noisy.layers._noisy import draw_samples
from tests.helpers import network
from tests.layers.models import MAKERS, Subclassed, inputs_for, make

BACKEND = keras.backend.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="It is about tf.function.")
X = np.ones((3, 4), "float32")


def array(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def differ(first, second):
    return not np.allclose(array(first), array(second))


class Acting(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return call_with_noise(self.inner, x)


def test_fresh_noise_leaves_dropout_and_batch_normalization_in_inference():
    normalization = keras.layers.BatchNormalization()
    model = network(4, 2, normalization, keras.layers.Dropout(0.5))
    first = array(call_with_noise(model, X))
    assert differ(first, call_with_noise(model, X))
    assert_allclose(first, first[[0, 0, 0]], atol=1e-6)
    assert_array_equal(array(normalization.moving_mean), 0)
    for layer in noisy_layers(model).values():
        for _, sigma in layer.means_and_sigmas().values():
            sigma.assign(np.zeros(sigma.shape))
    assert_allclose(array(call_with_noise(model, X)), array(model(X)), atol=1e-6)


def test_a_shared_layer_keeps_its_sample_within_a_call_and_per_sample_rows_differ():
    shared, inputs = NoisyDense(2), keras.Input((4,))
    model = keras.Model(
        inputs, [shared(inputs), shared(inputs), NoisyDense(2, per_sample=True)(inputs)]
    )
    first, second, each_row = call_with_noise(model, X)
    assert_array_equal(array(first), array(second))
    assert differ(each_row[0], each_row[1])


def test_drawn_noise_has_the_papers_variance_and_no_correlation():
    samples = draw_samples(list(noisy_layers(network()).values()), rows=5000)
    columns = np.concatenate([array(x) for x in keras.tree.flatten(samples)], axis=1)
    assert_allclose(columns.var(0).mean(), (2 / np.pi) ** 0.5, rtol=0.01)
    assert np.abs(np.corrcoef(columns.T) - np.eye(columns.shape[1])).max() < 0.07


def test_a_model_that_the_call_builds_gets_noise_too():
    model = keras.Sequential([NoisyDense(2)])
    assert differ(call_with_noise(model, X), model(X))


def test_noise_is_fresh_in_a_compiled_predict():
    model = Acting(NoisyDense(2))
    model.compile(jit_compile=BACKEND != "torch")
    assert differ(model.predict(X, verbose=0), model.predict(X, verbose=0))


@on_tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_noise_is_fresh_inside_tf_function(xla):
    model = keras.Sequential([keras.Input((4,)), NoisyDense(2)])

    @tf.function(jit_compile=xla, autograph=False, input_signature=[tf.TensorSpec((None, 4))])
    def act(x):
        each_row = sample_noise(model, batch_size=tf.shape(x)[0])
        samples = [each_row, sample_noise(model), sample_noise(model, seed=0)]
        return [call_with_noise(model, x), *(call_with_noise(model, x, s) for s in samples)]

    first, second = act(X), act(X)
    assert list(map(differ, first, second)) == [True, True, True, False]
    assert differ(first[1][0], first[1][1])
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="call_with_noise"):
        tf.function(lambda: sample_noise(model, seed=rng), autograph=False)()


@pytest.mark.skipif(BACKEND != "jax", reason="It is about jax.jit.")
def test_jax_jit_takes_a_sample_as_an_argument_and_refuses_to_freeze_one():
    jit, model = importlib.import_module("jax").jit, network()
    for frozen in (lambda: call_with_noise(model, X), lambda: sample_noise(model)):
        with pytest.raises(ValueError, match="same at every call"):
            jit(frozen)()
    act = jit(lambda noise: call_with_noise(model, X, noise))
    assert differ(act(sample_noise(model)), act(sample_noise(model)))


def test_calls_that_would_drop_the_noise_are_refused():
    with pytest.raises(ValueError, match="HeldNoise"):
        call_with_noise(network(), keras.Input((4,)))
    with pytest.raises(TypeError, match="noise=True"):
        call_with_noise(network(), X, True)


@pytest.mark.parametrize("kind", MAKERS)
def test_held_noise_is_a_sample_of_the_model(kind):
    model, x = make(kind), inputs_for(kind)
    actor = HeldNoise(model, batch_size=len(x))
    actor.resample()
    sample, start = {}, 0
    for path, layer in noisy_layers(model).items():
        sample[path] = {}
        for name, shape in layer.noise_shapes().items():
            end = start + np.prod(shape)
            sample[path][name] = array(actor.noise)[:, start:end].reshape(-1, *shape)
            start = end
    assert_allclose(array(actor(x)), array(call_with_noise(model, x, sample)), atol=1e-6)
    assert differ(actor(x), model(x))


def test_held_noise_changes_only_when_and_where_it_is_told_to():
    model = network(4, 2, keras.layers.Dropout(0.5))
    actor = HeldNoise(model, batch_size=3, seed=0)
    actor.compile(jit_compile=BACKEND != "torch")
    first = actor.predict(X, verbose=0)
    assert_allclose(array(actor(X)), first, atol=1e-6)
    actor.resample(np.array([False, True, False]))
    second = actor.predict(X, verbose=0)
    assert list(map(differ, first, second)) == [False, True, False]
    again = HeldNoise(model, batch_size=3, seed=0)
    again.resample([False, True, False])
    assert_array_equal(array(again.noise), array(actor.noise))
    model.layers[-1].value.bias.assign_add([1.0])
    assert_allclose(array(actor(X)), second + 1, atol=1e-5)


@on_tensorflow
def test_held_noise_is_resampled_under_xla():
    actor = HeldNoise(keras.Sequential([keras.Input((4,)), NoisyDense(2)]))
    act = tf.function(lambda x: actor(x), jit_compile=True, autograph=False)
    resample = tf.function(actor.resample, jit_compile=True, autograph=False)
    results = []
    for _ in range(2):
        resample()
        results.append(act(X))
        assert_array_equal(act(X), results[-1])
    assert differ(*results)


def test_held_noise_is_saved_and_wired_into_a_model(tmp_path, precision):
    inner = network() if precision == "mixed_float16" else make("dueling")
    actor, inputs = HeldNoise(inner, batch_size=3), keras.Input((4,))
    actor.resample()
    for model in (actor, keras.Model(inputs, actor(inputs))):
        model.save(tmp_path / "actor.keras")
        loaded = keras.saving.load_model(tmp_path / "actor.keras")
        assert_array_equal(array(loaded(X)), array(actor(X)))
    assert differ(actor(X), actor.model(X))


def test_the_other_functions_see_through_held_noise():
    model = Subclassed(network())
    model(X)
    actor = HeldNoise(model)
    assert_array_equal(array(call_with_noise(actor, X, None)), array(model(X)))
    assert (
        noise_effect(actor, X, 4, seed=0)["spread"] == noise_effect(model, X, 4, seed=0)["spread"]
    )
    assert_allclose(array(strip_noise(actor)(X)), array(model(X)), atol=1e-6)


def test_held_noise_refuses_other_rows_and_a_model_with_no_noise():
    actor = HeldNoise(network(), batch_size=3)
    with pytest.raises(ValueError, match="each of 3 rows, and received 1"):
        actor(X[:1])
    with pytest.raises(ValueError, match="3 booleans"):
        actor.resample([0, 1, 2])
    with pytest.raises(ValueError, match="add_noise"):
        HeldNoise(strip_noise(actor.model))


def test_clones_of_seeded_layers_draw_their_own_noise_and_a_program_repeats_itself(tmp_path):
    def draws():
        inputs = keras.Input((2, 4))
        attention = keras.layers.MultiHeadAttention(1, 2)
        hidden = NoisyDense(4, seed=1)(attention(inputs, inputs))
        online = add_noise(keras.Model(inputs, DuelingHead(2, noisy=True, seed=2)(hidden)), seed=3)
        models = [online, keras.models.clone_model(online), keras.models.clone_model(online)]
        online.save(tmp_path / "online.keras")
        models.append(keras.saving.load_model(tmp_path / "online.keras"))
        models.append(keras.models.clone_model(models[-1]))
        layers = [layer for model in models for layer in noisy_layers(model).values()]
        return [array(draw_samples([layer], 1)[0]["input"])[0, 0] for layer in layers]

    first = draws()
    assert len(set(first)) == len(first) == 5 * 7
    assert draws() == first


@pytest.mark.parametrize("excluded", [False, True])
def test_the_manuals_recipe_keeps_weight_decay_off_sigma(excluded):
    model = network()
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=1.0)
    if excluded:
        optimizer.exclude_from_weight_decay(var_names=["sigma"])
    weights, before = model.trainable_weights, model.get_weights()
    optimizer.apply([ops.zeros(weight.shape) for weight in weights], weights)
    kept = {w.name for w, old in zip(weights, before, strict=True) if not differ(w, old)}
    assert kept == ({"kernel_sigma", "bias_sigma"} if excluded else set())
