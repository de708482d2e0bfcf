"""Detects returns that lie outside the range of a categorical distribution."""

from typing import Any

import numpy as np
from keras import ops

from keras_noisy import losses
from keras_noisy.agents._distributions import CategoricalValues
from keras_noisy.replay import Transition
from keras_noisy.runtime import Arrays, Tensors

Tensor = Any

# Targets pile up on an edge once this share of their mass is clipped, for this many updates in a
# row. An untrained target network spreads its mass evenly, so some is clipped at first.
_MOST_CLIPPED_SHARE = 0.4
_MOST_CLIPPED_UPDATES = 1000
# A return this close to the range, as a fraction of it, is a rounding error.
_MARGIN = 1e-4


class SupportCheck:
    """Measures the targets within each update, and raises between bursts."""

    def __init__(self, distribution: CategoricalValues) -> None:
        self.distribution = distribution
        self._clipped_updates = 0

    def measure(self, batch: Transition, following: Tensor, scale: Tensor) -> Tensors:
        """Takes the target network's logits `(B, A, N)` for the next observations."""
        distribution = self.distribution
        best = losses.best_action(distribution.mean(following), batch.next_action_mask)
        probabilities = ops.softmax(losses.select(following, best))
        atoms = distribution.atoms(following)
        reward = batch.reward * ops.cast(scale, batch.reward.dtype)
        returns = reward[:, None] + batch.discount[:, None] * atoms
        margin = _MARGIN * (distribution.v_max - distribution.v_min)
        is_above = returns > distribution.v_max + margin
        is_below = returns < distribution.v_min - margin
        is_clipped = ops.cast(ops.logical_or(is_above, is_below), probabilities.dtype)
        # Such a row's return lies outside the range, whichever value its next state has.
        is_beyond = ops.logical_or(is_above[:, 0], is_below[:, -1])
        return {
            "_clipped_share": ops.mean(ops.sum(probabilities * is_clipped, axis=-1)),
            "_beyond_share": ops.mean(ops.cast(is_beyond, probabilities.dtype)),
        }

    def watch(self, results: Arrays) -> None:
        """Takes a burst's results."""
        shares = results.get("_clipped_share", np.zeros(0))
        if not len(shares):
            return
        is_piling_up = shares.mean() > _MOST_CLIPPED_SHARE
        self._clipped_updates = self._clipped_updates + len(shares) if is_piling_up else 0
        if results["_beyond_share"].any() or self._clipped_updates >= _MOST_CLIPPED_UPDATES:
            self._clipped_updates = 0
            raise ValueError(
                f"The returns lie outside {self.distribution}, so the targets pile up on an edge "
                "and the values would be wrong. Make an agent with a wider `v_min` and `v_max`, "
                "or with `QuantileValues`, which needs no range."
            )
