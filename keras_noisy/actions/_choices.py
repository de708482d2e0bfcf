"""What the kinds of discrete action share: each entry is one of several choices."""

from typing import Any

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_noisy.actions._actions import Actions, Reference, share_of
from keras_noisy.actions._decisions import ManyDecisions, OneDecision
from keras_noisy.actions._distribution import Distribution

Tensor = Any


class ChoiceActions(Actions):
    """Actions whose entries are integers in a range.

    Masks and scores have a column for each choice of each entry, one entry after another.

    Args:
        space: The Gymnasium space.
        shape: That of one action in the network's form.
        counts: The number of choices of each entry.
        first: The lowest value of each entry in the environment's form.

    Attributes:
        offset: The environment's action is `action + offset`.
        decisions: Reads Q-values for these actions.
    """

    description = "discrete actions"
    output_name = "action scores"

    def __init__(
        self, space: Any, *, shape: tuple[int, ...], counts: ArrayLike, first: ArrayLike
    ) -> None:
        choices = np.ravel(counts).tolist()
        super().__init__(space, shape=shape, dtype=np.int32, size=sum(choices), choices=choices)
        self.offset = np.ravel(first).astype(space.dtype)
        self.decisions = ManyDecisions(choices) if shape else OneDecision()

    def to_env(self, actions: np.ndarray) -> Any:
        space = self.space
        return (actions.astype(space.dtype, copy=False) + self.offset).reshape(-1, *space.shape)

    def from_env(self, actions: Any) -> np.ndarray:
        indices = self._flat_rows(actions) - self.offset
        if ((indices < 0) | (indices >= self.choices) | (indices % 1 != 0)).any():
            raise ValueError(
                f"The actions must lie in {self.space}. Received: {np.asarray(actions)}"
            )
        return indices.astype(self.dtype)

    def are_legal(self, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return np.all(np.take_along_axis(masks, self._columns(actions), 1), axis=1)

    def policy_distribution(self, log_stddev: float, dtype: str) -> Distribution:
        return self.imitation_distribution()

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        shares = []
        for entry in np.split(logits.astype(np.float64), self.starts[1:], -1):
            weights = np.exp(entry - entry.max(-1, keepdims=True))
            shares.append(weights / weights.sum(-1, keepdims=True))
        return np.concatenate(shares, -1)

    def leaves_a_choice(self, legal: np.ndarray) -> bool:
        return bool(np.count_nonzero(legal) > 1)

    def labels(self, taken: np.ndarray, legal: Any, illegal_cost: float) -> dict[str, np.ndarray]:
        costs = np.ones((len(taken), self.size), np.float32)
        np.put_along_axis(costs, self._columns(taken), 0, 1)
        return {
            "costs": np.where(legal, costs, illegal_cost),
            "dead_end_cost": np.full(len(taken), illegal_cost, np.float32),
        }

    def to_env_tensor(self, actions: Tensor, is_valid: Tensor | None, has_float64: bool) -> Tensor:
        is_small = np.abs(self.offset.astype(np.float64)).max() + self.size < 2**30
        dtype = "int32" if is_small else "int64"
        actions = ops.reshape(ops.cast(actions, dtype), (-1, len(self.choices)))
        if np.any(self.offset):
            # Keras would add a vector by an op for biases, which LiteRT lacks for integers.
            actions = ops.add(actions, self.offset.astype(dtype)[None])
        if is_valid is not None:
            actions = ops.where(is_valid, actions, self.no_action().ravel().astype(dtype))
        return ops.cast(ops.reshape(actions, (-1, *self.space.shape)), self.space.dtype.name)

    def no_action(self) -> np.ndarray:
        """Returns -1, or one below the space if that has negative values.

        Where the dtype cannot hold that value, it returns one above the space.
        """
        limits = np.iinfo(self.space.dtype)
        values = []
        for first, count in zip(self.offset.tolist(), self.choices, strict=True):
            candidates = [min(first, 0) - 1, first + count, first - 1]
            values.append(next(x for x in candidates if limits.min <= x <= limits.max))
        return np.array(values, self.space.dtype).reshape(self.space.shape)

    def contains(self, actions: np.ndarray) -> np.ndarray:
        first = self.offset.reshape(self.space.shape)
        last = first + (np.reshape(self.choices, self.space.shape) - 1)
        return (actions >= first) & (actions <= last)

    def differences(self, found: np.ndarray, reference: Reference) -> np.ndarray:
        """Returns the score given up, over the usual gap between the best and the worst choice.

        So a near tie, which rounding may break either way, hardly counts.
        """
        chosen = self._columns(self.from_env(found))
        wanted = self._columns(self.from_env(reference.actions))
        if reference.scores is None:
            return (chosen != wanted).astype(np.float64)
        scores = reference.scores.astype(np.float64)
        is_legal = np.isfinite(scores)  # A network may do its own masking.
        if reference.masks is not None:
            is_legal &= reference.masks
        best = np.maximum.reduceat(np.where(is_legal, scores, -np.inf), self.starts, axis=1)
        worst = np.minimum.reduceat(np.where(is_legal, scores, np.inf), self.starts, axis=1)
        spreads = best - worst
        usual_spread = spreads.sum(axis=0) / np.maximum(1, np.count_nonzero(spreads, axis=0))
        gaps = np.abs(np.take_along_axis(scores, wanted, 1) - np.take_along_axis(scores, chosen, 1))
        return share_of(gaps - reference.rounding * np.abs(best), usual_spread)

    def _columns(self, actions: np.ndarray) -> np.ndarray:
        """Returns the column of each entry's choice, for actions in the network's form."""
        return actions.reshape(len(actions), len(self.choices)) + self.starts
