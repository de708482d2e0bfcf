"""Finds, by running a network, which layers its inputs go into and its outputs come out of.

That works on any model, a subclassed one too. Each finding is checked by its numbers, under
weights that were disturbed at random, so that no zero hides a path.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from keras_noisy.layers import WIDE_DTYPES, Prior
from keras_noisy.networks import Network
from keras_noisy.scaling._affine import Affine, Values, affines_of
from keras_noisy.scaling._intercept import Interceptor, intercepting

Tensor = Any
#: Runs a network with these weights in place of its own, and returns a nest of outputs.
Run = Callable[[Values], Any]

# A code is this many numbers, one in each row of a batch. Each is exact in half precision.
_ROWS = 7
_DIGITS = 256
_PLACE_VALUES = _DIGITS ** np.arange(_ROWS)
# An output comes out of a few layers at most, such as the two streams of a dueling head.
_MOST_WRITERS = 6
# What a network raises when it cannot take made-up inputs, for instance as indices.
_UNFIT = (ArithmeticError, LookupError, TypeError, ValueError, tf.errors.OpError)


class Call(NamedTuple):
    """The first call of a layer in a pass. A layer that is called again has `is_repeated`."""

    arguments: tuple[Any, ...]
    is_repeated: bool = False


class Reader(NamedTuple):
    """A layer that gets some entries just as they are.

    Attributes:
        members: The entry that it gets as each feature at each position, `(positions, features)`.
            A feature that is anything else is -1 throughout.
    """

    affine: Affine
    members: np.ndarray


class Writers(NamedTuple):
    """The layers that an output is proportional to, and the one whose bias is added to it."""

    affines: list[Affine]
    shifting: Affine | None


class Codes:
    """A made-up batch, in which each of `count` entries has values that no other has."""

    def __init__(self, count: int) -> None:
        self._digits = np.random.default_rng(0).integers(_DIGITS, size=(_ROWS, count))
        self._keys = _PLACE_VALUES @ self._digits
        self._order = np.argsort(self._keys)

    def of(self, entries: np.ndarray) -> np.ndarray:
        """Returns the batch for an array of entries' numbers."""
        return ((self._digits[:, entries] - _DIGITS / 2 + 0.5) / 64).astype(np.float32)

    def find(self, values: Tensor) -> np.ndarray:
        """Returns the entry at each place of a batch's rows as a vector, or -1 for none."""
        values = np.asarray(values, np.float64)
        if values.size % _ROWS or not values.size:
            return np.zeros(0, int)
        digits = np.nan_to_num(values.reshape(_ROWS, -1)).clip(-9, 9) * 64 + _DIGITS / 2 - 0.5
        keys = _PLACE_VALUES @ digits.astype(np.int64)
        places = np.searchsorted(self._keys, keys, sorter=self._order)
        entries = self._order[np.minimum(places, len(self._order) - 1)]
        return np.where((self._digits[:, entries] == digits).all(0), entries, -1)


def forward(network: Network, leaves: Sequence[np.ndarray], weights: Values) -> Any:
    """Returns the network's outputs with these weights. It changes no variable."""
    state = tf.zeros((len(leaves[0]), network.state_size))
    with keras.StatelessScope(list(weights.values())):
        return network.forward([tf.constant(leaf) for leaf in leaves], state)[0]


def coded_leaves(network: Network, codes: Codes, places: dict[int, np.ndarray]) -> list[np.ndarray]:
    leaves = network.spaces.example(_ROWS)
    for index, entries in places.items():
        is_wide = leaves[index].dtype.name in WIDE_DTYPES
        leaves[index] = codes.of(entries).astype(np.float64 if is_wide else np.float32)
    return leaves


