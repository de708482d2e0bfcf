"""Lets a user's first layer learn in scaled units, while its weights stay in the raw ones.

The weights that anyone outside a burst sees are for raw observations. A burst converts them, and
standardises what the layer gets, so the network computes the same function in both. New statistics
then change only how it learns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.layers import MOST_DEVIATIONS, NO_LIMIT
from keras_noisy.scaling import _moves as moves
from keras_noisy.scaling._affine import Affine, Counterparts, Values, assign, with_counterparts
from keras_noisy.scaling._moves import Phase
from keras_noisy.scaling._observations import Measured, ObservationHistory
from keras_noisy.scaling._probe import Reader, along_features

# An entry is near unit scale if its mean and its deviation are below this, its deviation is above
# the next, and its mean is within the last of deviations from 0.
_LARGEST_NEAR = 8.0
_SMALLEST_NEAR = 1 / 64
_MOST_NEAR_OFFSET = 64.0
# The first few steps lie close together in any units, and do not show what would be wild.
_FEWEST_STEPS = 64
# A raw bias holds the scaled offset. Past this size it would have too few digits left to learn in.
_MOST_OFFSET = 2.0**18


class _Units(NamedTuple):
    """The layer learns on `(input - centre) * gain`, within `limit`. The others were measured."""

    centre: np.ndarray
    gain: np.ndarray
    limit: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    seen: np.ndarray


class FoldedInput:
    """One layer that gets raw entries of the observation.

    A layer that is frozen, or that scales by itself, is only shielded from wild readings.

    Attributes:
        variable: Holds the statistics. It is no weight, since the network's function is whole
            without it.
        is_inherited: Whether the network had learned before this agent began to measure.
        strain: That of the scaled weights.
    """

    def __init__(self, reader: Reader) -> None:
        self.affine = reader.affine
        self.members = reader.members
        self.is_inherited = False
        self.strain = moves.Strain()
        self.is_movable = bool(self.affine.kernels) and self.affine.kernels[0].trainable
        identity = np.outer([0, 1, NO_LIMIT, 0, 0, 0], np.ones(self.members.shape[1]))
        self.variable = keras.Variable(identity, dtype="float32", trainable=False, name="folded")

    @property
    def count(self) -> float:
        return float(self._read().seen.max())

    @property
    def has_moved_weights(self) -> bool:
        units = self._read()
        return bool(units.centre.any() or (units.gain != 1).any())

    def follow(
        self, history: ObservationHistory, phase: Phase, seen: int, copies: Sequence[Counterparts]
    ) -> bool:
        """Moves the statistics, and returns whether it wrote any weight."""
        old = self._read()
        is_measured = self.members[0] >= 0
        measured = history.measure(self.members)
        drifts = is_measured & measured.drifts.any() & (not self.is_inherited)
        shift = measured.centre - old.mean
        is_due = moves.is_off(old.deviation, measured.deviation)
        is_due |= moves.is_off_centre(shift, measured.deviation)
        is_due = is_measured & (is_due | drifts | (old.limit == NO_LIMIT) | (phase is Phase.NEW))
        if not is_due.any():
            return False
        wanted = self._wanted(measured, seen)
        new = _Units(
            *np.where(is_due, np.stack(wanted), np.stack(old)).astype(np.float32).astype(np.float64)
        )

        # The raw weights keep the outputs by staying as they are. This is what they give up.
        exact_ratio = old.gain / new.gain
        exact_offset = (new.centre - old.centre) * old.gain
        kept_ratio, kept_offset = exact_ratio, exact_offset
        if phase is Phase.NEW:
            kept_ratio, kept_offset = np.ones_like(exact_ratio), np.zeros_like(exact_offset)
        elif phase is Phase.LEARNING:
            kept_ratio, kept_offset = self._borne(old, new, exact_ratio, exact_offset, drifts)
        ratio = kept_ratio / exact_ratio
        offset = (kept_offset - exact_offset) / old.gain + new.centre * (1 - ratio)
        if offset.any() or (ratio != 1).any():
            values: Values = {}
            for affine in with_counterparts(self.affine, copies):
                affine.for_new_inputs(values, ratio, offset)
            assign(values)
        self.variable.assign(np.stack(new).astype(np.float32))
        return True

    def to_scaled(self, affine: Affine, values: Values) -> None:
        """Converts the weights of its layer, or of a counterpart."""
        if self.is_movable:
            affine.for_new_inputs(values, 1 / self.variable[1], self.variable[0])

    def to_raw(self, affine: Affine, values: Values) -> None:
        if self.is_movable:
            affine.for_new_inputs(values, self.variable[1], -self.variable[0] * self.variable[1])

    def standardize(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns what the layer gets of raw inputs while its weights are scaled."""
        centre, gain, limit = (
            tf.cast(along_features(self.affine, self.variable[row], inputs), _widened(inputs.dtype))
            for row in range(3)
        )
        scaled = (tf.cast(inputs, centre.dtype) - centre) * gain
        limited = tf.minimum(tf.maximum(scaled, -limit), limit)
        return tf.cast(limited, inputs.dtype)

    def _borne(
        self, old: _Units, new: _Units, ratio: np.ndarray, offset: np.ndarray, drifts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part of a move that the scaled weights make.

        It goes by the data's own statistics, since the gain steps up where an entry ceases to be
        near unit scale. A feature that stays near it is left alone.
        """
        has_varied = old.deviation > 0
        before = np.where(has_varied, old.deviation, 1)
        growth = has_varied * new.deviation / before
        moved = (new.mean - old.mean) / before
        kept_growth, kept_moved = self.strain.bear(growth, moved, drifts)
        is_kept = (ratio == 1) & (offset == 0) | (kept_growth == growth) & (kept_moved == moved)
        is_jump = (kept_growth == 1) & (kept_moved == 0)
        kept_ratio = ratio * kept_growth / np.where(growth > 0, growth, 1)
        kept_offset = offset + (kept_moved - moved) * before * old.gain
        return (
            np.select([is_kept, is_jump], [ratio, 1], kept_ratio),
            np.select([is_kept, is_jump], [offset, 0], kept_offset),
        )

    def _read(self) -> _Units:
        return _Units(*self.variable.numpy().astype(np.float64))

    def _wanted(self, measured: Measured, seen: int) -> _Units:
        mean = measured.centre
        deviation = measured.deviation
        size = np.abs(mean)
        is_small = (deviation < _SMALLEST_NEAR) | (size > _MOST_NEAR_OFFSET * deviation)
        is_far = np.maximum(size, deviation) > _LARGEST_NEAR
        is_far |= is_small & (deviation > 0) & (seen >= _FEWEST_STEPS)
        is_far &= self.is_movable
        if self.affine.bias is None:
            centre = np.zeros_like(mean)
            width = np.hypot(mean, deviation)
        else:
            centre = is_far * mean
            width = np.where(deviation > 0, np.maximum(deviation, size / _MOST_OFFSET), size)
        gain = 1 / moves.nearest_power_of_two(np.where(is_far, width, 1))
        limit = gain * (np.abs(mean - centre) + MOST_DEVIATIONS * deviation)
        limit = np.maximum(limit, MOST_DEVIATIONS if seen >= _FEWEST_STEPS else NO_LIMIT)
        return _Units(centre, gain, limit, mean, deviation, np.full_like(mean, seen))


def _widened(dtype: tf.DType) -> tf.DType:
    return dtype if dtype == tf.float64 else tf.float32
