"""The doubly robust estimate, for a log whose episodes have one step (Dudík et al., 2011)."""

import functools

import numpy as np

from keras_noisy._common.seeds import fixed_rng
from keras_noisy.estimates._estimate import Estimate, Steps, t_quantile
from keras_noisy.estimates._regression import Basis, smoothed
from keras_noisy.estimates._support import agree, is_tried, nearest_rows

_FOLDS = 4
# A regression is fitted to at most so many rows.
_MOST_ROWS = 20_000
# An action counts as untried if it is missing from neighbours that should show it so often.
_EXPECTED_VISITS = 8
_FEWEST_NEIGHBOURS = 50
_MOST_NEIGHBOURS = 1000
_MOST_QUERIES = 2000
# With fewer rows that count, their spread says nothing of the error.
_FEWEST_EFFECTIVE_ROWS = 8
_LEAST_FITTED_PROBABILITY = 0.01


class DoublyRobust:
    """Predicts each reward, and corrects that with the rows that took the policy's action.

    Args:
        steps: The log.
        probabilities: Of the logged actions. Without them, the chance of the policy's is fitted.
    """

    method = "doubly robust"
    horizon = 1

    def __init__(self, steps: Steps, probabilities: np.ndarray | None) -> None:
        self._steps = steps
        # A density says nothing of the chance of an action that is merely near.
        self._probabilities = probabilities if steps.actions.dtype.kind != "f" else None
        rng = fixed_rng()
        self._folds = rng.permutation(len(steps.rewards)) % _FOLDS
        self._basis = Basis(steps.joined(steps.points, steps.taken), rng)
        self._features = self._basis(steps.joined(steps.points, steps.taken))
        self.logged_return = float(steps.rewards.mean())

    def estimate(self, chosen: np.ndarray, with_interval: bool) -> Estimate:
        steps = self._steps
        features = self._basis(steps.joined(steps.points, chosen))
        predicted, of_taken = self._held_out(
            self._features, steps.rewards, features, self._features
        )
        agrees = agree(steps.actions, steps.taken, chosen)
        probabilities = self._probabilities
        if probabilities is None:
            [probabilities] = self._held_out(features, agrees.astype(float), features)
            probabilities = np.clip(probabilities, _LEAST_FITTED_PROBABILITY, 1)
        weights = agrees / probabilities
        terms = predicted + weights * (steps.rewards - of_taken)
        lowest = float(steps.rewards.min())
        highest = float(steps.rewards.max())
        value = float(np.clip(terms.mean(), lowest, highest))
        if not with_interval:
            return Estimate(value)

        effective_rows = weights.sum() ** 2 / np.square(weights).sum() if agrees.any() else 0.0
        is_untried = ~is_tried(steps.actions, steps.taken, self._neighbours, chosen[self._queries])
        coverage = 1 - float(is_untried.mean())
        if effective_rows < _FEWEST_EFFECTIVE_ROWS:
            # The action may earn what no logged one did.
            return Estimate(value, -np.inf, np.inf, coverage)
        freedom = min(effective_rows - 1, _freedom_of_variance(terms))
        margin = t_quantile(freedom) * terms.std(ddof=1) / np.sqrt(len(terms))
        # Where the log lacks the action, the reward may be any that it has seen.
        guesses = np.clip(predicted[self._queries], lowest, highest)
        low = value - margin - np.mean(is_untried * (guesses - lowest))
        high = value + margin + np.mean(is_untried * (highest - guesses))
        return Estimate(value, max(float(low), lowest), min(float(high), highest), coverage)

    def _held_out(
        self, features: np.ndarray, targets: np.ndarray, *queries: np.ndarray
    ) -> np.ndarray:
        """Returns a fit at each row of each of `queries`, from the other folds than that row's."""
        results = np.empty((len(queries), len(targets)))
        for fold in range(_FOLDS):
            is_own = self._folds == fold
            others = np.flatnonzero(~is_own)[:: 1 + len(targets) // _MOST_ROWS]
            asked = np.concatenate([each[is_own] for each in queries])
            fit = smoothed(features[others], targets[others], asked)
            results[:, is_own] = fit.reshape(len(queries), -1)
        return results

    @functools.cached_property
    def _queries(self) -> np.ndarray:
        rows = len(self._steps.rewards)
        return fixed_rng().permutation(rows)[:_MOST_QUERIES]

    @functools.cached_property
    def _neighbours(self) -> np.ndarray:
        steps = self._steps
        if self._probabilities is None:
            rarest = 1 / steps.alternatives
        else:
            rarest = float(np.quantile(self._probabilities, 0.01))
        count = np.clip(_EXPECTED_VISITS / rarest, _FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS)
        return nearest_rows(steps.points, steps.points[self._queries], int(count))


def _freedom_of_variance(terms: np.ndarray) -> float:
    """Returns about how many of the terms their variance rests on. A few may have large weights."""
    squares = np.square(terms - terms.mean())
    return max(3.0, float(squares.sum() ** 2 / (np.square(squares).sum() or 1)))
