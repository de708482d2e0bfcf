"""Stops a converted layer from giving a config that would undo the conversion.

A subclassed layer that makes its own sub-layers makes them again from its config. So once
`add_noise` or `strip_noise` has replaced one, `clone_model` and `load_model` would bring it back.
"""

import json
import types
from collections.abc import Iterator
from typing import Any

from keras.layers import Layer

from keras_noisy.layers._inspect import layers_by_path


def guard_config(original: Layer, copy: Layer) -> None:
    """Gives `copy` a `get_config` that refuses, unless the config has the layers that differ."""
    was_guarded = hasattr(original, "_constructed_classes")
    constructed = _classes_below(original)
    if was_guarded:
        constructed = json.loads(original._constructed_classes)
    if constructed != _classes_below(copy):
        copy._constructed_classes = json.dumps(constructed)  # As text, which Keras does not track.
        copy.get_config = types.MethodType(_checked_config, copy)
    elif was_guarded:
        # Keras fills in a constructor's arguments only while `get_config` is its own.
        del copy._constructed_classes
        del copy.get_config


def _classes_below(layer: Layer) -> dict[str, str]:
    return {path: type(each).__name__ for path, each in layers_by_path(layer).items()}


def _checked_config(layer: Layer) -> dict[str, Any]:
    config = type(layer).get_config(layer)
    constructed = json.loads(layer._constructed_classes)
    named = set(_names_in(list(config.values())))
    lost = [
        path
        for path, name in _classes_below(layer).items()
        if constructed.get(path, name) != name and named.isdisjoint(path.split("/"))
    ]
    if lost:
        # Keras raises the same for any layer that has no config, and its callbacks expect that.
        raise NotImplementedError(
            f"Cannot save or clone '{layer.name}'. `add_noise` or `strip_noise` replaced its "
            f"layers {lost}, and {type(layer).__name__} would make the old ones again. Make "
            "another model, convert it in the same way, and move the weights with `set_weights`, "
            "or with `save_weights` and `load_weights`. Or write the new layers into the class."
        )
    return config


def _names_in(value: object) -> Iterator[str]:
    """Yields the name of each layer that a config holds, as itself or as its own config."""
    if isinstance(value, Layer):
        yield value.name
    elif isinstance(value, dict):
        if isinstance(value.get("name"), str):
            yield value["name"]
        yield from _names_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names_in(item)
