"""Writes a traced graph for TensorBoard's Graphs tab."""

import os
from typing import Any

import keras
import tensorflow as tf

from keras_noisy.agents import Agent
from keras_noisy.layers import is_graph_model


def write_graph(agent_or_model: keras.Model, log_dir: str | os.PathLike[str]) -> None:
    """Writes the graph alone, with boxes that carry the layers' names, and runs nothing.

    Args:
        agent_or_model: A built agent, whose policy and one update are shown, or a built model,
            whose training pass is.
        log_dir: The folder to give to `tensorboard --logdir`.
    """
    graph = trace_graph(agent_or_model)
    writer = tf.summary.create_file_writer(os.fspath(log_dir))
    with writer.as_default():
        tf.summary.graph(graph)
    writer.close()


def trace_graph(model: keras.Model) -> tf.Graph:
    if keras.backend.backend() != "tensorflow":
        raise ValueError("A graph needs the TensorFlow backend. Pass `write_graph=False`.")
    if isinstance(model, Agent):
        return model._graph()
    function = tf.function(lambda inputs: model(inputs, training=True), autograph=False)
    return function.get_concrete_function(_input_specs(model)).graph


def _input_specs(model: keras.Model) -> Any:
    if is_graph_model(model):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        return keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs)
    config = model.get_build_config() or {}
    shapes = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    if shapes is None:
        raise ValueError(
            f"The inputs of '{model.name}' are not known. Give it a `keras.Input`, or call it once."
        )
    return keras.tree.map_shape_structure(lambda s: tf.TensorSpec(s, model.input_dtype), shapes)
