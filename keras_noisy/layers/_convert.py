"""Adds noise to a model, or takes it out."""

from collections.abc import Iterable
from typing import Any

import keras
from keras.layers import Layer

from keras_noisy._common.seeds import seed_stream
from keras_noisy.layers._affine import NOISE_ARGUMENTS
from keras_noisy.layers._attention import NOISY_ATTENTION, NoisyAttention
from keras_noisy.layers._copy import copy_model, rebuild
from keras_noisy.layers._generators import making_layers
from keras_noisy.layers._head import Head
from keras_noisy.layers._inspect import layers_by_path, noisy_layers, require_built
from keras_noisy.layers._noisy import NoisyLayer, noisy_class_for
from keras_noisy.layers._trained import is_trained, shrink_sigma

# An error lists at most this many paths.
_LISTED_PATHS = 12


def add_noise(
    model: keras.Model, layers: Iterable[str | Layer] | None = None, **noisy_arguments: Any
) -> keras.Model:
    """Returns a copy of `model` in which `Dense` layers are `NoisyDense`, with their weights.

    Without noise, the copy computes what `model` does: a LoRA is merged into its kernel. With no
    `sigma0`, a new layer gets the NoisyNet paper's sigma. A trained layer keeps its fit, since each
    of its sigmas starts at 2% of the weight's size.

    Args:
        model: A built model. It is left as it is.
        layers: The layers to convert, as paths or as the layers themselves. They may be
            `Conv1D` and `Conv2D` too. `None` converts every `Dense`, `EinsumDense`, attention
            layer and head, and every layer that a `NoisyLayer` of your own replaces.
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
    if not chosen and not noisy_layers(model):
        raise ValueError(f"`add_noise` would leave '{model.name}' with no noise. {_advice(plain)}")
    seeds = seed_stream(noisy_arguments.pop("seed", None))
    replacements = {}
    for layer in chosen:
        _require_float_weights(layer)
        with making_layers(as_copies=False):
            noisy = rebuild(layer, _with_noise(layer, seed=next(seeds), **noisy_arguments))
        if noisy_arguments.get("sigma0") is None and is_trained(layer):
            shrink_sigma(noisy)
        replacements[id(layer)] = noisy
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
        elif isinstance(layer, NoisyLayer | NoisyAttention) or (
            isinstance(layer, Head) and layer.noisy
        ):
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
    """Returns the layers that are not inside one which is converted as a whole."""
    layers = layers_by_path(model)
    require_built(model)
    if _is_whole(model):
        return {model.name: model}
    wholes = tuple(f"{path}/" for path, layer in layers.items() if _is_whole(layer))
    return {path: layer for path, layer in layers.items() if not path.startswith(wholes)}


def _is_whole(layer: Layer) -> bool:
    return isinstance(layer, Head | NoisyLayer | NoisyAttention) or type(layer) in NOISY_ATTENTION


def _find(plain: dict[str, Layer], wanted: str | Layer) -> Layer:
    for path, layer in plain.items():
        if wanted is layer or wanted == path:
            return layer
    raise ValueError(f"Cannot add noise to {wanted!r}. {_advice(plain)}")


def _advice(plain: dict[str, Layer]) -> str:
    """Names the layers that could be converted."""
    if not plain:
        return (
            "No plain layer of this model has a noisy form. Add a `kn.layers.NoisyDense`, or "
            "subclass `kn.layers.NoisyLayer` for one of its layers."
        )
    paths = list(plain)
    if len(paths) <= _LISTED_PATHS:
        return f"Choose `layers=` from those that have a noisy form: {paths}."
    return (
        f"Choose `layers=` from the {len(paths)} that have a noisy form. Those nearest to the "
        f"output are {paths[-_LISTED_PATHS:]}."
    )


def _require_float_weights(layer: Layer) -> None:
    for part in layers_by_path(layer).values():
        if part.quantization_mode:
            raise ValueError(
                f"Cannot add noise to '{layer.name}', which is quantized to "
                f"{part.quantization_mode}: noise is learned on float weights. Add it to the model "
                "as it was before `quantize`."
            )


def _can_be_noisy(layer: Layer) -> bool:
    if isinstance(layer, Head):
        return not layer.noisy
    return type(layer) in NOISY_ATTENTION or noisy_class_for(layer) is not None


def _is_chosen_by_default(layer: Layer) -> bool:
    noisy_class = noisy_class_for(layer)
    return _is_whole(layer) or (noisy_class is not None and noisy_class.is_added_by_default)


def _with_noise(layer: Layer, **noisy_arguments: Any) -> Layer:
    if isinstance(layer, Head):
        return layer.with_noise(**noisy_arguments)
    noisy_class = NOISY_ATTENTION.get(type(layer)) or noisy_class_for(layer)
    assert noisy_class is not None
    return noisy_class.from_plain(layer, **noisy_arguments)
