"""Custom gradients that are freed with their graph."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def custom_gradient(function: Callable[..., Any]) -> Callable[..., tf.Tensor]:
    """`tf.custom_gradient`, for a function of symbolic tensors with one result.

    TensorFlow registers each gradient function for the life of the process. Its closure would keep
    the whole graph alive, so the graph owns it, and TensorFlow gets a weak reference.
    """

    def forward(*inputs: tf.Tensor) -> Any:
        result, gradients = function(*inputs)
        result.op.keras_noisy_gradients = gradients
        proxy = weakref.proxy(gradients)
        return result, lambda upstream: proxy(upstream)

    return tf.custom_gradient(forward)
