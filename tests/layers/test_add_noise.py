"""`add_noise` on the models that people have: trained, fine-tuned, quantized, with attention."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_noisy as kn
from keras_noisy.layers import add_noise, call_with_noise, noisy_layers, sigma_stats, strip_noise
from tests.helpers import Random, quick

BACKEND = keras.backend.backend()
RNG = np.random.default_rng(0)
SEQUENCES = RNG.normal(size=(3, 5, 4)).astype("float32")
ATTENTION = {
    "multi_head": lambda: layers.MultiHeadAttention(2, 3, dropout=0.1, name="attention"),
    "grouped": lambda: layers.GroupQueryAttention(3, 2, 1, use_bias=False, name="attention"),
}


def array(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def attending(kind="multi_head"):
    inputs = keras.Input((5, 4))
    mixed = layers.Conv1D(4, 2, padding="causal", name="conv")(inputs)
    attended = ATTENTION[kind]()(mixed, mixed, use_causal_mask=True)
    return keras.Model(inputs, layers.Dense(2, name="out")(layers.Flatten()(attended)))


def move(weights):
    for weight in weights:
        weight.assign_add(0.3 * RNG.normal(size=weight.shape).astype(weight.dtype))


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_gets_noise_is_saved_and_loses_it_again(kind, tmp_path):
    model = attending(kind)
    move(model.weights)
    expected = array(model(SEQUENCES))
    noisy = add_noise(model, ["attention"], sigma0=0.2, sigma_regularizer=keras.regularizers.L1())
    names = {path.removeprefix("attention/") for path in noisy_layers(noisy)}
    assert names == {"query", "key", "value", "attention_output"}
    assert len(noisy.weights) == len(model.weights) + len(model.get_layer("attention").weights)
    assert_allclose(array(noisy(SEQUENCES)), expected, atol=1e-5)
    assert not np.allclose(array(call_with_noise(noisy, SEQUENCES)), expected, atol=1e-3)

    noisy.save(tmp_path / "noisy.keras")
    loaded = keras.saving.load_model(tmp_path / "noisy.keras")
    noise = kn.layers.sample_noise(noisy, seed=0)
    assert_array_equal(*(array(call_with_noise(m, SEQUENCES, noise)) for m in (noisy, loaded)))
    assert len(loaded.losses) == len(noisy.losses) > 0

    stripped = strip_noise(loaded)
    assert list(map(type, stripped.layers)) == list(map(type, model.layers))
    assert_allclose(array(stripped(SEQUENCES)), expected, atol=1e-5)


def test_stock_fit_trains_attentions_sigma_under_mixed_precision_and_xla():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        noisy = add_noise(attending())
    finally:
        keras.config.set_dtype_policy("float32")
    before = sigma_stats(noisy)
    assert len(before) == 5 and "conv" not in before
    assert {layer.compute_dtype for layer in noisy_layers(noisy).values()} == {"bfloat16"}
    noisy.compile("sgd", "mse", jit_compile=BACKEND != "torch")
    noisy.fit(SEQUENCES, np.ones((3, 2)), verbose=0)
    after = sigma_stats(noisy)
    assert all(after[path]["kernel"] != before[path]["kernel"] for path in before)


def test_attention_keeps_a_padding_mask():
    inputs = keras.Input((3,), dtype="int32")
    embedded = layers.Embedding(5, 4, mask_zero=True)(inputs)
    attended = layers.MultiHeadAttention(1, 2)(embedded, embedded)
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(attended))
    tokens = np.array([[1, 2, 0], [3, 0, 0]])
    assert_allclose(array(add_noise(model)(tokens)), array(model(tokens)), atol=1e-6)


def test_attention_inside_a_layer_of_ones_own():
    class Block(layers.Layer):
        def build(self, input_shape):
            self.attention = layers.MultiHeadAttention(1, 2, name="attention")
            self.attention.build(input_shape, input_shape)

        def call(self, x):
            return x + self.attention(x, x)

    model = keras.Sequential([keras.Input((5, 4)), Block(name="block")])
    noisy = add_noise(model)
    assert "block/attention/query" in noisy_layers(noisy)
    assert_allclose(array(strip_noise(noisy)(SEQUENCES)), array(model(SEQUENCES)), atol=1e-6)


@pytest.mark.parametrize("chosen", [None, ["conv"]])
def test_lora_is_merged(chosen):
    model = attending()
    before = array(model(SEQUENCES))
    tuned = [model.get_layer("conv"), model.get_layer("attention").value_dense, model.layers[-1]]
    for layer in tuned:
        layer.enable_lora(2, lora_alpha=6)
        move([layer.lora_kernel_b])
    expected = array(model(SEQUENCES))
    assert not np.allclose(expected, before, atol=0.1)
    assert_allclose(array(add_noise(model, chosen)(SEQUENCES)), expected, rtol=1e-4, atol=1e-4)


def test_a_model_with_nothing_to_convert_names_the_candidates():
    convolutions = [layers.Conv2D(1, 1, name=f"conv_{n}") for n in range(13)]
    model = keras.Sequential([keras.Input((1, 1, 1)), *convolutions])
    with pytest.raises(ValueError, match="no noise.*layers=.* 13 .*'conv_12'"):
        add_noise(model)
    with pytest.raises(ValueError, match="No plain layer"):
        add_noise(keras.Sequential([keras.Input((1,)), layers.ReLU()]))


def test_a_quantized_layer_is_refused():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    model.quantize("int8")
    with pytest.raises(ValueError, match="quantized to int8.*before `quantize`"):
        add_noise(model)


@pytest.mark.parametrize("use_bias", [True, False])
def test_new_layers_get_the_papers_sigma_and_trained_ones_a_share_of_their_weights(use_bias):
    dense = [layers.Dense(4, use_bias=use_bias, name=name) for name in ("trained", "new")]
    einsum = layers.EinsumDense("ab,bcd->acd", (2, 3), name="einsum")
    model = keras.Sequential([keras.Input((4,)), *dense, einsum])
    move(dense[0].weights)
    trained, *new = noisy_layers(add_noise(model)).values()
    assert_allclose(array(trained.kernel_sigma), 0.02 * np.abs(array(dense[0].kernel)), rtol=1e-5)
    for layer in (*new, add_noise(model, sigma0=0.5).layers[0]):
        assert_allclose(array(layer.kernel_sigma), 0.25)


@pytest.mark.parametrize("units", [1.0, 1000.0])
def test_the_default_noise_keeps_a_fit_in_any_units(units):
    x = units * RNG.normal(size=(64, 8)).astype("float32")
    y = x @ RNG.normal(size=(8, 1)) / units + 1
    model = keras.Sequential([keras.Input((8,)), layers.Dense(1)])
    solution = np.linalg.lstsq(np.c_[x, np.ones(64)], y, rcond=None)[0]
    model.set_weights([solution[:8], solution[8]])
    noisy = add_noise(model, seed=0)
    error = np.mean([np.abs(array(call_with_noise(noisy, x)) - y) for _ in range(8)])
    assert 0.001 < error / np.abs(y).mean() < 0.03


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Agents need TensorFlow.")
def test_an_agent_trains_saves_and_exports_noisy_attention_and_convolution(tmp_path):
    network = add_noise(attending(), ["conv", "attention"], seed=0)
    before = sigma_stats(network)
    agent = quick(kn.agents.DQN, network, exploration=kn.exploration.LayerNoise())
    agent.fit(Random(spaces.Box(-1, 1, (5, 4)), spaces.Discrete(2)), 24, verbose=0)
    after = sigma_stats(network)
    assert all(after[path]["kernel"] != before[path]["kernel"] for path in before)
    lines = []
    agent.summary(print_fn=lambda text, **_: lines.append(text))
    [acting] = [line for line in lines if "Acts with" in line]
    assert "Acts with: NumPy" in acting

    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    x = np.tanh(SEQUENCES)
    assert_array_equal(loaded.predict(x), agent.predict(x))
    assert array(loaded.policy_model()(x)).tolist() == agent.predict(x).argmax(1).tolist()
