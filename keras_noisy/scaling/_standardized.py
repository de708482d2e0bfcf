"""Keeps a `Standardize` layer up to date, and moves the weights behind it along."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_noisy.layers import MOST_DEVIATIONS, WIDE_DTYPES, Standardize
from keras_noisy.scaling import _moves as moves
from keras_noisy.scaling._affine import Counterparts, Values, assign, with_counterparts
from keras_noisy.scaling._moves import Phase
from keras_noisy.scaling._observations import Measured, ObservationHistory
from keras_noisy.scaling._probe import Reader
from keras_noisy.scaling._wiring import Wiring

# Statistics that no weights can follow creep to their new values, unless those are this far off.
_FAR = 8.0
# Readings that spread this many times less than those that a network learned on have other units.
_OTHER_UNITS = 100.0


class _Groups(NamedTuple):
    """Says which places in a layer's row share their statistics.

    Attributes:
        of_place, of_cell: The group of each place, and of each cell of the layer's statistics.
        members: The entries of each group, `(positions, groups)`.
        is_measured: Whether a group is made of entries. Any other stays as it is.
    """

    of_place: np.ndarray
    of_cell: np.ndarray
    members: np.ndarray
    is_measured: np.ndarray


class StandardizedInput:
    """One `Standardize` layer, in or before the networks of `wirings`.

    Attributes:
        is_inherited: Whether the networks had learned before this agent began to measure.
        strain: That of the weights behind it.
    """

    def __init__(self, layer: Standardize, wirings: list[Wiring]) -> None:
        self.layer = layer
        self.wirings = wirings
        self.is_inherited = False
        self.strain = moves.Strain()

    @property
    def count(self) -> float:
        """How many steps its statistics were measured on, or -1 if they are to stay."""
        count = float(self.layer.read().seen.max())
        if self.entries is not None:
            return count
        if not count:
            raise ValueError(
                f"The layer '{self.layer.name}' has no statistics, and the agent can measure only "
                "what comes straight from a `Box` of the observation. Put the layer straight "
                "after the input, or call its `adapt` first."
            )
        return -1

    @property
    def entries(self) -> np.ndarray | None:
        """The entry at each place of its row, or -1."""
        first = self.wirings[0]
        return first.inputs[first.layers.index(self.layer)]

    @property
    def input_dtype(self) -> str:
        first = self.wirings[0]
        return first.dtypes[first.layers.index(self.layer)]

    @property
    def is_wide(self) -> bool:
        """Whether it gets its inputs with more digits than float32 has."""
        return self.input_dtype in WIDE_DTYPES

    @property
    def models(self) -> list[keras.Model]:
        return [wiring.network.model for wiring in self.wirings]

    def follow(
        self, history: ObservationHistory, phase: Phase, seen: int, copies: Sequence[Counterparts]
    ) -> bool:
        """Moves the statistics, and returns whether it wrote any weight."""
        groups = self._groups
        old = self._read()
        if old is None:
            return False
        centre, gain, limit = old
        measured = self._measure(history)
        wanted_centre, wanted_gain = self._wanted(measured, centre, gain, phase is Phase.NEW)
        drifts = groups.is_measured & measured.drifts.any() & (not self.is_inherited)
        spread = self.layer.spread
        shift = wanted_centre - centre
        before = _deviation(spread, gain)
        after = _deviation(spread, wanted_gain)
        is_due = moves.is_off(gain, wanted_gain) | moves.is_off_centre(shift, after)
        is_due |= drifts
        wanted_limit = np.where(groups.is_measured, MOST_DEVIATIONS * spread, limit)
        if not (is_due.any() or moves.is_off(limit, wanted_limit).any() or phase is Phase.NEW):
            return False

        readers = self._readers if phase is not Phase.NEW and is_due.any() else []
        is_seen = gain > 0
        if readers is None:
            is_near = is_seen & (after < _FAR * before) & (np.abs(shift) < _FAR * before)
            is_near &= before < _FAR * after
            is_due &= phase is Phase.LEARNING
            shift = np.where(is_near, moves.eased_shift(shift, before), shift)
            wanted_gain = np.where(is_near, moves.eased(gain, wanted_gain), wanted_gain)
        elif any(reader.affine.bias is None for reader in readers):
            shift = np.where(np.abs(shift) < _FAR * after, 0, shift)
        new_centre = self._rounded(centre + is_due * shift)
        new_gain = np.where(is_due, wanted_gain, gain).astype(self.layer.variable_dtype)
        ratio = np.divide(gain, new_gain, out=np.ones_like(gain), where=is_due & (new_gain > 0))
        offset = (new_centre - centre) * gain
        if readers and phase is Phase.LEARNING:
            ratio, offset = self.strain.bear(ratio, offset, drifts)
        values: Values = {}
        for affine, members in readers or ():
            group = groups.of_place[members[0]]
            is_own = members[0] >= 0
            for each in with_counterparts(affine, copies):
                each.for_new_inputs(
                    values, np.where(is_own, ratio[group], 1), is_own * offset[group]
                )
        assign(values)
        cells = groups.of_cell
        for layer in (self.layer, *(x[id(self.layer)] for x in copies if id(self.layer) in x)):
            self._write(layer, new_centre[cells], new_gain[cells], wanted_limit[cells], seen)
        return True

    def _measure(self, history: ObservationHistory) -> Measured:
        return history.measure(self._groups.members)

    def _centres(self) -> np.ndarray:
        """Returns what the layer takes off in each cell."""
        units = self.layer.read()
        return units.centre + self.is_wide * units.remainder

    def _write(
        self, layer: Standardize, centre: np.ndarray, gain: np.ndarray, limit: np.ndarray, seen: int
    ) -> None:
        layer.write(centre, gain, limit, seen=seen)

    def _read(self) -> tuple[np.ndarray, ...] | None:
        """Returns the centre, gain and limit of each group, or `None` if its cells differ."""
        units = self.layer.read()
        cells = self._groups.of_cell
        _, first = np.unique(cells, return_index=True)
        rows = self._centres(), units.gain, units.limit
        grouped = tuple(row.ravel()[first] for row in rows)
        is_shared = all(np.array_equal(x[cells], row) for x, row in zip(grouped, rows, strict=True))
        return grouped if is_shared and self._groups.is_measured.any() else None

    def _wanted(
        self, measured: Measured, centre: np.ndarray, gain: np.ndarray, is_new: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        is_measured = self._groups.is_measured
        # Until an entry has varied, its bounds stand for its deviation. Without any it reads as 0.
        has_varied = measured.deviation > 0
        bounds = np.where(measured.half_range > 0, measured.half_range, np.inf)
        wanted = self.layer.spread / np.where(has_varied, measured.deviation, bounds)
        if self.is_inherited:  # A good policy keeps to a small part of what it has learned on.
            wanted = np.where((gain < wanted) & (wanted < _OTHER_UNITS * gain), gain, wanted)
        wanted = np.where(has_varied | is_new | (gain == 0), wanted, gain)
        wanted = np.where(
            measured.is_one_hot, 1 / np.where(has_varied, measured.deviation, 1), wanted
        )
        return np.where(is_measured, measured.centre, centre), np.where(is_measured, wanted, gain)

    def _rounded(self, centre: np.ndarray) -> np.ndarray:
        """Returns the centre that the layer will take off."""
        if self.is_wide:
            return centre
        return centre.astype(self.layer.variable_dtype).astype(np.float64)

    @functools.cached_property
    def _found_readers(self) -> list[Reader] | None:
        found = [wiring.readers[wiring.layers.index(self.layer)] for wiring in self.wirings]
        if any(readers is None for readers in found):
            return None
        return list({id(x.affine.layer): x for readers in found for x in readers or ()}.values())

    @functools.cached_property
    def _readers(self) -> list[Reader] | None:
        """The readers, if each of their features lies within one group."""
        of_place = self._groups.of_place
        for _, members in self._found_readers or ():
            if (of_place[members] != of_place[members[0]]).any():
                return None
        return self._found_readers

    @functools.cached_property
    def _groups(self) -> _Groups:
        """Places share their statistics where the layer says so, or where they share weights.

        The second keeps a convolution, or a network over a set, the same at every position.
        """
        entries = self.entries
        assert entries is not None
        shape = tuple(self.layer.statistics.shape[1:])
        cells = np.arange(np.prod(shape)).reshape(shape)
        cell_of_place = np.broadcast_to(cells, entries.shape).ravel()
        labels = cell_of_place.copy()
        if sum(size > 1 for size in shape) > 1:
            if self._found_readers is None:
                labels %= shape[-1]
            for _, members in self._found_readers or ():
                shared = members[:, members[0] >= 0]
                labels[shared] = labels[shared].min(0)
        _, of_place, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        if np.ptp(sizes):
            of_place = cell_of_place % shape[-1]
        of_cell = np.zeros(cells.size, int)
        of_cell[cell_of_place] = of_place
        places = np.argsort(of_place, kind="stable").reshape(of_place.max() + 1, -1).T
        members = entries.ravel()[places]
        return _Groups(of_place, of_cell.reshape(shape), members, members.min(0) >= 0)


def _deviation(spread: float, gain: np.ndarray) -> np.ndarray:
    return np.divide(spread, gain, out=np.zeros_like(gain), where=gain > 0)
