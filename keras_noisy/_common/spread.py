"""The mean and the deviation of data that may hold glitches and sentinels."""

import numpy as np

# However often a value comes, it counts as this share of the rows at most.
_MOST_SHARE = 0.01
# Of the values so counted, this share sets no bound: those that lie farthest from their median.
_FARTHEST_SHARE = 0.05
# A value is wild if it lies this many times as far from that median as all the others.
_WILD = 8.0
# The deviation is large enough to put every value that is not wild within this many of the mean.
_MOST_DEVIATIONS = 5.0


def measure_spread(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the deviation of each column, without its wild values.

    A sentinel such as -9999 is one stray value however often it comes, and a quantity that is
    nearly always 0 keeps its rare other values.
    """
    rows, width = columns.shape
    each = np.arange(width)
    ordered = np.sort(columns, axis=0)
    most = max(1, int(_MOST_SHARE * rows))
    is_surplus = np.zeros((rows, width), bool)
    is_surplus[most:] = ordered[most:] == ordered[:-most]
    last = rows - 1 - is_surplus.sum(0)
    counted = np.sort(np.where(is_surplus, np.inf, ordered), axis=0)
    median = counted[last // 2, each]
    distances = np.sort(np.abs(counted - median), axis=0)
    far = distances[last - (_FARTHEST_SHARE * last).astype(int), each]
    # The farthest of the others may be a sentinel, so the one before it sets the bound.
    reach = distances.max(0, where=distances < far, initial=0)
    nearest = distances.min(0, where=distances > 0, initial=np.inf)
    reach = np.where(reach > 0, reach, nearest)

    offsets = columns - median
    is_usual = np.abs(offsets) <= _WILD * reach
    mean = offsets.mean(0, where=is_usual)
    deviation = offsets.std(0, where=is_usual)
    farthest = np.abs(offsets - mean).max(0, where=is_usual, initial=0)
    return median + mean, np.maximum(deviation, farthest / _MOST_DEVIATIONS)