def record(
    run: Callable[[], object],
    layers: Sequence[Layer],
    replacing: Sequence[tuple[Layer, Interceptor]] = (),
) -> dict[int, Call]:
    """Returns the calls that `run` makes of `layers`, in order, by the `id` of each layer."""
    calls: dict[int, Call] = {}

    def note(key: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls[key] = calls[key]._replace(is_repeated=True) if key in calls else Call(args)
        return call(*args, **kwargs)

    noting = [(layer, functools.partial(note, id(layer))) for layer in layers]
    try:
        with intercepting([*noting, *replacing]):
            run()
    except _UNFIT:
        return {}
    return calls


def find_readers(affines: list[Affine], calls: dict[int, Call], codes: Codes) -> list[Reader]:
    """Returns those of `affines` that got some of `codes`, and whose weights can follow them."""
    readers = []
    for affine in affines:
        host = next((x for x in reversed(affine.hosts) if id(x) in calls), affine.layer)
        call = calls.get(id(host))
        if call is None or call.is_repeated or not tf.is_tensor(call.arguments[0]):
            continue
        inputs = np.asarray(call.arguments[0])
        if affine.has_channels_first:
            inputs = np.moveaxis(inputs, 1, -1)
        features = affine.kernels[0].shape[affine.axis] if affine.kernels else inputs.shape[-1]
        members = codes.find(inputs)
        if not members.size or members.size % features:
            continue
        members = members.reshape(-1, features)
        members = np.where((members >= 0).all(0), members, -1)
        if (members >= 0).any():
            candidates = (affine, dataclasses.replace(affine, bias=None))
            following = next((x for x in candidates if _follows_inputs(x, host, call)), None)
            if following is not None:
                readers.append(Reader(following, members))
    return readers


def find_writers(
    model: Layer, run: Run, expected: Callable[[Any, float, float], Any]
) -> Writers | None:
    """Returns the layers that `run`'s outputs come straight out of, if there are such layers.

    `expected(outputs, factor, amount)` returns the outputs times a factor, plus an amount.
    """
    affines = [affine for affine in affines_of(model) if affine.kernels]
    weights = disturbed(affines)
    outputs: list[Any] = []

    def attempt(chosen: list[Affine]) -> dict[int, Call]:
        changed = dict(weights)
        for affine in chosen:
            affine.scale_outputs(changed, 2.0)
        return record(lambda: outputs.append(run(changed)), [x.layer for x in affines])

    calls = attempt([])
    by_layer = {id(affine.layer): affine for affine in affines}
    linear = [by_layer[key] for key in reversed(calls) if _is_linear(by_layer[key].layer)]
    chosen: list[Affine] = []
    reached = outputs[:1]
    for affine in linear[:_MOST_WRITERS]:
        later = attempt([*chosen, affine])
        is_hidden = not all(
            agree(calls[key].arguments[0], later[key].arguments[0]) for key in later
        )
        if is_hidden or agree(reached, outputs[-1:], tolerance=0):
            continue
        chosen.append(affine)
        reached = outputs[-1:]
        if agree(outputs[-1], expected(outputs[0], 2.0, 0.0), tolerance=1e-4):
            wanted = expected(outputs[0], 1.0, 1.0)
            shifting = next((x for x in chosen if _shifts(x, run, weights, wanted)), None)
            return Writers(chosen, shifting)
    return None


def disturbed(affines: list[Affine]) -> Values:
    """Returns made-up weights of the usual size for these layers."""
    rng = np.random.default_rng(0)
    weights: Values = {}
    for affine in affines:
        for variable in affine.variables:
            fan_in = np.prod(affine.kernels[0].shape[: affine.axis + 1])
            values = rng.uniform(-1, 1, variable.shape) * (3 / fan_in) ** 0.5
            weights[id(variable)] = variable, tf.constant(values, variable.dtype)
    return weights


def agree(first: Any, second: Any, tolerance: float = 0.04) -> bool:
    """Whether two nests of outputs are equal but for rounding, even in half precision."""
    firsts = [np.asarray(x, np.float64) for x in keras.tree.flatten(first)]
    seconds = [np.asarray(x, np.float64) for x in keras.tree.flatten(second)]
    return len(firsts) == len(seconds) and all(
        a.shape == b.shape and np.abs(a - b).max(initial=0) <= tolerance * np.abs(a).max(initial=0)
        for a, b in zip(firsts, seconds, strict=True)
    )


def along_features(affine: Affine, values: Tensor, inputs: Tensor) -> Tensor:
    """Shapes a value for each feature so that it is broadcast over the layer's `inputs`."""
    if affine.has_channels_first:
        return tf.reshape(values, (-1,) + (1,) * (len(inputs.shape) - 2))
    if values.shape[0] != inputs.shape[-1]:  # The layer flattens each row.
        return tf.reshape(values, inputs.shape[1:])
    return values


def _follows_inputs(affine: Affine, host: Layer, call: Call) -> bool:
    """Whether the layer gives the same for inputs in other units, once its weights have moved."""
    if not affine.kernels:
        return True
    if affine.bias is not None and getattr(affine.layer, "padding", "valid") != "valid":
        return False  # The zeros of the padding would not move with the inputs.
    inputs, *further = call.arguments
    rng = np.random.default_rng(0)
    features = affine.kernels[0].shape[affine.axis]
    ratio = tf.constant(2.0 ** rng.integers(1, 3, features), inputs.dtype)
    offset = tf.constant(
        rng.integers(1, 3, features) * float(affine.bias is not None), inputs.dtype
    )
    weights = disturbed([affine])
    moved = dict(weights)
    try:
        affine.for_new_inputs(moved, ratio, offset)
        with keras.StatelessScope(list(weights.values())):
            before = host(inputs, *further)
        centred = inputs - along_features(affine, offset, inputs)
        with keras.StatelessScope(list(moved.values())):
            after = host(centred / along_features(affine, ratio, inputs), *further)
    except _UNFIT:
        return False
    return agree(before, after)


def _is_linear(layer: Layer) -> bool:
    activation = getattr(layer, "activation", None)
    return activation in (None, keras.activations.linear) and not isinstance(layer, Prior)


def _shifts(affine: Affine, run: Run, weights: Values, wanted: Any) -> bool:
    if affine.bias is None:
        return False
    changed = dict(weights)
    affine.shift_outputs(changed, 1.0)
    return agree(wanted, run(changed))
