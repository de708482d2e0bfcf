import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from keras_noisy.layers._lookup import product

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It is traced.")


@pytest.mark.parametrize("jit", [False, True])
def test_a_look_up_gives_the_product_and_its_gradients(jit):
    rng = np.random.default_rng(0)
    kernel, upstream = rng.normal(size=(1100, 3)).astype("f"), rng.normal(size=(16, 3)).astype("f")
    one_hot = np.eye(1100, dtype="f")[[0, 1099, 1024, *[7] * 13]]
    one_hot[3:6] *= [[0], [-2], [0.5]]
    cancelling = one_hot.copy()
    cancelling[0, 5] = -1

    @tf.function(jit_compile=jit)
    def run(x, weights):
        result = product(x, weights)
        return result, *tf.gradients(result, [x, weights], upstream)

    for x in (one_hot, cancelling, rng.normal(size=one_hot.shape).astype("f")):
        expected = x @ kernel, upstream @ kernel.T, x.T @ upstream
        for found, wanted in zip(run(x, kernel), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-3)
    assert "StatelessIf" in {
        op.type for op in run.get_concrete_function(x, kernel).graph.operations
    }
