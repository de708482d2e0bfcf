"""Settings that make every test cheaper, and a seed for each.

Keras and TensorFlow are imported inside the fixtures: they must find the environment variables
set, and the process that only hands out tests to the others need not import them at all.
"""

import gc
import os

import hypothesis
import pytest

# The tests run in several processes, so each gets one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Do not lower XLA's optimisation level to save time: at 0, PosteriorDQN's loss comes out infinite.

# Importing and tracing make millions of objects. At Python's usual thresholds, the garbage
# collector takes a fifth of the time.
gc.set_threshold(100_000, 3, 3)

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    """Spares the garbage collector from searching the imported modules again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    from tests.helpers import seed_keras

    seed_keras()


@pytest.fixture(autouse=True, scope="module")
def _graph_optimizer(request):
    """Grappler takes a third of a tiny agent's run, so only marked modules have it."""
    import tensorflow as tf

    is_wanted = request.node.get_closest_marker("grappler") is not None
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_wanted})


@pytest.fixture(params=["mixed_float16", "mixed_bfloat16", "float64"])
def precision(request):
    import keras

    if request.param == "float64" and keras.backend.backend() == "jax":
        pytest.skip("JAX has no float64 unless it is switched on for the whole process.")
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")
