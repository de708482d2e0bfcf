"""Notices when a task goes on in other units, so that the steps before would only mislead."""

from typing import Any, NamedTuple

import numpy as np

# A window has at least this many steps. It also spans a few episodes of each environment, or
# else is long, so that a phase of an episode is not taken for a stage.
_FEWEST_STEPS = 500
_FEWEST_EPISODES = 5
_LONG = 5
# Sizes must differ by this factor, or ranges lie apart by this many times their width.
_FACTOR = 32.0
_GAP = 8.0
# In a new stage, an entry whose size has changed by this factor is in other units too. Entries
# whose factors agree within the next one have changed in the same way.
_OTHER_UNITS = 4.0
_SAME_UNITS = 2.0
_DECIMAL_SLACK = 0.15
# A column with fewer values than this that are not 0, or that differ, shows no units.
_FEWEST_VALUES = 8
# After a change that goes back on the one before, windows are this many times as long. Phases that
# alternate then soon fall into one window, and count as one stage.
_BACK_OFF = 4


class _Summary(NamedTuple):
    """Describes each column of a window, without its two most extreme values at either end.

    Attributes:
        typical, largest: Sizes of the values that are not 0, or NaN if those are too few.
        low, high: The range, or NaN if too few values differ.
    """

    typical: np.ndarray
    largest: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Change(NamedTuple):
    """What has other units in a new stage. An entry is now `old * factor + shift`."""

    of_rewards: bool
    of_observations: bool
    factor: np.ndarray
    shift: np.ndarray


class Stages:
    """Compares each window of steps with the last but one, since a change may lie within the last.

    Learning moves the data gradually, and a change of units moves all of it at once.
    """

    def __init__(self) -> None:
        self._patience = 1
        self._summaries: list[_Summary] = []
        self._has_waited = False
        # For each column, whether the last change made it larger, smaller or neither.
        self._directions = np.zeros(1)

    def is_full(self, steps: int, episodes: int, envs: int) -> bool:
        """Whether a window of this length can be judged."""
        fewest = _FEWEST_STEPS * self._patience
        has_episodes = episodes >= max(_FEWEST_EPISODES, envs)
        return steps >= fewest and (has_episodes or steps >= _LONG * fewest * envs)

    def start_from(self, observations: np.ndarray, rewards: np.ndarray) -> None:
        """Takes the columns of a data set as the stage that later steps are compared with."""
        self._summaries = [_summarize(observations, rewards)]

    def change_in(self, observations: np.ndarray, rewards: np.ndarray) -> Change | None:
        """Takes the columns of a full window, and returns the change if a new stage has begun."""

        def summarize(start: float, end: float) -> _Summary:
            rows = slice(int(start * len(rewards)), int(end * len(rewards)))
            return _summarize(observations[rows], rewards[rows])

        # A change in the first fifth leaves the rest in one stage.
        summary = summarize(0.2, 1)
        earlier = self._summaries[0] if self._summaries else summary
        differs = _differ(earlier, summary)
        if differs.any() and not self._has_waited:
            self._has_waited = bool(_differ(summarize(0.1, 0.2), summarize(0.9, 1)).any())
            if self._has_waited:  # The change lies within this window, and the next will show it.
                return None
        self._has_waited = False
        if not differs.any():
            self._summaries = [*self._summaries[-1:], summary]
            return None
        directions = differs * np.sign(np.nan_to_num(summary.typical - earlier.typical))
        if (directions * self._directions).sum() < 0:
            self._patience *= _BACK_OFF
        self._directions = directions
        self._summaries = [summary]
        factor, shift = _conversion(earlier, summary)
        return Change(bool(differs[-1]), bool(differs[:-1].any()), factor[:-1], shift[:-1])

    def get_state(self) -> dict[str, Any]:
        return {
            "patience": self._patience,
            "summaries": [np.stack(summary) for summary in self._summaries],
            "has_waited": self._has_waited,
            "directions": self._directions,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._patience = state["patience"]
        self._summaries = [_Summary(*np.array(summary)) for summary in state["summaries"]]
        self._has_waited = state["has_waited"]
        self._directions = np.array(state["directions"])


def _summarize(observations: np.ndarray, rewards: np.ndarray) -> _Summary:
    ordered = np.sort(np.column_stack([observations, rewards]).astype(np.float64), axis=0)
    is_repeat = np.diff(ordered, axis=0, prepend=np.nan) == 0
    varies = (~is_repeat).sum(0) >= _FEWEST_VALUES
    # A stuck sensor or a sentinel repeats one value, which says nothing about units. Rewards often
    # have few values, so each of them counts.
    is_repeat[:, observations.shape[1] :] = False
    sizes = np.sort(np.where(is_repeat, 0, np.abs(ordered)), axis=0)
    count = np.count_nonzero(sizes, axis=0)
    typical = sizes[-1 - count // 2, np.arange(len(count))]
    shows_units = count >= _FEWEST_VALUES
    return _Summary(
        typical=np.where(shows_units, typical, np.nan),
        largest=np.where(shows_units, sizes[-3], np.nan),
        low=np.where(varies, ordered[2], np.nan),
        high=np.where(varies, ordered[-3], np.nan),
    )


def _differ(first: _Summary, second: _Summary) -> np.ndarray:
    gap = np.maximum(first.low - second.high, second.low - first.high)
    width = np.maximum(first.high - first.low, second.high - second.low)
    is_apart = gap > _GAP * width
    return is_apart | _dwarfs(first, second) | _dwarfs(second, first)


def _dwarfs(large: _Summary, small: _Summary) -> np.ndarray:
    is_larger = (large.typical > _FACTOR * small.typical) & (
        large.largest > _FACTOR * small.largest
    )
    return is_larger & (large.typical > small.largest)


def _conversion(old: _Summary, new: _Summary) -> tuple[np.ndarray, np.ndarray]:
    """Returns the factor and the shift of each column.

    The new window comes from an agent that was blind, so an entry that it controls lies elsewhere
    than it did. Entries that changed alike share the median of their changes, which is truer.
    """
    old_width = old.high - old.low
    new_width = new.high - new.low
    shift = np.nan_to_num((new.low + new.high - old.low - old.high) / 2)
    power = np.log2(np.nan_to_num(new.typical / old.typical, nan=1))
    keeps_width = np.maximum(old_width, new_width) < _FACTOR * np.minimum(old_width, new_width)
    is_shifted = keeps_width & (np.abs(shift) > _GAP * np.maximum(old_width, new_width))
    is_scaled = ~is_shifted & (np.abs(power) > np.log2(_OTHER_UNITS))
    shift = _pooled(shift, is_shifted, tolerance=np.maximum(old_width, new_width))
    power = _pooled(power, is_scaled, tolerance=np.full(len(power), np.log2(_SAME_UNITS)))
    # Most units differ by a power of ten, and a window measures the factor only roughly.
    decimal = 10 ** np.round(power * np.log10(2))
    return np.where(np.abs(2**power / decimal - 1) < _DECIMAL_SLACK, decimal, 2**power), shift


def _pooled(changes: np.ndarray, is_changed: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    pooled = np.zeros(len(changes))
    for column in np.flatnonzero(is_changed):
        is_alike = is_changed & (np.abs(changes - changes[column]) <= tolerance[column])
        pooled[column] = np.median(changes[is_alike])
    return pooled
