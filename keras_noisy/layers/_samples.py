"""Draws noise samples, and calls a model with it."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_noisy._common import checks
from keras_noisy._common.seeds import fresh_seed
from keras_noisy.layers._inspect import built_random_layers, random_layers, require_untraced
from keras_noisy.layers._noisy import LayerSample, NoisyLayer, Shape, Tensor, draw_samples, supply
from keras_noisy.layers._tracing import is_tracing, require_advancing_seeds

Sample = dict[str, LayerSample]


def sample_noise(
    model: keras.layers.Layer,
    batch_size: int | None = None,
    seed: int | np.random.Generator | None = None,
) -> Sample:
    """Draws a noise sample for `call_with_noise`, as `{path: {name: array}}`.

    Inside `tf.function`, with no seed, it gives tensors that are fresh at each call.

    Args:
        model: A built model or layer.
        batch_size: `None` gives one sample for all rows; a number gives one for each row. It is
            the leading axis of each array.
        seed: An integer or a NumPy generator. `None` follows `keras.utils.set_random_seed`.
    """
    if is_tracing() and not isinstance(seed, int | np.integer):
        return _sample_in_a_trace(model, batch_size, seed)
    rows = checks.optional_integer("batch_size", batch_size) or 1
    rng = np.random.default_rng(fresh_seed() if seed is None else seed)
    layout = NoiseLayout(model)
    return layout.unpack(layout.draw(rng, rows), np)


def _sample_in_a_trace(model: keras.layers.Layer, batch_size: Any, seed: object) -> Sample:
    if seed is not None:
        raise ValueError(
            "In a compiled function, a NumPy generator draws once, so every call would get the "
            "same noise. Leave out `seed`, or use `call_with_noise(model, x)` with no sample."
        )
    require_advancing_seeds()
    if not ops.is_tensor(batch_size):
        batch_size = checks.optional_integer("batch_size", batch_size) or 1
    layers = built_random_layers(model)
    return dict(zip(layers, draw_samples(list(layers.values()), batch_size), strict=True))


def call_with_noise(
    model: keras.layers.Layer,
    inputs: Any,
    noise: Sample | Literal["fresh"] | None = "fresh",
    training: bool = False,
) -> Any:
    """Calls `model` with noise, while `Dropout` and `BatchNormalization` stay in inference.

    This is how to act in a loop of your own. With no sample, each call draws fresh noise, also
    inside `tf.function` and XLA. All rows share it, except in a layer with `per_sample=True`.

    Args:
        model: A built model or layer.
        inputs: What the model takes.
        noise: A sample to use instead, as from `sample_noise`. It is broadcast over time and
            space. A layer whose path is missing uses its means, as all do with `None`.
        training: Passed on to the model, for layers such as `Dropout`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), kn.layers.NoisyDense(2)])
        >>> tuple(kn.layers.call_with_noise(model, np.ones((1, 4))).shape)
        (1, 2)
        >>> noise = kn.layers.sample_noise(model, batch_size=3, seed=0)
        >>> tuple(kn.layers.call_with_noise(model, np.ones((3, 4)), noise).shape)
        (3, 2)
    """
    if any(map(keras.backend.is_keras_tensor, keras.tree.flatten(inputs))):
        raise ValueError(
            "A functional model would not keep the noise of `call_with_noise`. To wire in a noisy "
            "model, call `kn.layers.HeldNoise(model)` on the `keras.Input`."
        )
    require_untraced(model)
    if isinstance(noise, str):
        checks.choice("noise", noise, ("fresh",))
        supplying = supply(_fresh_samples(model), others_draw=True)
    elif isinstance(noise, Mapping | None):
        supplying = supply(_samples_by_id(model, noise or {}))
    else:
        raise TypeError(
            "`noise` must be a sample from `sample_noise`. Leave it out for fresh noise, or pass "
            f"`None` for the means. Received: noise={noise!r}"
        )
    with supplying:
        return model(inputs, training=training)


def _fresh_samples(model: keras.layers.Layer) -> dict[int, LayerSample]:
    """Draws ahead of the call, so that a layer which runs several times keeps one sample."""
    require_advancing_seeds()
    # A `per_sample` layer draws when it runs, since only then is its number of rows known.
    layers = [x for x in random_layers(model).values() if x.built and not x.per_sample]
    return dict(zip(map(id, layers), draw_samples(layers, rows=1), strict=True))


def _samples_by_id(model: keras.layers.Layer, noise: Sample) -> dict[int, LayerSample]:
    layers = built_random_layers(model) if noise else {}
    samples = {}
    for path, sample in noise.items():
        if path not in layers:
            raise ValueError(f"There is no noisy layer at {path!r}. The paths are {list(layers)}.")
        _check_sample(path, layers[path], sample)
        samples[id(layers[path])] = sample
    return samples


def _check_sample(path: str, layer: NoisyLayer, sample: LayerSample) -> None:
    expected = layer.noise_shapes()
    received = {name: tuple(value.shape)[1:] for name, value in sample.items()}
    if received != expected:
        raise ValueError(
            f"The noise for {path!r} must have the shapes {expected}, each after a leading axis "
            f"of 1 or the batch size. Received {received}."
        )


class _Slot(NamedTuple):
    path: str
    layer: NoisyLayer
    name: str
    shape: Shape
    columns: slice


class NoiseLayout:
    """Packs all of a model's noise into one array, which is cheap to draw and pass.

    Args:
        model: A built model.
        per_sample_rows: How many samples of each `per_sample` layer one packed row holds.
        draws: If given, layers that can evaluate many draws in one pass get this many.
    """

    def __init__(
        self, model: keras.layers.Layer, per_sample_rows: int = 1, draws: int | None = None
    ) -> None:
        require_untraced(model)
        self.size = 0
        self._slots: list[_Slot] = []
        for path, layer in built_random_layers(model).items():
            rows = per_sample_rows if layer.per_sample else 1
            for name, shape in layer.noise_shapes().items():
                if draws and layer.takes_many_draws:
                    shape = (draws, *shape)
                end = self.size + rows * math.prod(shape)
                self._slots.append(_Slot(path, layer, name, shape, slice(self.size, end)))
                self.size = end

    def draw(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Returns packed noise of shape `(rows, size)`."""
        packed = rng.standard_normal((rows, self.size), np.float32)
        for slot in self._slots:
            normal = packed[:, slot.columns].reshape(rows, -1, slot.shape[-1])
            packed[:, slot.columns] = slot.layer.from_normal(normal, np).reshape(rows, -1)
        return packed

    def unpack(self, packed: Tensor, xp: ModuleType = ops) -> Sample:
        """Turns packed noise into a sample for `call_with_noise`."""
        sample: Sample = {}
        for slot in self._slots:
            value = xp.reshape(packed[:, slot.columns], (-1, *slot.shape))
            sample.setdefault(slot.path, {})[slot.name] = value
        return sample

    def supplying(self, packed: Tensor | None) -> AbstractContextManager[None]:
        """Within the block, the layers use this noise in whichever model calls them."""
        if packed is None:
            return supply({})
        sample = self.unpack(packed)
        return supply({id(slot.layer): sample[slot.path] for slot in self._slots})
