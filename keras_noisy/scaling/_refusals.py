"""Stops a run before its first update if a network cannot learn in its observation's units."""

from typing import NoReturn

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.networks import Network, is_image
from keras_noisy.scaling import _probe as probe
from keras_noisy.scaling._affine import affines_of
from keras_noisy.scaling._folded import FoldedInput
from keras_noisy.scaling._observations import Entries, Measured, ObservationHistory

# A layer cannot learn from inputs that are larger than this, or that vary by less than the next.
_LARGEST = 100.0
_SMALLEST = 0.003
# Nor can it if they lie this many of their deviations from 0.
_MOST_OFFSET = 32.0
# An entry needs a deviation of this many steps of its dtype.
_FEWEST_STEPS = 4
_PRECISIONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
_SMALLEST_IN_FLOAT16 = 1e-4
_MOST_TRIED = 64
_ADVICE = (
    "Put `kn.layers.Standardize()` straight after its input. Pass `normalize_observations=False` "
    "to the agent if the network is meant to learn from these numbers as they are."
)


def require_digits(history: ObservationHistory, members: np.ndarray, dtype: str) -> None:
    """Refuses entries whose variation is lost when they are cast to `dtype`."""
    members = members[:, members[0] >= 0]
    entries = history.entries
    measured = history.measure(members)
    precision = _PRECISIONS[dtype]
    is_lost = measured.deviation < _FEWEST_STEPS * precision * np.abs(measured.centre)
    # An entry near 1 that hardly moves is a constant with rounding errors, as a cosine may be.
    is_lost &= np.abs(measured.centre) > _LARGEST
    is_lost |= (dtype == "float16") & (measured.deviation < _SMALLEST_IN_FLOAT16)
    is_lost &= measured.deviation > 0
    for feature in np.flatnonzero(is_lost):
        entry = members[0, feature]
        own = entries.spaces.leaves[entries.leaf_of(entry)].space.dtype
        if own.itemsize + (own.kind != "f") > tf.as_dtype(dtype).size:
            raise ValueError(
                f"In the observations, {_describe(entries, entry, measured, feature)}, and the "
                f"network gets it in {dtype}, which rounds that variation away. Begin the network "
                'with `keras.Input(shape, dtype="float64")` and `kn.layers.Standardize()`.'
            )


def require_centre(history: ObservationHistory, fold: FoldedInput) -> None:
    """Refuses an offset that a layer with no bias, or with padding, cannot take off."""
    if fold.affine.bias is not None or not fold.is_movable:
        return
    members = fold.members[:, fold.members[0] >= 0]
    measured = history.measure(members)
    is_buried = np.abs(measured.centre) > _MOST_OFFSET * measured.deviation
    for feature in np.flatnonzero(is_buried & (measured.deviation > 0)):
        if history.rows.dtype != np.uint8:
            described = _describe(history.entries, members[0, feature], measured, feature)
            raise ValueError(
                f"In the observations, {described}. The layer '{fold.affine.layer.name}' has no "
                f"bias, or pads its inputs, so it cannot take that offset off. {_ADVICE}"
            )


def require_reach(
    history: ObservationHistory, network: Network, covered: np.ndarray, folds: list[FoldedInput]
) -> None:
    """Refuses an entry far from 1 that reaches a layer as it is, by a way that no fold covers.

    The network is tried on the mean observation, and on that with one entry moved by its deviation.
    """
    entries = history.entries
    groups = _features(entries)
    measured = [history.measure(members) for members in groups]
    mean = np.zeros(entries.size)
    far = []
    for members, found in zip(groups, measured, strict=True):
        mean[members] = found.centre
        size = np.maximum(np.abs(found.centre), found.deviation)
        is_far = (size > _LARGEST) | ((found.deviation > 0) & (found.deviation < _SMALLEST))
        far += [(members[:, feature], found, feature) for feature in np.flatnonzero(is_far)]
    far = sorted(far, key=lambda each: bool(np.isin(each[0], covered).all()))[:_MOST_TRIED]
    if not far:
        return
    rows = np.tile(mean, (1 + len(far), 1))
    for row, (members, found, feature) in zip(rows[1:], far, strict=True):
        row[members] += found.deviation[feature]
    leaves = [np.repeat(leaf, len(rows), axis=0) for leaf in entries.spaces.example(1)]
    for index, places in entries.places.items():
        leaves[index] = rows[:, places]
    inputs = _inputs_of_layers(network, leaves, folds)

    for row, (members, found, feature) in enumerate(far, 1):
        for values in inputs:
            change = np.abs(values[row] - values[0])
            if change.any():
                size = np.abs(values[row][change > 0]).max()
                is_faint = change.max() < _SMALLEST or size > _LARGEST * max(change.max(), 0.1)
                if size > _LARGEST or (is_faint and not np.isin(members, covered).all()):
                    _refuse(network, _describe(entries, members[0], found, feature))
                break


def _inputs_of_layers(
    network: Network, leaves: list[np.ndarray], folds: list[FoldedInput]
) -> list[np.ndarray]:
    """Returns the rows that each layer with a kernel gets, in order, but for the folded ones."""
    affines = {id(affine.layer): affine for affine in affines_of(network.model)}
    outputs = []
    calls = probe.record(
        lambda: outputs.append(probe.forward(network, leaves, {})),
        [affine.layer for affine in affines.values()],
    )
    folded = {id(fold.affine.layer) for fold in folds}
    found = [] if calls else keras.tree.flatten(outputs)
    for key, call in calls.items():
        if isinstance(affines[key].layer, keras.layers.BatchNormalization):
            # Once it has trained it takes off any size, though its epsilon drowns a small one.
            found.append(np.clip(np.asarray(call.arguments[0], np.float64), -1, 1))
            break
        if affines[key].kernels and key not in folded:
            found.append(call.arguments[0])
    rows = len(leaves[0])
    arrays = [np.nan_to_num(np.asarray(x, np.float64), nan=1e9).clip(-1e9, 1e9) for x in found]
    return [values.reshape(rows, -1) for values in arrays if values.size % rows == 0]


def _features(entries: Entries) -> list[np.ndarray]:
    """Returns, for each part, the entries of each feature of its last axis. An image is one."""
    groups = []
    for index, places in entries.places.items():
        is_whole = is_image(entries.spaces.leaves[index]) or not places.ndim
        groups.append(places.reshape(-1, 1 if is_whole else places.shape[-1]))
    return groups


def _describe(entries: Entries, entry: int, measured: Measured, feature: np.intp) -> str:
    return (
        f"{entries.describe(entry)} is {measured.centre[feature]:.4g} ± "
        f"{measured.deviation[feature]:.3g}"
    )


def _refuse(network: Network, described: str) -> NoReturn:
    raise ValueError(
        f"'{network.model.name}' cannot learn in these units: {described}, and does not go "
        f"straight into a plain dense, convolutional or recurrent layer, where the agent could "
        f"scale it. {_ADVICE}"
    )
