"""Reads Q-values that have a stream for each decision of an action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_noisy import losses

Tensor = Any


class OneDecision:
    """For an action that is one choice. Values are `(B, A, ...)`, and actions `(B,)`.

    Each method of this class and of `ManyDecisions` that works on "rows" has one row for each
    decision of each example. So any formula for one decision serves several.
    """

    def rows(self, values: Tensor) -> Tensor:
        """Returns the values of each decision's choices."""
        return values

    def mask_rows(self, mask: Tensor | None, like: Tensor) -> Tensor | None:
        """Returns which entries of `rows(like)` are legal choices, or `None` for all."""
        return mask

    def action_rows(self, action: Tensor) -> Tensor:
        return action

    def mean(self, rows: Tensor) -> Tensor:
        """Averages a result for each row over the decisions of each example."""
        return rows

    def best(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the legal action with the highest value."""
        return losses.best_action(values, mask)

    def value_of(self, values: Tensor, action: Tensor) -> Tensor:
        """Returns the value of each action: the mean of those of its choices."""
        return self.mean(losses.select(self.rows(values), self.action_rows(action)))


class ManyDecisions(OneDecision):
    """For an action of several entries, whose choices lie one after another on the second axis.

    One error of the mean value trains all the streams (Seyde et al., 2023). With an error for each
    stream, the other decisions' exploration would be noise to it.
    """

    def __init__(self, choices: Sequence[int]) -> None:
        self._entries = len(choices)
        self._widest = max(choices)
        self._is_even = min(choices) == self._widest
        # A decision with fewer choices than the widest repeats its last.
        offsets = np.minimum(np.arange(self._widest), np.c_[choices] - 1)
        starts = np.cumsum(choices) - choices
        self._columns = (starts[:, None] + offsets).ravel().astype(np.int32)
        self._is_real = (offsets == np.arange(self._widest)).reshape(1, -1)

    def rows(self, values: Tensor) -> Tensor:
        if not self._is_even:
            values = ops.take(values, self._columns, axis=1)
        return ops.reshape(values, (-1, self._widest, *values.shape[2:]))

    def mask_rows(self, mask: Tensor | None, like: Tensor) -> Tensor | None:
        if self._is_even:
            return None if mask is None else self.rows(mask)
        is_legal = ops.broadcast_to(self._is_real, (like.shape[0], self._is_real.size))
        if mask is not None:
            is_legal = ops.logical_and(is_legal, ops.take(mask, self._columns, axis=1))
        return ops.reshape(is_legal, (-1, self._widest))

    def action_rows(self, action: Tensor) -> Tensor:
        return ops.reshape(action, (-1,))

    def mean(self, rows: Tensor) -> Tensor:
        return ops.mean(ops.reshape(rows, (-1, self._entries, *rows.shape[1:])), axis=1)

    def best(self, values: Tensor, mask: Tensor | None) -> Tensor:
        # A repeated choice ties with the real one, which comes first and so wins.
        best = losses.best_action(self.rows(losses.mask_illegal(values, mask)))
        return ops.reshape(best, (-1, self._entries))
