"""Adds noise to a model, or takes it out."""

from collections.abc import Iterable
from typing import Any

import keras
from keras.layers import Layer

from keras_noisy._common.seeds import seed_stream
from keras_noisy.layers._affine import NOISE_ARGUMENTS
from keras_noisy.layers._copy import copy_model, rebuild
from keras_noisy.layers._head import Head
from keras_noisy.layers._inspect import layers_by_path, require_built
from keras_noisy.layers._noisy import NoisyLayer, noisy_class_for


def add_noise(
    model: keras.Model, layers: Iterable[str | Layer] | None = None, **noisy_arguments: Any
) -> keras.Model:
    """Returns a copy of `model` in which `Dense` layers are `NoisyDense`, with their weights.

    Args:
        model: A built model. It is left as it is.
        layers: The layers to convert, as paths or as the layers themselves. They may be
            `Conv2D` too. `None` converts every `Dense`, every head, and every layer that a
            `NoisyLayer` of your own replaces.
        **noisy_arguments: `factorized`, `sigma0`, `per_sample`, `sigma_regularizer` and `seed`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="out")])
        >>> list(kn.layers.noisy_layers(kn.layers.add_noise(model, sigma0=0.2)))
        ['out']
    """
    unknown = set(noisy_arguments) - set(NOISE_ARGUMENTS)
    if unknown:
        raise TypeError(f"`add_noise` takes {NOISE_ARGUMENTS}. Received: {sorted(unknown)}")
    plain = {path: layer for path, layer in _outer_layers(model).items() if _can_be_noisy(layer)}
    if layers is None:
        chosen = [layer for layer in plain.values() if _is_chosen_by_default(layer)]
    else:
        wanted = [layers] if isinstance(layers, str | Layer) else layers
        chosen = [_find(plain, layer) for layer in wanted]
    seeds = seed_stream(noisy_arguments.pop("seed", None))
    replacements = {}
    for layer in chosen:
        noisy = _with_noise(layer, seed=next(seeds), **noisy_arguments)
        replacements[id(layer)] = rebuild(layer, noisy)
    return copy_model(model, replacements)


def strip_noise(model: keras.Model) -> keras.Model:
    """Returns a copy of `model` with each noisy layer replaced by a plain one with its means.

    A head stays a head, with `noisy=False`. A subclass that has its own `call`, and names no plain
    layer for it, stays too, with a sigma of 0.
    """
    replacements = {}
    for layer in _outer_layers(model).values():
        if isinstance(layer, NoisyLayer) and not _has_plain_form(layer):
            replacements[id(layer)] = _silenced(layer)
        elif isinstance(layer, NoisyLayer) or (isinstance(layer, Head) and layer.noisy):
            replacements[id(layer)] = rebuild(layer, layer.without_noise())
    return copy_model(model, replacements)


def _has_plain_form(layer: NoisyLayer) -> bool:
    """Whether the class that defines its `call`, or a subclass of that, names a plain layer."""
    for layer_class in type(layer).__mro__:
        if vars(layer_class).keys() & {"plain_classes", "without_noise"}:
            return True
        if "call" in vars(layer_class):
            break
    return False


def _silenced(layer: NoisyLayer) -> NoisyLayer:
    copy = copy_model(layer)
    for _, sigma in copy.means_and_sigmas().values():
        sigma.assign(keras.ops.zeros(sigma.shape, sigma.dtype))
    return copy


def _outer_layers(model: keras.Model) -> dict[str, Layer]:
    """Returns the layers that are not inside a head: a head is converted as a whole."""
    layers = layers_by_path(model)
    require_built(model)
    if isinstance(model, Head | NoisyLayer):
        return {model.name: model}
    wholes = tuple(
        f"{path}/" for path, layer in layers.items() if isinstance(layer, Head | NoisyLayer)
    )
    return {path: layer for path, layer in layers.items() if not path.startswith(wholes)}


def _find(plain: dict[str, Layer], wanted: str | Layer) -> Layer:
    for path, layer in plain.items():
        if wanted is layer or wanted == path:
            return layer
    raise ValueError(
        f"Cannot add noise to {wanted!r}. The layers of this model that have a noisy form, such as "
        f"Dense layers, Conv2D layers and plain heads, are {list(plain)}."
    )


def _can_be_noisy(layer: Layer) -> bool:
    if isinstance(layer, Head):
        return not layer.noisy
    return noisy_class_for(layer) is not None


def _is_chosen_by_default(layer: Layer) -> bool:
    noisy_class = noisy_class_for(layer)
    return isinstance(layer, Head) or (noisy_class is not None and noisy_class.is_added_by_default)


def _with_noise(layer: Layer, **noisy_arguments: Any) -> Layer:
    if isinstance(layer, Head):
        return layer.with_noise(**noisy_arguments)
    noisy_class = noisy_class_for(layer)
    assert noisy_class is not None
    return noisy_class.from_plain(layer, **noisy_arguments)
