"""Models as users write them, whose parts a copy or a trace could lose."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from numpy.testing import assert_allclose

import keras_noisy as kn

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It uses tf.")


@on_tensorflow
def test_a_call_that_is_a_tf_function_is_refused_since_its_noise_would_freeze():
    class Compiled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = kn.layers.NoisyDense(3)

        @tf.function
        def call(self, x):
            return self.dense(x)

    model = Compiled()
    model(X)
    for use in (kn.layers.call_with_noise, kn.layers.noise_effect):
        with pytest.raises(ValueError, match="is a `tf.function`"):
            use(model, X)
    with pytest.raises(ValueError, match="is a `tf.function`"):
        kn.layers.HeldNoise(model)


@on_tensorflow
def test_add_noise_keeps_an_adapted_vocabulary():
    ids = np.array([[7], [90], [7]])
    lookup = layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt(ids)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Dense(2)])
    assert_allclose(kn.layers.add_noise(model)(ids), model(ids))


def test_add_noise_shares_no_weight_of_an_activation_and_unfreezes_none():
    stack = [layers.Dense(3, layers.PReLU()), layers.Dense(2), layers.LayerNormalization()]
    model = keras.Sequential([keras.Input((4,)), *stack])
    stack[1].kernel.trainable = False
    stack[2].gamma.trainable = False
    noisy = kn.layers.add_noise(model)
    assert_allclose(*(ops.convert_to_numpy(each(X)) for each in (noisy, model)), atol=1e-6)
    assert not set(map(id, noisy.weights)) & set(map(id, model.weights))
    assert [weight.name for weight in noisy.non_trainable_weights] == ["kernel", "gamma"]
