"""A noisy layer is one class. The one here is defined by the test, and nothing else changes."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

import keras_noisy as kn
from tests.helpers import events, quick

array = ops.convert_to_numpy
X = np.float32([[-1, -2, -3, 4], [1, 2, 3, -4]])


class Gain(keras.layers.Layer):
    """The plain layer: it multiplies each feature by a learned number."""

    def __init__(self, start=1.0, doubles=False, **kwargs):
        super().__init__(**kwargs)
        self.start = start
        self.doubles = doubles

    def build(self, input_shape):
        initializer = keras.initializers.Constant(self.start)
        self.gain = self.add_weight(input_shape[-1:], initializer, name="gain")

    def call(self, inputs):
        return inputs * self.gain * (2 if self.doubles else 1)

    def get_config(self):
        return super().get_config() | {"start": self.start, "doubles": self.doubles}


@keras.saving.register_keras_serializable("tests")
class NoisyGain(kn.layers.NoisyLayer):
    plain_classes = (Gain,)

    def __init__(self, start=1.0, **kwargs):
        super().__init__(**kwargs)
        self.start = start

    def build(self, input_shape):
        self.gain = self.add_weight(input_shape[-1:], "zeros", name="gain")
        self.sigma = self.add_weight(input_shape[-1:], "ones", name="sigma")

    def noise_shapes(self):
        return {"gain": tuple(self.gain.shape)}

    def means_and_sigmas(self):
        return {"kernel": (self.gain, self.sigma)}

    def call(self, inputs, training=None):
        noise = self.current_noise(inputs, training)
        if noise is None:
            return inputs * self.gain
        return inputs * (noise["gain"] * self.sigma + self.gain)


class LoudGain(NoisyGain):
    """It inherits `plain_classes`, so `add_noise` must not choose it."""


def plain_model(**arguments):
    return keras.Sequential([keras.Input((4,)), Gain(3.0, name="gain", **arguments)])


def test_a_new_layer_is_added_sampled_and_stripped():
    noisy = kn.layers.add_noise(plain_model(), seed=0)
    assert type(noisy.layers[0]) is NoisyGain
    assert_allclose(array(noisy(X)), 3 * X)
    assert not np.allclose(array(noisy(X, training=True)), 3 * X)
    noise = kn.layers.sample_noise(noisy, batch_size=2, seed=0)
    expected = (3 + noise["gain"]["gain"]) * X
    assert_allclose(array(kn.layers.call_with_noise(noisy, X, noise)), expected, rtol=1e-5)
    assert kn.layers.sigma_stats(noisy)["gain"]["kernel"]["mean_abs"] == 1

    stripped = kn.layers.strip_noise(noisy)
    assert type(stripped.layers[0]) is Gain
    assert_allclose(array(stripped(X, training=True)), 3 * X)


def test_a_setting_that_the_noisy_layer_lacks_is_refused():
    with pytest.raises(ValueError, match="NoisyGain takes no `doubles`"):
        kn.layers.add_noise(plain_model(doubles=True))


def test_an_argument_that_the_noisy_layer_lacks_is_named():
    with pytest.raises(ValueError, match=r"NoisyGain takes no `sigma0`.*layers=\['gain'\]"):
        kn.layers.add_noise(plain_model(), sigma0=0.1)


def test_the_main_weight_must_be_called_kernel():
    class Renamed(NoisyGain):
        def means_and_sigmas(self):
            return {"gain": (self.gain, self.sigma)}

    with pytest.raises(ValueError, match='Renamed.means_and_sigmas.*"kernel"'):
        kn.layers.sigma_stats(keras.Sequential([keras.Input((4,)), Renamed()]))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Agents need TensorFlow.")
def test_an_agent_explores_logs_saves_and_exports_with_a_new_layer(tmp_path):
    model = keras.Sequential([keras.Input((4,)), Gain(name="gain"), keras.layers.Dense(2)])
    network = kn.layers.add_noise(model, ["gain"], seed=0)
    agent = quick(kn.agents.DQN, network, exploration=kn.exploration.LayerNoise())
    board = kn.callbacks.NoisyTensorBoard(tmp_path / "logs", write_graph=False)
    agent.fit("CartPole-v1", 24, steps_per_epoch=12, callbacks=[board], verbose=0)
    first, *_, last = events(tmp_path / "logs").Scalars("sigma/online/gain")
    assert first.value != last.value
    assert {agent.act(X[0], explore=True) for _ in range(100)} == {0, 1}
    lines = []
    agent.summary(print_fn=lambda text, **_: lines.append(text))
    assert any("Acts with" in line and "NumPy" in line for line in lines)

    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    exported = loaded.policy_model()
    assert not kn.layers.noisy_layers(exported)
    assert array(exported(X)).tolist() == agent.predict(X).argmax(1).tolist()
