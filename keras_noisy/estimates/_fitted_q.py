"""Fitted Q evaluation, for a log of episodes (Le et al., 2019)."""

import functools

import numpy as np

from keras_noisy._common.seeds import fixed_rng
from keras_noisy.estimates._estimate import Estimate, Steps, t_quantile
from keras_noisy.estimates._regression import MOST_CENTRES, Basis
from keras_noisy.estimates._support import is_at_edge, is_tried, nearest_rows

# Each fit has other episodes and another basis, so their spread holds both kinds of error.
_FITS = 6
_FITS_WITHOUT_INTERVAL = 2
_MOST_ROWS = 12_000
_NEIGHBOURS = 100
# As a share of the mean eigenvalue. More would shrink the values at every step of the horizon.
_RIDGE = 1e-4


class FittedQ:
    """Works back from the horizon: each step's Q is a regression on the reward plus the next Q.

    Args:
        steps: The log, in time order.
        next_points: The observation after each row.
        terminated: Whether nothing follows a row.
        starts: The first row of each episode.
        horizon: The most steps of an episode.
    """

    method = "fitted Q evaluation"

    def __init__(
        self,
        steps: Steps,
        next_points: np.ndarray,
        terminated: np.ndarray,
        starts: np.ndarray,
        horizon: int,
    ) -> None:
        self._steps = steps
        self._next_points = next_points
        self._starts = starts
        self.horizon = horizon
        lengths = np.diff(starts, append=len(terminated))
        self._episode = np.repeat(np.arange(len(starts)), lengths)
        time = np.arange(len(terminated)) - starts[self._episode]
        self.logged_return = _mean_return(steps.rewards, terminated, time, horizon)
        # An end that comes with the clock is no danger at an earlier step.
        self._goes_on = ~terminated | (time == lengths.max() - 1)
        self._rows = np.sort(fixed_rng().permutation(len(terminated))[:_MOST_ROWS])

    def estimate(
        self, chosen: np.ndarray, next_chosen: np.ndarray, with_interval: bool
    ) -> Estimate:
        if not with_interval:
            weights = np.ones(len(self._starts))
            fits = [
                self._fit(chosen, next_chosen, weights, fixed_rng(seed), None)[0]
                for seed in range(_FITS_WITHOUT_INTERVAL)
            ]
            return Estimate(float(np.mean(fits)))
        steps = self._steps
        wanted = np.concatenate([next_chosen[self._rows], chosen[self._starts[:_MOST_ROWS]]])
        is_untried = ~is_tried(steps.actions, steps.taken[self._rows], self._neighbours, wanted)
        is_untried |= is_at_edge(steps.points[self._rows], self._neighbours, self._asked_points)
        fits = []
        for seed in range(_FITS):
            rng = fixed_rng(seed)
            weights = rng.exponential(size=len(self._starts))  # The Bayesian bootstrap.
            fits.append(self._fit(chosen, next_chosen, weights, rng, None)[0])
        value = np.mean(fits)
        margin = t_quantile(_FITS - 1) * np.std(fits, ddof=1)
        weights = np.ones(len(self._starts))
        _, worst, best = self._fit(chosen, next_chosen, weights, rng, is_untried)
        # All fits smooth sharp edges alike. How far a coarser one lies shows what that may cost.
        [coarse] = self._fit(chosen, next_chosen, weights, rng, None, centres=MOST_CENTRES // 8)
        margin += abs(value - coarse)
        lowest, highest = self._bounds(self.horizon)
        return Estimate(
            value=float(value),
            low=float(max(min(worst, value) - margin, lowest)),
            high=float(min(max(best, value) + margin, highest)),
            coverage=1 - float(is_untried.mean()),
        )

    def _fit(
        self,
        chosen: np.ndarray,
        next_chosen: np.ndarray,
        episode_weights: np.ndarray,
        rng: np.random.Generator,
        is_untried: np.ndarray | None,
        centres: int = MOST_CENTRES,
    ) -> np.ndarray:
        """Returns the value, and with `is_untried` also the worst and the best that those allow."""
        steps = self._steps
        rows = self._rows
        starts = self._starts[:_MOST_ROWS]
        logged = steps.joined(steps.points[rows], steps.taken[rows])
        basis = Basis(logged, rng, centres)
        weights = episode_weights[self._episode[rows]]
        regress, centre = _regression(basis(logged), weights / weights.sum())
        following = steps.joined(self._next_points[rows], next_chosen[rows])
        first = steps.joined(steps.points[starts], chosen[starts])
        asked = basis(np.concatenate([following, first])) - centre
        asked = np.column_stack([asked, np.ones(len(asked))]).astype(np.float32)

        values = np.zeros((1 if is_untried is None else 3, len(asked)))
        for remaining in range(1, self.horizon + 1):
            targets = steps.rewards[rows] + self._goes_on[rows] * values[:, : len(rows)]
            # Only the differences from the mean go through float32, so an offset costs nothing.
            means = targets.mean(axis=1, keepdims=True)
            differences = (targets - means).astype(np.float32)
            lowest, highest = self._bounds(remaining)
            values = np.clip(means + (differences @ regress) @ asked.T, lowest, highest)
            if is_untried is not None:
                values[1:, is_untried] = [[lowest], [highest]]
        return np.average(values[:, len(rows) :], axis=1, weights=episode_weights[: len(starts)])

    def _bounds(self, steps: int) -> tuple[float, float]:
        """Returns what so many steps can earn, with rewards like the logged ones."""
        low, high, ending_low, ending_high = self._reward_ranges
        return (
            min(steps * low, ending_low + min(0, (steps - 1) * low)),
            max(steps * high, ending_high + max(0, (steps - 1) * high)),
        )

    @functools.cached_property
    def _reward_ranges(self) -> tuple[float, float, float, float]:
        """The least and the most of a step that goes on, and of one that terminates."""
        usual = self._steps.rewards[self._goes_on]
        ending = self._steps.rewards[~self._goes_on]
        return usual.min(), usual.max(), ending.min(initial=np.inf), ending.max(initial=-np.inf)

    @functools.cached_property
    def _asked_points(self) -> np.ndarray:
        first = self._steps.points[self._starts[:_MOST_ROWS]]
        return np.concatenate([self._next_points[self._rows], first])

    @functools.cached_property
    def _neighbours(self) -> np.ndarray:
        return nearest_rows(self._steps.points[self._rows], self._asked_points, _NEIGHBOURS)


def _mean_return(
    rewards: np.ndarray, terminated: np.ndarray, time: np.ndarray, horizon: int
) -> float:
    """Returns what the log earns in `horizon` steps. `time` counts the steps of each episode.

    An episode that was cut short is taken to go on as the others did (Kaplan and Meier, 1958).
    """
    episodes = np.bincount(time)
    mean_rewards = np.bincount(time, rewards) / episodes
    going_on = 1 - np.bincount(time, terminated) / episodes
    reached = np.cumprod(np.append(1, going_on[:-1]))
    return float((reached * mean_rewards)[:horizon].sum())


def _regression(features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix from targets to coefficients and an intercept, and the features' mean."""
    centre = weights @ features
    weighted = (features - centre) * weights[:, None]
    gram = weighted.T @ (features - centre)
    gram += (_RIDGE * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    return np.column_stack([weighted @ np.linalg.inv(gram), weights]).astype(np.float32), centre
