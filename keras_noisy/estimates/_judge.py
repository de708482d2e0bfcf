"""Picks the estimator for a log, and asks a policy what it would have done there."""

from typing import Any

import numpy as np

from keras_noisy.acting import Policy, require_defined
from keras_noisy.envs import Spaces, View
from keras_noisy.estimates._estimate import Estimate, Steps
from keras_noisy.estimates._fitted_q import FittedQ
from keras_noisy.estimates._one_step import DoublyRobust
from keras_noisy.estimates._points import ObservationPoints
from keras_noisy.replay import Dataset

_FEWEST_ROWS = 30
_FEWEST_EPISODES = 5
_LONGEST_HORIZON = 2000
# A log with too few or too long episodes is cut into at least so many stretches.
_STRETCHES = 30
_LONGEST_STRETCH = 200
# The row after a gap passes for a start. So few of those hardly move an estimate.
_MOST_GAPS_PER_START = 0.02


class Judge:
    """Estimates the undiscounted return of greedy policies from one log.

    Args:
        data: The log.
        spaces: Those of the policies.
        horizon: The steps that a return sums. `None` follows from the log.
    """

    def __init__(self, data: Dataset, spaces: Spaces, horizon: int | None = None) -> None:
        log = data.log
        if len(data) < _FEWEST_ROWS:
            raise ValueError(
                f"An estimate needs at least {_FEWEST_ROWS} logged steps. Received: {len(data)}"
            )
        log.require_targets(spaces)
        self._data = data
        self._spaces = spaces
        self._view = log.view(spaces)
        self._next_view = log.next_view(spaces)
        self._is_one_step = bool(data.terminations.all())
        self._starts = np.flatnonzero(np.roll(log.stretch_ends, 1))
        self._horizon = horizon
        if not self._is_one_step:
            self._require_episodes()
        self._estimator: DoublyRobust | FittedQ | None = None

    def report(self, policy: Policy) -> dict[str, Any]:
        """Returns what `Agent.evaluate_offline` does."""
        estimate = self._estimate(policy, with_interval=True)
        assert self._estimator is not None
        return {
            "episode_return": estimate.value,
            "low": estimate.low,
            "high": estimate.high,
            "logged_return": self._estimator.logged_return,
            "method": self._estimator.method,
            "horizon": self._estimator.horizon,
            "coverage": estimate.coverage,
        }

    def score(self, policy: Policy) -> dict[str, float]:
        """Returns the estimate alone, which takes less time."""
        return {"episode_return": self._estimate(policy, with_interval=False).value}

    def _require_episodes(self) -> None:
        data = self._data
        is_unexplained = data.log.stretch_ends & ~(data.terminations | data.truncations)
        if is_unexplained.mean() > 0.5:
            raise ValueError(
                "Most rows of this log are not followed by their next step, so it does not show "
                "where episodes start, and a return is counted from there. Give the rows in time "
                "order, and use `data.split` to hold some out. If each row is a whole episode, "
                "pass `terminations=True`."
            )
        if (data.terminations | data.truncations).any():
            self._refuse_gaps(is_unexplained)

    def _refuse_gaps(self, is_unexplained: np.ndarray) -> None:
        """An end that has no mark is a gap, unless it is the last or may be a time limit."""
        lengths = np.diff(self._starts, append=len(self._data))
        ends = self._starts[1:] - 1
        gaps = ends[is_unexplained[ends] & (lengths[:-1] < lengths.max())]
        if len(gaps) > _MOST_GAPS_PER_START * len(self._starts):
            raise ValueError(
                f"Row {gaps[0]} ends no episode, and is not followed by its next step. This log "
                f"has {len(gaps):,} such gaps, so it does not show where episodes start, and a "
                "return is counted from there. Remove repeated rows, and leave out whole episodes "
                "in place of single rows. If an episode was cut short at such a row, mark it in "
                "`truncations`."
            )

    def _estimate(self, policy: Policy, with_interval: bool) -> Estimate:
        if policy.recurrent and not self._is_one_step:
            chosen, next_chosen, memories = self._follow_episodes(policy)
            # What such a policy does next depends on its memory, which so is part of the state.
            self._estimator = self._make_estimator(memories)
            assert isinstance(self._estimator, FittedQ)
            return self._estimator.estimate(chosen, next_chosen, with_interval)
        self._estimator = self._estimator or self._make_estimator(memories=None)
        chosen = _greedy(policy, self._view)
        if isinstance(self._estimator, DoublyRobust):
            return self._estimator.estimate(chosen, with_interval)
        return self._estimator.estimate(chosen, _greedy(policy, self._next_view), with_interval)

    def _make_estimator(self, memories: np.ndarray | None) -> DoublyRobust | FittedQ:
        data = self._data
        to_points = ObservationPoints(self._spaces, self._view)
        points = to_points(self._view)
        taken = data.log.network_actions(slice(None)).reshape(len(data), -1)
        steps = Steps(self._spaces.actions, points, taken, data.rewards.astype(np.float64))
        if self._is_one_step:
            return DoublyRobust(steps, data.action_probabilities)
        next_points = to_points(self._next_view)
        if memories is not None:
            # All of the memory counts as much as all of the observation.
            memories *= np.sqrt(points.var(0).sum() / (memories[1].var(0).sum() or 1))
            steps = steps._replace(points=np.concatenate([points, memories[0]], axis=1))
            next_points = np.concatenate([next_points, memories[1]], axis=1)
        starts, horizon = self._episodes()
        return FittedQ(steps, next_points, data.terminations, starts, horizon)

    def _episodes(self) -> tuple[np.ndarray, int]:
        """Returns the first row of each episode, and the horizon."""
        rows = len(self._data)
        starts = self._starts
        lengths = np.diff(starts, append=rows)
        if len(starts) >= _FEWEST_EPISODES and (self._horizon or lengths.max() <= _LONGEST_HORIZON):
            return starts, self._horizon or int(lengths.max())
        horizon = self._horizon or min(_LONGEST_STRETCH, max(2, rows // _STRETCHES))
        time = np.arange(rows) - starts.repeat(lengths)
        starts = np.flatnonzero(time % horizon == 0)
        if len(starts) < _FEWEST_EPISODES:
            raise ValueError(
                f"An estimate needs at least {_FEWEST_EPISODES} episodes, and this log has "
                f"{len(starts)} of {horizon} steps. Log more, or pass a shorter `horizon`."
            )
        return starts, horizon

    def _follow_episodes(self, policy: Policy) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a recurrent policy's actions at each row and after it, and its states there."""
        rows = len(self._data)
        memories = np.zeros((2, rows, policy.network.state_size), np.float32)
        chosen = []
        for row in range(rows):
            if row and not self._data.log.stretch_ends[row - 1]:
                memories[0, row] = memories[1, row - 1]
            arguments = [part[row : row + 1] for part in (*self._view, memories[0])]
            action, memories[1, row] = policy.step(arguments)
            chosen.append(action.reshape(1, -1))
        next_chosen = policy.decide_on([*self._next_view, memories[1]])["action"]
        return np.concatenate(chosen), next_chosen.reshape(rows, -1), memories


def _greedy(policy: Policy, view: View) -> np.ndarray:
    if policy.recurrent:
        view = [*view, np.zeros((len(view[0]), policy.network.state_size), np.float32)]
    decided = policy.decide_on(view)
    require_defined(list(decided.values()))
    return policy.spaces.actions.clip(decided["action"]).reshape(len(view[0]), -1)
