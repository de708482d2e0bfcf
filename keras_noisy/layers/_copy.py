"""Copies any Keras model with its weights, replacing chosen layers on the way."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import keras
from keras.layers import Layer

from keras_noisy.layers._inspect import layers_by_path, own_weights, read, sublayers
from keras_noisy.layers._stale_config import guard_config

_TRAINING_ATTRIBUTES = ("compiled", "history", "loss", "optimizer")
# These have no weight to train, and their config lacks a vocabulary that `adapt` has found.
_LOOKUPS = keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization
_MODEL_TRACES = dict.fromkeys(("train_function", "test_function", "predict_function"))


def copy_model(model: Layer, replacements: dict[int, Layer] | None = None) -> Layer:
    """Returns an uncompiled copy of `model` that shares no weight with it.

    `keras.models.clone_model` needs a working `get_config` on every layer, and cannot reach
    into a subclassed model. `replacements` maps a layer's `id` to the layer that takes its place.
    """
    copier = _Copier(replacements or {})
    copy = copier.copy(model)
    for layer in layers_by_path(model).values():
        if layer.trainable:  # Some of its weights may be frozen one by one.
            copier.freeze_as(layer)
    refresh_statistics(copy)
    return copy


def refresh_statistics(model: Layer) -> bool:
    """Refreshes the cached statistics of `Normalization` layers. Returns whether there are any."""
    found = [x for x in layers_by_path(model).values() if isinstance(x, keras.layers.Normalization)]
    for layer in found:
        layer.finalize_state()
    return bool(found)


def rebuild(old: Layer, new: Layer) -> Layer:
    """Builds `new` for the inputs of `old`, and gives it the weights whose names they share."""
    build_config = old.get_build_config()
    if build_config and not new.built:
        new.build_from_config(build_config)
    for source, target in zip(_with_all_below(old), _with_all_below(new), strict=True):
        values = _values_by_name(source)
        names = {weight.name for weight in own_weights(target)}
        # Only the noisy one of the two may have weights that the other lacks: its sigmas.
        if names - values.keys() and values.keys() - names:
            raise ValueError(
                f"The layer '{old.name}' would lose weights. {type(source).__name__} names them "
                f"{sorted(values)}, and {type(target).__name__} names them {sorted(names)}. Give "
                "the noisy layer's means the names that the plain layer uses."
            )
        for weight in own_weights(target):
            if weight.name in values:
                weight.assign(values[weight.name])
        target.trainable = source.trainable
    return new


def _with_all_below(root: Layer) -> list[Layer]:
    return [root, *(layer for layer in layers_by_path(root).values() if layer is not root)]


def _values_by_name(layer: Layer) -> dict[str, Any]:
    """Returns the values of a layer's own weights, with any LoRA merged into the kernel."""
    values = {weight.name: weight for weight in own_weights(layer)}
    if "lora_kernel_a" in values:
        # The layer's own `kernel` has this sum too, but rounded to the compute dtype.
        change = read(values.pop("lora_kernel_a")) @ read(values.pop("lora_kernel_b"))
        values["kernel"] = read(values["kernel"]) + layer.lora_alpha / layer.lora_rank * change
    return values


def shared_paths(first: Layer, second: Layer) -> list[list[str]]:
    """Returns, for each outermost layer that two models share, its path in both."""
    in_first = {id(layer): path for path, layer in (layers_by_path(first) | {"": first}).items()}
    pairs: list[list[str]] = []
    for path, layer in layers_by_path(second).items():
        if id(layer) in in_first and not path.startswith(tuple(f"{p}/" for _, p in pairs)):
            pairs.append([in_first[id(layer)], path])
    return pairs


def share_again(first: Layer, second: Layer, pairs: list[list[str]]) -> Layer:
    """Returns a copy of `second` that shares the layers of `first`, given `shared_paths` pairs."""
    in_first = layers_by_path(first) | {"": first}
    in_second = layers_by_path(second)
    return copy_model(second, {id(in_second[there]): in_first[here] for here, there in pairs})


def is_graph_model(layer: Layer) -> bool:
    """Whether `layer` is a Sequential or Functional model whose inputs are known."""
    if isinstance(layer, keras.Sequential):
        return hasattr(layer, "inputs")
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def attributes(value: Any) -> dict[str, Any]:
    """Returns the attributes to copy or pickle, without those that Keras recreates on demand."""
    # On PyTorch, a sub-layer is an attribute that `vars` does not list.
    found = vars(value) | dict(getattr(value, "named_children", tuple)())
    # TensorFlow's checkpoint bookkeeping starts with "_self_".
    state = {name: x for name, x in found.items() if not name.startswith("_self_")}
    if "_losses" in state:  # The last call's losses, which may be symbolic tensors.
        state["_losses"] = []
    if isinstance(value, keras.Model):
        state |= _MODEL_TRACES
    return state


