"""Makes a target network, and moves it."""

from typing import Any

import keras
import tensorflow as tf

from keras_noisy.agents._policy import Policy
from keras_noisy.layers._copy import copy_model
from keras_noisy.runtime._compiling import trace


def make(policy: Policy) -> keras.Model:
    """Returns a frozen copy of the policy's network."""
    network = policy.network
    target = copy_model(network)
    if not policy.recurrent:
        graph = trace(lambda *leaves: target(policy.encode(leaves)), policy.example_view(1))
        # A layer that is reached through a closure or a global is not copied with the model.
        handles = {id(weight.value.handle) for weight in network.weights}
        if any(id(captured) in handles for captured in graph.captured_inputs):
            raise ValueError(
                f"A copy of '{network.name}' would share weights with it. Keep each of its layers "
                "as an attribute of the model, and call it through that attribute."
            )
    if [weight.shape for weight in target.weights] != [weight.shape for weight in network.weights]:
        raise ValueError(
            f"Cannot copy '{network.name}' as a target network. Keep each of its layers and "
            "weights as an attribute of the model, or in a list or dict that is one."
        )
    move(target, network, 1.0)
    target.trainable = False
    return target


def move(target: keras.Model, network: keras.Model, rate: Any) -> None:
    """Moves every weight, statistics too, by the share `rate`. At 0 and 1 the result is exact."""
    for slow, fast in zip(target.weights, network.weights, strict=True):
        if "float" in slow.dtype:
            share = tf.cast(rate, slow.dtype)
            slow.assign((1 - share) * slow.value + share * fast.value)
        else:
            slow.assign(tf.where(rate > 0, fast.value, slow.value))
