"""Sorts observations into cells, so that visits can be counted."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from gymnasium.spaces import Box

from keras_noisy.envs import Leaf, View

# A tile of more entries than these would never be visited twice. Such a part must repeat exactly.
_MOST_TILED_ENTRIES = 64
# An entry takes whole steps, as a position on a board does, if its values come this often each.
_REPEATS_OF_A_VALUE = 8
# The width of any other tile, in standard deviations.
_TILE_WIDTH = 0.5
# The tiles grow until the steps that they are fitted to visit a cell this often, on average.
_VISITS_A_CELL = 4
_MOST_DOUBLINGS = 3
# An entry that resembles its last value less than this has shown only noise so far. One tile
# holds all of that, so that only a real move leaves it.
_LEAST_CORRELATION = 0.3
_NOISE_WIDTH = 10
# An entry that follows the number of steps this closely is a clock, and says nothing of the place.
_CLOCK_CORRELATION = 0.99
_FEWEST_TICKS = 20
# The share at each end of an entry's values that may be glitches.
_TAIL = 0.01
# An entry that has never moved has no known unit. It is rounded to so many steps for each octave.
_STEPS_AN_OCTAVE = 8


class Readings(NamedTuple):
    """A batch of observations, reduced to what tells their cells apart.

    Attributes:
        checksums: Of the parts that must repeat exactly, `(B,)`.
        quantities: The entries that are tiled, `(B, d)`.
    """

    checksums: np.ndarray
    quantities: np.ndarray


class Reader:
    """Makes `Readings` of views whose parts are `leaves`."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._tiled = [index for index, leaf in enumerate(leaves) if _is_tiled(leaf)]
        self._exact = [index for index, leaf in enumerate(leaves) if not _is_tiled(leaf)]

    def read(self, view: View) -> Readings:
        rows = len(view[0])
        checksums = [0] * rows
        for index in self._exact:
            checksums = list(map(checksum, view[index], checksums))
        parts = [view[index].reshape(rows, -1) for index in self._tiled]
        quantities = np.concatenate([np.zeros((rows, 0)), *parts], axis=1)
        return Readings(np.array(checksums, np.uint32), quantities)


class Tiles(NamedTuple):
    """A grid over the quantities. Each field has a value for each entry.

    Attributes:
        centres: The middle of one tile.
        widths: 0 is an entry that has never moved, and infinity one that is left out.
    """

    centres: np.ndarray
    widths: np.ndarray

    @classmethod
    def fit(cls, before: Readings, after: Readings) -> Self:
        """Suits the tiles to some steps, so that they depend on no unit."""
        entries = list(zip(before.quantities.T, after.quantities.T, strict=True))
        centres = np.array([np.sort(values)[len(values) // 2] for values, _ in entries])
        widths = np.array([_width(values, following) for values, following in entries])
        has_steps = np.array([_takes_whole_steps(values) for values, _ in entries], bool)
        for _ in range(_MOST_DOUBLINGS):
            cells = np.unique(cls(centres, widths).cells(before))
            if len(cells) * _VISITS_A_CELL <= len(before.checksums):
                break
            widths = np.where(has_steps, widths, 2 * widths)
        return cls(centres, widths)

    def finer(self) -> Self:
        return self._replace(widths=self.widths / 2)

    def coordinates(self, readings: Readings) -> np.ndarray:
        """Returns where each row lies, in tiles. It stays the same while nothing moves."""
        offsets = readings.quantities - self.centres
        if self.widths.all():
            return offsets / self.widths + 0.5
        fraction, exponent = np.frexp(offsets)
        rounded = np.sign(offsets) * _STEPS_AN_OCTAVE * (2 * np.abs(fraction) + exponent + 2000)
        tiled = offsets / np.where(self.widths, self.widths, 1) + 0.5
        return np.where(self.widths, tiled, rounded)

    def cells(self, readings: Readings) -> list[int]:
        """Returns a number for each row's cell."""
        corners = np.floor(self.coordinates(readings))
        return list(map(checksum, corners, readings.checksums.tolist()))


def checksum(values: np.ndarray, earlier: int = 0) -> int:
    """Two cells in a large table may share a checksum, which costs one wrong turn at most."""
    return zlib.crc32(values.tobytes(), earlier)


def row_checksum(view: View, row: int) -> int:
    """Returns a number that recurs only if that row of every part does."""
    result = 0
    for part in view:
        result = checksum(part[row], result)
    return result


def _is_tiled(leaf: Leaf) -> bool:
    return isinstance(leaf.space, Box) and math.prod(leaf.space.shape) <= _MOST_TILED_ENTRIES


def _takes_whole_steps(values: np.ndarray) -> bool:
    return len(np.unique(values)) * _REPEATS_OF_A_VALUE <= len(values)


def _is_a_clock(values: np.ndarray) -> bool:
    if len(np.unique(values)) < _FEWEST_TICKS:
        return False
    ranks = np.sort(values).searchsorted(values)
    return bool(abs(np.corrcoef(ranks, np.arange(len(values)))[0, 1]) > _CLOCK_CORRELATION)


def _width(values: np.ndarray, following: np.ndarray) -> float:
    if _is_a_clock(values):
        return math.inf
    if _takes_whole_steps(values):
        gaps = np.diff(np.unique(values))
        if len(gaps) < 2:  # One jump may be a glitch, so it shows no unit.
            return 0.0
        return np.quantile(gaps, 0.5, method="lower")
    usual = np.quantile(values, (_TAIL, 1 - _TAIL), method="nearest")
    deviation = np.clip(values, *usual).std()
    change = np.clip(following, *usual) - np.clip(values, *usual)
    is_noise = change.var() > 2 * (1 - _LEAST_CORRELATION) * deviation**2
    return deviation * (_NOISE_WIDTH if is_noise else _TILE_WIDTH)
