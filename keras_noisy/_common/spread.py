"""The mean and the deviation of data that may hold glitches and sentinels."""

import numpy as np

# This share of a column's distinct values, those farthest from their median, sets no bound.
_FARTHEST_SHARE = 0.05
# A value is wild if it lies this many times as far from that median as all the others.
_WILD = 8.0
# The deviation is large enough to put every value that is not wild within this many of the mean.
_MOST_DEVIATIONS = 5.0


def measure_spread(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the deviation of each column, without its wild values.

    A value is judged among the distinct values. So a sentinel such as -9999 is one stray value
    however often it comes, and a quantity that is nearly always 0 keeps its rare other values.
    """
    rows, width = columns.shape
    each = np.arange(width)
    ordered = np.sort(columns, axis=0)
    is_repeat = np.zeros((rows, width), bool)
    is_repeat[1:] = ordered[1:] == ordered[:-1]
    others = rows - 1 - is_repeat.sum(0)
    distinct = np.sort(np.where(is_repeat, np.inf, ordered), axis=0)
    median = distinct[others // 2, each]
    distances = np.sort(np.abs(distinct - median), axis=0)
    left_out = np.where(others > 1, np.ceil(_FARTHEST_SHARE * others), 0).astype(int)
    reach = distances[others - left_out, each]

    offsets = columns - median
    is_usual = np.abs(offsets) <= _WILD * reach
    mean = offsets.mean(0, where=is_usual)
    deviation = offsets.std(0, where=is_usual)
    farthest = np.abs(offsets - mean).max(0, where=is_usual, initial=0)
    return median + mean, np.maximum(deviation, farthest / _MOST_DEVIATIONS)
