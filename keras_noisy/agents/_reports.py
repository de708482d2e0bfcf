"""What an agent shows of itself: predictions, a summary, and its graph."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.agents._policy import widen
from keras_noisy.runtime._compiling import trace

if TYPE_CHECKING:
    from keras_noisy.agents._agent import Agent


def predict(agent: "Agent", observations: Any, batch_size: int) -> Any:
    policy = agent._policy_seeing(observations, None, axes=1)
    view = policy.spaces.checked(observations, axes=2 if policy.recurrent else 1)
    model = policy.recurrent.sequences if policy.recurrent else policy.network
    pieces = []
    for start in range(0, max(1, len(view[0])), batch_size):
        inputs = policy.encode([tf.constant(array[start : start + batch_size]) for array in view])
        pieces.append(agent._predictions(widen(model(inputs, training=False))))
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *pieces)


def describe(agent: "Agent") -> dict[str, str]:
    length = agent._burst_length()
    mode = agent._ready_learner().mode(length).replace("xla", "XLA")
    return {
        "Exploration": ", ".join(map(repr, agent._strategies)) or "none",
        "Acts with": agent._actor(1, agent._strategies, np.random.default_rng(0)).describe(),
        "Learns with": f"{mode}, up to {length} updates in a burst",
    }


def graph(agent: "Agent") -> tf.Graph:
    """Traces the exploring policy and one update, outside any loop, and runs neither."""
    learner, policy = agent._ready_learner(), agent._policy
    actor = agent._actor(1, agent._strategies, np.random.default_rng(0))
    act, act_examples = policy.graph(actor.variant(len(policy.spaces.fields), explore=True))
    row, shared = agent._example()
    row = row | {name: rows[0] for name, rows in agent._scheduled_inputs(1).items()}
    update, update_examples = learner.as_function(learner.update, row, shared)

    parts = {"policy": (act, act_examples), "update": (update, update_examples)}

    def both() -> None:
        for name, (function, examples) in parts.items():
            with tf.name_scope(name):
                with tf.name_scope("inputs"):
                    inputs = [
                        tf.raw_ops.Placeholder(dtype=x.dtype, shape=x.shape) for x in examples
                    ]
                function(*inputs)

    return trace(both, []).graph
