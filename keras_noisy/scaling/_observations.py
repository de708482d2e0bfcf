"""What the observations so far say about their units."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_noisy._common.spread import measure_spread
from keras_noisy.envs import Spaces
from keras_noisy.runtime import Arrays
from keras_noisy.scaling._sample import Sample

# The sample has as many rows as hold this many numbers, within these bounds.
_SAMPLE_NUMBERS = 2**17
_FEWEST_ROWS = 32
_MOST_ROWS = 4096
# The positions of a large image are thinned to this many values of each feature.
_MOST_VALUES = 2**14
# A narrower part with one entry set is more likely to be a quantity that starts from 0.
_NARROWEST_ONE_HOT = 8
# An entry whose variation is below this share of its size is a constant with rounding errors.
_ROUNDING = 2.0**-44
# A feature drifts if the means of the two halves of its sample are this many deviations apart.
_DRIFT = 0.4


class Measured(NamedTuple):
    """The statistics of some features.

    Attributes:
        deviation: 0 for a feature that has not varied.
        half_range: Half the width of its bounds, which may be infinite.
        is_one_hot: Whether it belongs to a one-hot part. Its `centre` is then 0, and its
            `deviation` is the value of the entry that is set.
        drifts: Whether its later values lie elsewhere than its earlier ones.
    """

    centre: np.ndarray
    deviation: np.ndarray
    half_range: np.ndarray
    is_one_hot: np.ndarray
    drifts: np.ndarray


class Entries:
    """Numbers the entries of some parts of an observation, as if they lay in one vector.

    Attributes:
        places: For each of those leaves by its index, the number of each entry, in its shape.
        fields: The names of their columns.
    """

    def __init__(self, spaces: Spaces, leaves: list[int]) -> None:
        self.spaces = spaces
        self.fields = [spaces.fields[leaf] for leaf in leaves]
        self.places: dict[int, np.ndarray] = {}
        self.size = 0
        for leaf in leaves:
            shape = spaces.leaves[leaf].space.shape
            self.places[leaf] = self.size + np.arange(math.prod(shape)).reshape(shape)
            self.size += math.prod(shape)

    def join(self, columns: Arrays) -> np.ndarray:
        """Returns the matrix `(rows, entries)`."""
        parts = [columns[field].reshape(len(columns[field]), -1) for field in self.fields]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1, dtype=np.float64)

    def half_ranges(self) -> np.ndarray:
        boxes = [self.spaces.leaves[leaf].space for leaf in self.places]
        halves = [(box.high.astype(float) / 2 - box.low.astype(float) / 2).ravel() for box in boxes]
        return np.concatenate(halves)

    def leaf_of(self, entry: int) -> int:
        return next(leaf for leaf, places in self.places.items() if entry in places)

    def describe(self, entry: int) -> str:
        leaf = self.leaf_of(entry)
        index = np.argwhere(self.places[leaf] == entry)[0].tolist()
        return f"the entry {index} of '{self.spaces.leaves[leaf].name}'"


class ObservationHistory:
    """Keeps a sample of the observations that an agent learns from."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        self._half_ranges = entries.half_ranges()
        self.restart()

    def restart(self) -> None:
        rows = min(max(_SAMPLE_NUMBERS // self.entries.size, _FEWEST_ROWS), _MOST_ROWS)
        self.sample = Sample(rows)
        self._measured: dict[Hashable, Measured] = {}
        # The sample may miss the few rows in which an entry differs, and these two do not.
        self._lowest = np.full(self.entries.size, np.inf)
        self._highest = np.full(self.entries.size, -np.inf)

    def add(self, rows: np.ndarray, memory: float) -> None:
        """Takes the matrix that `entries.join` gives."""
        self.sample.add({"rows": rows}, memory)
        self._measured = {}
        self._lowest = np.minimum(self._lowest, rows.min(0))
        self._highest = np.maximum(self._highest, rows.max(0))

    def convert(self, factor: np.ndarray, shift: np.ndarray, mixed_steps: int) -> None:
        """Brings the sample into new units. The last `mixed_steps` may be in either, and go."""
        self.sample.drop_latest(mixed_steps)
        self.sample.columns["rows"] = self.rows * factor + shift
        self._lowest = self.rows.min(0)
        self._highest = self.rows.max(0)
        self._measured = {}

    @property
    def rows(self) -> np.ndarray:
        return self.sample.columns["rows"]

    def measure(self, members: np.ndarray) -> Measured:
        """Measures features, given their entries as `(positions, features)`."""
        key = members.shape, members.tobytes()
        if key not in self._measured:  # Several networks often read the same features.
            self._measured[key] = self._measure(members)
        return self._measured[key]

    def _measure(self, members: np.ndarray) -> Measured:
        hot = self._one_hot_values()[members].min(0)
        half_range = self._half_ranges[members].max(0)
        if hot.all():
            return Measured(
                np.zeros(len(hot)), hot, half_range, is_one_hot=hot > 0, drifts=hot == 0
            )
        values = _thinned(self.rows[:, members].reshape(-1, members.shape[1]))
        centre, deviation = measure_spread(values.astype(np.float64))
        span = self._highest[members].max(0) - self._lowest[members].min(0)
        deviation = np.where(deviation > 0, deviation, span / 5)
        deviation = np.where(deviation > _ROUNDING * np.abs(centre), deviation, 0)
        return Measured(
            centre=np.where(hot > 0, 0, centre),
            deviation=np.where(hot > 0, hot, deviation),
            half_range=half_range,
            is_one_hot=hot > 0,
            drifts=_drifts(values, centre, deviation) & (hot == 0),
        )

    def medians(self, entries: np.ndarray) -> np.ndarray:
        """Returns, for each of these entries, a value of the sample that is its median."""
        ordered = np.sort(self.rows[:, entries], axis=0)
        return ordered[len(ordered) // 2].astype(np.float64)

    def measure_around(self, members: np.ndarray, centres: np.ndarray) -> Measured:
        """As `measure`, for how far the features lie from `centres`, which has one for each entry.

        The deviation counts the mean distance too, and so the returned centre is 0.
        """
        offsets = self.rows[:, members] - centres[members]
        mean, deviation = measure_spread(_thinned(offsets.reshape(-1, members.shape[1])))
        deviation = np.hypot(mean, deviation)
        farthest = np.maximum(self._highest - centres, centres - self._lowest)[members].max(0)
        deviation = np.where(deviation > 0, deviation, farthest / 5)
        size = np.abs(centres[members]).max(0)
        nowhere = np.zeros(members.shape[1], bool)
        return Measured(
            centre=np.zeros(members.shape[1]),
            deviation=np.where(deviation > _ROUNDING * size, deviation, 0),
            half_range=self._half_ranges[members].max(0),
            is_one_hot=nowhere,
            drifts=nowhere,
        )

    def get_state(self) -> dict[str, Any]:
        return {"sample": self.sample.get_state(), "range": np.stack([self._lowest, self._highest])}

    def set_state(self, state: dict[str, Any]) -> None:
        self.sample.set_state(state["sample"])
        self._measured = {}
        self._lowest, self._highest = np.array(state["range"])

    def _one_hot_values(self) -> np.ndarray:
        """Returns, for each entry, the value that its part is one-hot with, or 0."""
        values = np.zeros(self.entries.size)
        for places in self.entries.places.values():
            if places.size < _NARROWEST_ONE_HOT:
                continue
            part = self.rows[:, places.flat[0] : places.flat[-1] + 1]
            is_set = part != 0
            if (
                is_set.any()
                and is_set.sum(1).max() == 1
                and np.ptp(part[is_set].astype(float)) == 0
            ):
                values[places] = abs(float(part[is_set][0]))
        return values


def _thinned(values: np.ndarray) -> np.ndarray:
    if len(values) <= _MOST_VALUES:
        return values
    sample = Sample(_MOST_VALUES)
    sample.add({"values": values}, math.inf)
    return sample.columns["values"]


def _drifts(values: np.ndarray, centre: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    offsets = np.clip(values - centre, -3 * deviation, 3 * deviation)
    half = len(offsets) // 2
    moved = offsets[len(offsets) - half :].sum(0) - offsets[:half].sum(0)
    return np.abs(moved) > _DRIFT * half * deviation
