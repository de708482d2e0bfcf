"""Renames the nodes of a traced graph, so that TensorBoard's boxes are easy to read."""

import re
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from keras_noisy.layers import layers_by_path, own_weights

#: A `GraphDef`. TensorFlow's protocol buffers have no public types.
Definition = Any

# A loss calls the networks and draws their noise, so those are traced inside its scope.
_INSIDE_LOSS = re.compile(r"(?<=/)loss/(?=(?:online|target|noise)(?:_\d+)?/)")
_NOISE_DRAW = re.compile(r"^(update/(?:[^/]+/)?noise)(_\d+)?/")
# A tape puts its nodes at the top, under the scope of the op that they differentiate.
_TAPE = re.compile(r"^gradient_tape/(update/(?:[^/]+/)?)(?=loss/)")


def readable_definition(graph: tf.Graph, models: Iterable[tuple[str, keras.Model]]) -> Definition:
    """Returns the graph's definition, with each weight under its name.

    Args:
        graph: The graph of a concrete function.
        models: The networks, each with the name of its box in `weights`.
    """
    definition = graph.as_graph_def()
    weights = _weight_nodes(graph, models)
    renamed = {}
    taken: set[str] = set()
    for node in definition.node:
        name = _regrouped(node.name)
        if node.name in weights:
            name = weights[node.name]
        elif node.op == "ReadVariableOp" and node.input[0] in weights:
            name = _name_of_read(name, weight=weights[node.input[0]])
        while name in taken:
            name += "_"
        taken.add(name)
        renamed[node.name] = name
    for node in definition.node:
        node.name = renamed[node.name]
        node.input[:] = [re.sub(r"[^^:]+", lambda m: renamed[m[0]], x, count=1) for x in node.input]
    return definition


def _regrouped(name: str) -> str:
    name = _INSIDE_LOSS.sub("", _TAPE.sub(r"\1gradients/", name))
    return _NOISE_DRAW.sub(r"\1/sample\2/", name)


def _weight_nodes(graph: tf.Graph, models: Iterable[tuple[str, keras.Model]]) -> dict[str, str]:
    """Returns a name for each placeholder through which the graph gets a weight."""
    names: dict[int, str] = {}
    for box, model in models:
        for path, layer in layers_by_path(model).items():
            for weight in own_weights(layer):
                names.setdefault(id(weight.value.handle), f"weights/{box}/{path}/{weight.name}")
    return {
        placeholder.op.name: names[id(handle)]
        for handle, placeholder in graph.captures
        if id(handle) in names
    }


def _name_of_read(name: str, weight: str) -> str:
    """Within its layer's box, the op that reads a weight takes that weight's name."""
    *_, layer, variable = weight.split("/")
    # Keras 3.11 gives a layer's scope a number.
    box = re.match(rf".*/{re.escape(layer)}(_\d+)?/", name)
    return box[0] + variable if box else name
