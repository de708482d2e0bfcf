"""Turns observations and actions into points, whose distances say how alike they are."""

import numpy as np

from keras_noisy._common.seeds import fixed_rng
from keras_noisy.actions import Actions
from keras_noisy.envs import Leaf, Spaces, View

# A wild reading lies no further out than this many deviations.
_MOST_DEVIATIONS = 6
# Wider observations are projected at random, which keeps their distances.
_MOST_ENTRIES = 256


class ObservationPoints:
    """Fits to the observations of a log, so that the points depend on no unit."""

    def __init__(self, spaces: Spaces, view: View) -> None:
        self._leaves = spaces.leaves
        self._units = [_centre_and_gain(_flat(part[:: 1 + part.size // 10**7])) for part in view]
        width = self._joined([part[:1] for part in view]).shape[1]
        self._projection = None
        if width > _MOST_ENTRIES:
            normal = fixed_rng().standard_normal((width, _MOST_ENTRIES), np.float32)
            self._projection = normal / np.float32(np.sqrt(_MOST_ENTRIES))
        self._rows_at_once = 1 + 10**7 // width

    def __call__(self, view: View) -> np.ndarray:
        pieces = []
        for start in range(0, len(view[0]), self._rows_at_once):
            points = self._joined([part[start : start + self._rows_at_once] for part in view])
            pieces.append(points if self._projection is None else points @ self._projection)
        return np.concatenate(pieces)

    def _joined(self, view: View) -> np.ndarray:
        parts = [
            _encoded(leaf, _flat(part), *units)
            for leaf, part, units in zip(self._leaves, view, self._units, strict=False)
        ]
        return np.concatenate(parts, axis=1, dtype=np.float32)


def action_points(actions: Actions, flat: np.ndarray) -> np.ndarray:
    """Takes a batch in the network's form. Amounts that fill their range get a deviation of 1."""
    flat = flat.reshape(len(flat), -1)
    entries = len(actions.choices)
    flags = _one_hot(flat[:, :entries].astype(int), actions.choices)
    return np.concatenate([flags, np.sqrt(3) * flat[:, entries:]], axis=1, dtype=np.float32)


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    distances = first @ (-2 * second.T)
    distances += np.square(first).sum(axis=1)[:, None]
    distances += np.square(second).sum(axis=1)
    return np.maximum(distances, 0, out=distances)


def _flat(part: np.ndarray) -> np.ndarray:
    return part.reshape(len(part), -1).astype(np.float64)


def _centre_and_gain(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, centre, high = np.quantile(values, (0.02, 0.5, 0.98), axis=0)
    deviation = np.clip(values, low, high).std(axis=0)
    deviation = np.where(deviation > 0, deviation, np.ptp(values, axis=0))
    return centre, 1 / np.where(deviation > 0, deviation, np.inf)


def _encoded(leaf: Leaf, values: np.ndarray, centre: np.ndarray, gain: np.ndarray) -> np.ndarray:
    if leaf.choices:
        return _one_hot((values - np.ravel(leaf.space.start)).astype(int), leaf.choices)
    return np.clip((values - centre) * gain, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)


def _one_hot(chosen: np.ndarray, choices: list[int]) -> np.ndarray:
    flags = np.zeros((len(chosen), sum(choices)), np.float32)
    starts = np.cumsum([0, *choices])[:-1]
    np.put_along_axis(flags, chosen + starts, 1, axis=1)
    return flags
