"""Finds which entries a network's `Standardize` layers get, and which layers read them."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.layers import Standardize
from keras_noisy.networks import Network
from keras_noisy.scaling import _probe as probe
from keras_noisy.scaling._affine import Values, affines_of, hosts_of
from keras_noisy.scaling._intercept import Interceptor, intercepting
from keras_noisy.scaling._observations import Entries
from keras_noisy.scaling._probe import Codes, Reader

_DISTURBING = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)


class Wiring:
    """Describes one network. Each finding costs a few passes, so it waits until it is needed.

    Args:
        network: It is run on made-up observations.
        layers: The `Standardize` layers that it runs.
        entries: The entries that statistics are kept of.
    """

    def __init__(self, network: Network, layers: list[Standardize], entries: Entries) -> None:
        self.network = network
        self.layers = layers
        self._entries = entries

    @functools.cached_property
    def inputs(self) -> list[np.ndarray | None]:
        """For each layer, the entry at each place of a row of its inputs, or -1 for none.

        It is `None` for a layer that gets something else: no entry as it is, and no mere flags.
        """
        codes = Codes(self._entries.size)
        found: list[np.ndarray | None] = []
        for values in self._coded_inputs:
            entries = codes.find(values)
            is_known = entries.size and ((entries >= 0).any() or np.isin(values, (0, 1)).all())
            found.append(entries.reshape(-1, *values.shape[1:]) if is_known else None)
        return found

    @property
    def dtypes(self) -> list[str]:
        """The dtype of each layer's inputs."""
        return [values.dtype.name for values in self._coded_inputs]

    @functools.cached_property
    def _coded_inputs(self) -> list[np.ndarray]:
        """What each layer gets of a coded batch. It is empty for a layer that runs twice."""
        leaves = probe.coded_leaves(self.network, Codes(self._entries.size), self._entries.places)
        calls = probe.record(lambda: probe.forward(self.network, leaves, {}), self.layers)
        found = [calls.get(id(layer)) for layer in self.layers]
        return [np.asarray(x.arguments[0] if x and not x.is_repeated else []) for x in found]

    @functools.cached_property
    def readers(self) -> list[list[Reader] | None]:
        """For each layer, the layers that get its outputs, or `None` if anything else does too.

        A reader's `members` are places in the layer's flattened row.
        """
        sizes = [0 if entries is None else entries.size for entries in self.inputs]
        ends = np.cumsum(sizes)
        codes = Codes(max(1, ends[-1]))
        outputs = [codes.of(np.arange(end - n, end)) for n, end in zip(sizes, ends, strict=True)]
        affines = [affine for affine in affines_of(self.network.model) if affine.kernels]
        calls = probe.record(
            lambda: probe.forward(self.network, self._example(), {}),
            hosts_of(affines),
            replacing=self._replacing(outputs),
        )
        every = probe.find_readers(affines, calls, codes)
        own = [_within(every, end - n, end) for n, end in zip(sizes, ends, strict=True)]
        indices = [index for index, size in enumerate(sizes) if size]
        if not self._are_only_readers(indices, outputs, own):
            indices = [index for index in indices if self._are_only_readers([index], outputs, own)]
        return [own[index] if index in indices else None for index in range(len(sizes))]

    def raw_readers(self) -> list[Reader]:
        """Returns the layers that get entries with no `Standardize` before them."""
        codes = Codes(self._entries.size)
        leaves = probe.coded_leaves(self.network, codes, self._entries.places)
        affines = affines_of(self.network.model)
        # These pass an entry on as it is only outside training.
        disturbing = [layer for layer in self.network.members if isinstance(layer, _DISTURBING)]
        calls = probe.record(
            lambda: probe.forward(self.network, leaves, {}),
            hosts_of(affines),
            replacing=[(layer, functools.partial(_zeros)) for layer in self.layers + disturbing],
        )
        return probe.find_readers(affines, calls, codes)

    def _example(self) -> list[np.ndarray]:
        return probe.coded_leaves(self.network, Codes(1), places={})

    def _replacing(self, outputs: list[np.ndarray]) -> list[tuple[Standardize, Interceptor]]:
        pairs = zip(self.layers, outputs, strict=True)
        return [(layer, functools.partial(_instead, x)) for layer, x in pairs if x.size]

    def _are_only_readers(
        self, indices: list[int], outputs: list[np.ndarray], readers: list[list[Reader]]
    ) -> bool:
        """Whether the network computes the same for other outputs, once the readers have moved."""
        weights = probe.disturbed([x for x in affines_of(self.network.model) if x.kernels])
        moved = dict(weights)
        changed = list(outputs)
        for index in indices:
            has_biases = all(reader.affine.bias is not None for reader in readers[index])
            offset = float(has_biases)
            changed[index] = (outputs[index] - offset) / 4
            for affine, members in readers[index]:
                is_own = members[0] >= 0
                affine.for_new_inputs(moved, np.where(is_own, 4.0, 1.0), is_own * offset)
        return probe.agree(self._run(weights, outputs), self._run(moved, changed))

    def _run(self, weights: Values, outputs: list[np.ndarray]) -> Any:
        with intercepting(self._replacing(outputs)):
            return probe.forward(self.network, self._example(), weights)


def _within(readers: list[Reader], start: int, end: int) -> list[Reader]:
    own = []
    for affine, members in readers:
        is_own = ((members >= start) & (members < end)).all(0)
        if is_own.any():
            own.append(Reader(affine, np.where(is_own, members - start, -1)))
    return own


def _instead(values: np.ndarray, call: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Tensor:
    outputs = call(*args, **kwargs)
    return tf.cast(tf.reshape(values, outputs.shape), outputs.dtype)


def _zeros(call: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Tensor:
    return tf.zeros_like(call(*args, **kwargs))
