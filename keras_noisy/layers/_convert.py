"""Adds noise to a model, or takes it out."""

import inspect
from collections.abc import Iterable
from typing import Any

import keras
from keras.layers import Layer

from keras_noisy._common.seeds import seed_stream
from keras_noisy.layers._affine import NOISE_ARGUMENTS
from keras_noisy.layers._conv import NoisyConv2D
from keras_noisy.layers._copy import copy_model, rebuild
from keras_noisy.layers._dense import NoisyDense
from keras_noisy.layers._head import Head
from keras_noisy.layers._inspect import layers_by_path, require_built
from keras_noisy.layers._lookup import Dense
from keras_noisy.layers._noisy import NoisyLayer

_NOISY_TWINS = {keras.layers.Dense: NoisyDense, Dense: NoisyDense, keras.layers.Conv2D: NoisyConv2D}


def add_noise(
    model: keras.Model, layers: Iterable[str | Layer] | None = None, **noisy_arguments: Any
) -> keras.Model:
    """Returns a copy of `model` in which `Dense` layers are `NoisyDense`, with their weights.

    Args:
        model: A built model. It is left as it is.
        layers: The layers to convert, as paths or as the layers themselves. They may be
            `Conv2D` too. `None` converts every `Dense` and every head.
        **noisy_arguments: `factorized`, `sigma0`, `per_sample`, `sigma_regularizer` and `seed`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="out")])
        >>> list(kn.layers.noisy_layers(kn.layers.add_noise(model, sigma0=0.2)))
        ['out']
    """
    if unknown := set(noisy_arguments) - set(NOISE_ARGUMENTS):
        raise TypeError(f"`add_noise` takes {NOISE_ARGUMENTS}. Received: {sorted(unknown)}")
    plain = {
        path: layer
        for path, layer in _outer_layers(model).items()
        if type(layer) in _NOISY_TWINS or (isinstance(layer, Head) and not layer.noisy)
    }
    if layers is None:
        chosen = [layer for layer in plain.values() if type(layer) is not keras.layers.Conv2D]
    else:
        wanted = [layers] if isinstance(layers, str | Layer) else layers
        chosen = [_find(plain, layer) for layer in wanted]
    seeds = seed_stream(noisy_arguments.pop("seed", None))
    replacements = {
        id(layer): rebuild(layer, _with_noise(layer, noisy_arguments | {"seed": next(seeds)}))
        for layer in chosen
    }
    return copy_model(model, replacements)


def strip_noise(model: keras.Model) -> keras.Model:
    """Returns a copy of `model` with each noisy layer replaced by a plain one with its means.

    A head stays a head, with `noisy=False`.
    """
    replacements = {}
    for layer in _outer_layers(model).values():
        if isinstance(layer, NoisyLayer):
            replacements[id(layer)] = rebuild(layer, layer.without_noise())
        elif isinstance(layer, Head) and layer.noisy:
            replacements[id(layer)] = rebuild(layer, _changed_head(layer, {"noisy": False}))
    return copy_model(model, replacements)


def _outer_layers(model: keras.Model) -> dict[str, Layer]:
    """Returns the layers that are not inside a head: a head is converted as a whole."""
    layers = layers_by_path(model)
    require_built(model)
    if isinstance(model, Head | NoisyLayer):
        return {model.name: model}
    wholes = tuple(f"{p}/" for p, layer in layers.items() if isinstance(layer, Head | NoisyLayer))
    return {path: layer for path, layer in layers.items() if not path.startswith(wholes)}


def _find(plain: dict[str, Layer], wanted: str | Layer) -> Layer:
    for path, layer in plain.items():
        if wanted is layer or wanted == path:
            return layer
    raise ValueError(
        f"Cannot add noise to {wanted!r}. The Dense layers, Conv2D layers and plain heads of "
        f"this model are {list(plain)}."
    )


def _changed_head(head: Head, changes: dict[str, Any]) -> Head:
    # An activation is passed as it is, since a plain function has no config.
    config = {k: getattr(head, k) if "activation" in k else v for k, v in head.get_config().items()}
    return type(head).from_config(config | changes)


def _with_noise(layer: Layer, arguments: dict[str, Any]) -> Layer:
    if isinstance(layer, Head):
        return _changed_head(layer, arguments | {"noisy": True})
    config = layer.get_config()
    twin: Any = _NOISY_TWINS[type(layer)]
    known = {
        name for cls in twin.__mro__[:4] for name in inspect.signature(cls.__init__).parameters
    }
    config = {key: value for key, value in config.items() if key in known}
    return twin.from_config(config | arguments | {"activation": layer.activation})
