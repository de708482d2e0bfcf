"""Gives an exported policy's inputs the names of the observation's parts, whatever those are."""

import keyword
import re
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_noisy.actions import Actions, Part


def parts_in_order(actions: Actions) -> list[Part]:
    """Returns the parts of an action in the order of a model's outputs, where keys are sorted."""
    places = keras.tree.flatten(actions.nest(range(len(actions.parts))))
    return [actions.parts[place] for place in places]


def output_names(actions: Actions) -> tuple[str, ...]:
    """Returns the names for a format that has them. Only a recurrent policy has the last output."""
    names: list[str] = []
    for part in parts_in_order(actions):
        name = part_name("action", part)
        while name in names:
            name += "_"
        names.append(name)
    return (*names, "next_state")


def part_name(stem: str, part: Part) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", "_".join(map(str, (stem, *part.path))))


def named_model(
    inputs: Any, outputs: Any, names: dict[int, str], reserved: Sequence[str]
) -> keras.Model:
    """Returns the model from `inputs` to an action, or to a list that starts with one.

    Args:
        inputs: Nested tensors, with no names of their own.
        outputs: What was computed from them.
        names: The wanted name of each input, by its `id`. Of two that clash, the first is kept.
        reserved: Names that no input may have.
    """
    taken = {"self", *reserved}

    def unused(name: str) -> str:
        """A SavedModel makes each name a Python parameter, and a lower-case op."""
        if not re.match(r"[A-Za-z0-9.]", name):
            name = f"input{name}"
        while keyword.iskeyword(name) or plain_name(name) in taken:
            name += "_"
        taken.add(plain_name(name))
        return name

    names = {key: unused(name) for key, name in names.items()}
    named = keras.tree.map_structure(
        lambda x: keras.Input(x.shape[1:], dtype=x.dtype, name=names[id(x)]), inputs
    )
    body = keras.Model(
        keras.tree.flatten(inputs), keras.tree.flatten(outputs), name=unused("greedy")
    )
    if any(operation.name in taken for operation in body.operations):
        # In a model of their own, ops such as "stack" cannot clash with a key of the observation.
        results = body(keras.tree.flatten(named))
    else:
        results = keras.models.clone_model(body, keras.tree.flatten(named), lambda x: x).outputs
    action, *rest = keras.tree.flatten(results)
    action = keras.layers.Identity(name=unused("action"), autocast=False)(action)
    return _model(named, keras.tree.pack_sequence_as(outputs, [action, *rest]))


def plain_name(name: str) -> str:
    """Returns what is left of a name once a converter has changed its case and its symbols."""
    return re.sub(r"\W", "_", name).lower()


def with_named_outputs(model: keras.Model, names: Sequence[str]) -> keras.Model:
    """Returns the model with a dict of outputs, whose keys the converters take as names."""
    return _model(model.input, dict(zip(names, model.outputs, strict=False)))


def _model(inputs: Any, outputs: Any) -> keras.Model:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        return keras.Model(inputs, outputs, name="policy")
