"""A layer that takes the still background off a screen."""

from typing import Any

from keras_noisy import saving
from keras_noisy._common.parts import register
from keras_noisy.layers._noisy import Tensor
from keras_noisy.layers._standardize import Standardize


@register
class SubtractBackground(Standardize):
    """A `Standardize` to which an agent gives a centre for each pixel, and a gain for each channel.

    The centre is the pixel's median before the first update. What moves then stands out against
    zeros, however small it is.
    """

    def _limit(self) -> Tensor:
        # All pixels have the same limit. Reading one for each would slow an update by a fifth.
        first_pixel = (0,) * (self.statistics.ndim - 1)
        return self.statistics[(2, *first_pixel)]

    def load_own_variables(self, store: Any) -> None:
        saving.require_background(store)
        super().load_own_variables(store)
