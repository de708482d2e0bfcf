"""Describes an agent's parts as JSON values, to compare them with those of a file."""

import json
from typing import Any

import keras
import numpy as np

from keras_noisy.agents._settings import SAVED_WHOLE, Settings
from keras_noisy.layers import layers_by_path
from keras_noisy.learning import AddOn


def described(part: object) -> Any:
    """Returns the class and the arguments of an optimizer, a replay or some strategies."""
    text = json.dumps(part, default=_class_and_config)
    return json.loads(text, object_hook=_without_name)


def describe_choices(settings: Settings, optimizer: dict[str, Any] | None) -> dict[str, Any]:
    """Returns what a user chose beside the plain settings. A backup must agree with it."""
    description = described({name: settings.values.get(name) for name in SAVED_WHOLE})
    description["optimizer"] = optimizer
    description["layers"] = [_describe_layers(model) for model in settings.user_models()]
    add_ons = settings.values["add_ons"]
    if add_ons:
        description["add_ons"] = [_describe_add_on(add_on) for add_on in add_ons]
    return description


def has_other_layers(model: keras.Model, saved: dict[str, Any]) -> bool:
    """Whether a serialised network has other layers, activations or inputs than `model`."""
    return _outline(keras.saving.serialize_keras_object(model)) != _outline(saved)


def _class_and_config(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    try:
        config = value.get_config()
    except (AttributeError, NotImplementedError):
        config = {}
    return {"class": type(value).__name__} | config


def _without_name(config: dict[str, Any]) -> dict[str, Any]:
    """Keras numbers its objects' names in the order in which they were made."""
    return {key: value for key, value in config.items() if key != "name"}


def _describe_add_on(add_on: AddOn) -> Any:
    """A model's config holds the numbered names of its layers, so its outline stands for it."""
    config = keras.tree.map_structure(
        lambda value: _describe_layers(value) if isinstance(value, keras.Model) else value,
        add_on.get_config(),
    )
    return described({"class": type(add_on).__name__} | config)


def _describe_layers(model: keras.Model) -> list[str]:
    """Returns each layer's class and activation, which equal shapes of weights do not show."""
    texts = []
    for layer in layers_by_path(model).values():
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        texts.append(f"{type(layer).__name__}({activation})")
    return texts


def _outline(serialized: dict[str, Any]) -> list[tuple[str, object]]:
    layers = serialized["config"].get("layers", [])
    return [
        (layer["class_name"], layer["config"].get("dtype" if _is_input(layer) else "activation"))
        for layer in layers
    ]


def _is_input(layer: dict[str, Any]) -> bool:
    return layer["class_name"] == "InputLayer"
