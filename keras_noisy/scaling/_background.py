"""Keeps a `SubtractBackground` layer up to date."""

from collections.abc import Sequence

import numpy as np

from keras_noisy.layers import Standardize
from keras_noisy.scaling._affine import Counterparts
from keras_noisy.scaling._moves import Phase
from keras_noisy.scaling._observations import Measured, ObservationHistory
from keras_noisy.scaling._standardized import StandardizedInput


class BackgroundInput(StandardizedInput):
    """The gain of each channel moves as any other does. The background stays once learning starts.

    A convolution has one bias for all positions, so no weight could make up for a new background.
    The base class sees what is left of each pixel, whose centre is 0.
    """

    # The centre of each pixel, in the layer's shape. `follow` sets it.
    _background: np.ndarray

    def follow(
        self, history: ObservationHistory, phase: Phase, seen: int, copies: Sequence[Counterparts]
    ) -> bool:
        units = self.layer.read()
        self._background = units.centre + units.remainder
        if phase is Phase.NEW:
            assert self.entries is not None
            self._background = history.medians(self.entries.reshape(units.centre.shape))
        return super().follow(history, phase, seen, copies)

    def _measure(self, history: ObservationHistory) -> Measured:
        assert self.entries is not None
        background = np.zeros(history.entries.size)
        background[self.entries.ravel()] = self._background.ravel()
        return history.measure_around(self._groups.members, background)

    def _centres(self) -> np.ndarray:
        return np.zeros_like(self._background)

    def _write(
        self, layer: Standardize, centre: np.ndarray, gain: np.ndarray, limit: np.ndarray, seen: int
    ) -> None:
        layer.write(self._background, gain, limit, seen=seen)
