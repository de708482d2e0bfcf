"""Finds a model's layers by path, and summarises their sigma."""

import inspect

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from keras_noisy.layers._noisy import NoisyLayer


def sublayers(layer: Layer) -> list[Layer]:
    """Returns the layers directly below `layer`."""
    if isinstance(layer, keras.Model):
        return layer.layers
    found: dict[int, Layer] = {}
    for value in vars(layer).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Layer):
                found[id(item)] = item
    return list(found.values())


def layers_by_path(model: Layer) -> dict[str, Layer]:
    """Returns each layer nested in `model`, once. A layer with no sub-layers returns itself."""
    if not isinstance(model, Layer):
        raise TypeError(f"Expected a Keras model or layer. Received: {model!r}")
    found: dict[str, Layer] = {}
    seen = {id(model)}

    def visit(parent: Layer, prefix: str) -> None:
        for layer in sublayers(parent):
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            path = prefix + layer.name
            repeats = 0
            while path in found:  # A subclassed model may repeat a name.
                repeats += 1
                path = f"{prefix}{layer.name}_{repeats}"
            found[path] = layer
            visit(layer, path + "/")

    if isinstance(model, NoisyLayer) or not sublayers(model):
        found[model.name] = model
    visit(model, "")
    return found


def own_weights(layer: Layer) -> list[keras.Variable]:
    """Returns the weights of `layer` that belong to no layer below it."""
    below = {id(weight) for child in sublayers(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in below]


def noisy_layers(model: Layer) -> dict[str, NoisyLayer]:
    """Returns the noisy layers of `model`, at any depth, by unique path.

    A path joins the layer names below the model with `/`. A shared layer has one path.

    Examples:
        >>> head = kn.layers.DuelingHead(2, noisy=True, name="head")
        >>> list(kn.layers.noisy_layers(keras.Sequential([keras.Input((4,)), head])))
        ['head/value', 'head/advantage']
    """
    return {path: layer for path, layer in random_layers(model).items() if layer.has_sigma}


def random_layers(model: Layer) -> dict[str, NoisyLayer]:
    """Returns all layers that take a noise sample: the noisy layers, and any `RandomInput`."""
    layers = layers_by_path(model)
    return {path: layer for path, layer in layers.items() if isinstance(layer, NoisyLayer)}


def built_random_layers(model: Layer) -> dict[str, NoisyLayer]:
    """As `random_layers`, but only those that are built. Refuses a model that was never built."""
    layers = random_layers(model)
    require_built(model)
    return {path: layer for path, layer in layers.items() if layer.built}


def require_built(model: Layer) -> None:
    if not model.built:
        raise ValueError(
            f"'{model.name}' has no weights yet. Give it a `keras.Input`, or call it once."
        )


def sigma_stats(model: Layer) -> dict[str, dict[str, dict[str, float]]]:
    """Returns `{path: {"kernel" | "bias": {statistic: value}}}` for each noisy layer's sigma.

    The statistics are `mean_abs`, `mean`, `std`, `min` and `max`. Sigma may turn negative, so
    `mean_abs` is the one that tells how much noise there is.
    """
    layers = built_random_layers(model)
    return {path: layer_sigma_stats(layer) for path, layer in layers.items() if layer.has_sigma}


def layer_sigma_stats(layer: NoisyLayer) -> dict[str, dict[str, float]]:
    pairs = layer.means_and_sigmas()
    if "kernel" not in pairs:
        raise ValueError(
            f"`{type(layer).__name__}.means_and_sigmas` must return its main weight under the key "
            f'"kernel", which the logs and the plots show. Received the keys {list(pairs)}.'
        )
    return {name: _summarize(sigma) for name, (_, sigma) in pairs.items()}


def read(variable: keras.Variable) -> np.ndarray:
    """Reads a variable eagerly, as float64."""
    return np.asarray(variable.numpy(), np.float64)


def _summarize(sigma: keras.Variable) -> dict[str, float]:
    values = read(sigma).ravel()
    mean = values.sum() / values.size
    centred = values - mean
    return {
        "mean_abs": float(np.abs(values).sum() / values.size),
        "mean": float(mean),
        "std": float(np.square(centred).sum() / values.size) ** 0.5,
        "min": float(values.min()),
        "max": float(values.max()),
    }


def require_untraced(model: Layer) -> None:
    """Refuses a model in which a `tf.function` would keep the noise of its first call for good."""
    for layer in (model, *layers_by_path(model).values()):
        call = inspect.getattr_static(layer, "call", None)
        if isinstance(call, tf.types.experimental.PolymorphicFunction) and noisy_layers(layer):
            raise ValueError(
                f"The `call` of '{layer.name}' is a `tf.function`, whose trace cannot be given "
                "other noise. Take that decorator off, and put `tf.function` round your own "
                "function that calls the model."
            )