class _Copier:
    def __init__(self, replacements: dict[int, Layer]) -> None:
        self._replaced = set(replacements)
        self._copies: dict[int, Any] = dict(replacements)

    def copy(self, layer: Layer) -> Layer:
        if id(layer) not in self._copies:
            self._copies[id(layer)] = self._choose(layer)(layer)
        return self._copies[id(layer)]

    def freeze_as(self, layer: Layer) -> None:
        """Freezes those weights of a layer's copy that are frozen in the layer."""
        frozen = {weight.name for weight in own_weights(layer) if not weight.trainable}
        if frozen and id(layer) in self._copies:
            for weight in own_weights(self._copies[id(layer)]):
                if weight.name in frozen:
                    weight.trainable = False

    def _choose(self, layer: Layer) -> Callable[[Layer], Layer]:
        if isinstance(layer, _LOOKUPS):
            return lambda lookup: lookup
        if isinstance(layer, keras.Sequential):
            return self._copy_sequential
        if is_graph_model(layer):
            return self._copy_functional
        ours = type(layer).__module__.partition(".")[0] in ("keras", "keras_noisy")
        below = layers_by_path(layer).values()
        is_wrapper = bool(sublayers(layer)) and "layer" in inspect.signature(type(layer)).parameters
        changed = any(id(child) in self._replaced for child in below)
        if ours and not (is_wrapper or changed or isinstance(layer, keras.layers.Lambda)):
            return self._copy_by_config
        return self._copy_attributes

    def _copy_sequential(self, model: keras.Sequential) -> Layer:
        layers = [self.copy(layer) for layer in model.layers]
        if is_graph_model(model) and len(model.inputs) == 1:
            [old] = model.inputs
            layers.insert(0, keras.Input(batch_shape=old.shape, dtype=old.dtype, name=old.name))
        copy = keras.Sequential(layers, name=model.name)
        copy.built = copy.built or model.built
        return copy

    def _copy_functional(self, model: keras.Model) -> Layer:
        copy = keras.models.clone_model(model, clone_function=self._copy_operation)
        if copy.compiled:
            return keras.Model(copy.input, copy.output, name=model.name)
        return copy

    def _copy_operation(self, operation: Any) -> Any:
        if isinstance(operation, Layer):
            return self.copy(operation)
        return type(operation).from_config(operation.get_config())

    def _copy_by_config(self, layer: Layer) -> Layer:
        try:
            copy = type(layer).from_config(layer.get_config())
            if layer.built and layer.get_build_config():
                copy.build_from_config(layer.get_build_config())
            copy.set_weights(layer.get_weights())
        except (NotImplementedError, TypeError, ValueError):
            # For instance, its activation is a function that was never registered.
            return self._copy_attributes(layer)
        return copy

    def _copy_attributes(self, layer: Layer) -> Layer:
        """Copies a layer attribute by attribute, without calling its constructor."""
        cls: Any = type(layer)
        copy = cls.__new__(cls)
        self._copies[id(layer)] = copy
        base = keras.Model if isinstance(layer, keras.Model) else Layer
        base.__init__(copy, name=layer.name, dtype=layer.dtype_policy, trainable=layer.trainable)
        bookkeeping = {
            name
            for name, value in vars(copy).items()
            if isinstance(value, list | dict | set) or callable(value) or "track" in name
        }
        for weight in own_weights(layer):
            self._copies[id(weight)] = copy.add_weight(
                name=weight.name,
                shape=weight.shape,
                dtype=weight.dtype,
                initializer="zeros",
                trainable=weight.trainable,
                regularizer=weight.regularizer,
                constraint=weight.constraint,
            )
            self._copies[id(weight)].assign(weight)
        for name, value in attributes(layer).items():
            compiled = base is keras.Model and (name in _TRAINING_ATTRIBUTES or "compile" in name)
            if not (name in bookkeeping or compiled or "torch" in name):
                setattr(copy, name, self._copy_value(value))
        guard_config(layer, copy)
        return copy

    def _copy_value(self, value: Any) -> Any:
        if isinstance(value, Layer):
            return self.copy(value)
        if isinstance(value, keras.random.SeedGenerator):
            return keras.random.SeedGenerator.from_config(value.get_config())
        if isinstance(value, types.MethodType) and id(value.__self__) in self._copies:
            return types.MethodType(value.__func__, self._copies[id(value.__self__)])
        if isinstance(value, dict):
            return {key: self._copy_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy_value(item) for item in value]
        # TensorFlow wraps a tuple of layers in a proxy, which `type` does not see through.
        if value.__class__ is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", tuple)(self._copy_value(item) for item in value)
        return self._copies.get(id(value), value)
