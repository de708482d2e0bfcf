"""Writes a traced graph for TensorBoard's Graphs tab."""

import weakref
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_noisy._common import paths
from keras_noisy.agents import Agent, Summary
from keras_noisy.callbacks._graph_names import Definition, readable_definition
from keras_noisy.layers import is_graph_model

_TRACED: "weakref.WeakKeyDictionary[Any, Traced]" = weakref.WeakKeyDictionary()


class Traced(NamedTuple):
    """A graph's definition, and the log folders that it has been written to."""

    definition: Definition
    folders: set[str]


def write_graph(agent_or_model: keras.Model, log_dir: paths.PathLike) -> None:
    """Writes only the graph, with nodes named after the layers. The model is not run.

    Args:
        agent_or_model: A built agent, whose policy and one update are shown, or a built model,
            whose training pass is shown.
        log_dir: The folder to give to `tensorboard --logdir`.
    """
    graph = _trace(agent_or_model)
    writer = tf.summary.create_file_writer(paths.resolve(log_dir))
    with writer.as_default():
        tf.summary.graph(graph)
    writer.close()


def traced_graph(model: keras.Model) -> Traced:
    """Traces a plain model's graph once, and an agent's again only if its updates are retraced."""
    owner = Summary(model).learner() if isinstance(model, Agent) else model
    if owner not in _TRACED:
        _TRACED[owner] = Traced(_trace(model), set())
    return _TRACED[owner]


def _trace(model: keras.Model) -> Definition:
    if keras.backend.backend() != "tensorflow":
        raise ValueError("A graph needs the TensorFlow backend. Pass `write_graph=False`.")
    if isinstance(model, Agent):
        summary = Summary(model)
        models = [(f"{role}/{name}", each) for role, name, each in summary.models()]
        return readable_definition(summary.graph(), models)
    function = tf.function(lambda inputs: model(inputs, training=True), autograph=False)
    graph = function.get_concrete_function(_input_specs(model)).graph
    return readable_definition(graph, [(model.name, model)])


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
