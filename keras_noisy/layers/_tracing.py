"""Tells whether the code that is running is being traced, and can draw fresh noise there."""

import importlib

import keras
import tensorflow as tf


def is_tracing() -> bool:
    """Whether this is `tf.function` or `jax.jit`, where a NumPy array becomes a constant."""
    if keras.backend.backend() == "jax":
        jax = importlib.import_module("jax")
        return isinstance(jax.numpy.add(0, 0), jax.core.Tracer)
    return bool(tf.inside_function())


def require_advancing_seeds() -> None:
    """Refuses a `jax.jit` function that has no way to carry a seed to its next call."""
    if keras.backend.backend() != "jax" or not is_tracing():
        return
    with keras.StatelessScope(initialize_variables=False) as scope:
        is_stateless = scope.original_scope is not None
    if not is_stateless:
        raise ValueError(
            "Inside `jax.jit`, this noise would be the same at every call. Draw it outside with "
            "`sample_noise`, and pass it in as an argument for `call_with_noise`. Or call "
            "`call_with_noise` in a model that you run with `stateless_call`."
        )
