"""Measures how many greedy actions each noisy layer changes alone."""

import numpy as np

from keras_noisy.acting._comparison import share_that_differs
from keras_noisy.acting._policy import Policy, Variant

_BATCHES = 4
_MOST_ROWS = 64
# A batch has fewer rows if its noise would otherwise hold more numbers than this.
_MOST_NUMBERS = 1_000_000


class LayerProbe:
    """Runs a policy with the noise of one layer at a time.

    Each call tries the same samples. They come from a generator of its own, so probing changes
    nothing of a run.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        layout = policy.noise_layout
        self._rows = max(1, min(_MOST_ROWS, _MOST_NUMBERS // layout.size))
        rng = np.random.default_rng(0)
        self._noise = [layout.draw(rng, self._rows) for _ in range(_BATCHES)]
        # For each layer, which columns of the packed noise are its own.
        self._is_own = {}
        for path, arrays in layout.unpack(np.arange(layout.size)[None], np).items():
            self._is_own[path] = np.zeros(layout.size, bool)
            for columns in arrays.values():
                self._is_own[path][columns.ravel()] = True

    @property
    def paths(self) -> list[str]:
        return list(self._is_own)

    def disagreements(self, arguments: list[np.ndarray]) -> dict[str, float]:
        """Returns a share for each layer's path, given rows of a view and any recurrent state."""
        masked = self._policy.spaces.mask_key is not None
        call = self._policy.function(Variant(rows=self._rows, masked=masked, noisy=True)).call
        count = _BATCHES * self._rows
        chosen = np.arange(count) * len(arguments[0]) // count
        shares = dict.fromkeys(self._is_own, 0.0)
        for index, noise in enumerate(self._noise):
            batch = [array[chosen[index::_BATCHES]] for array in arguments]
            clean = call(*batch, np.zeros_like(noise))[0]
            for path, is_own in self._is_own.items():
                actions = call(*batch, noise * is_own)[0]
                shares[path] += share_that_differs(actions, clean) / _BATCHES
        return shares
