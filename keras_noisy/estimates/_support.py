"""Says where a log has tried an action, in states that are alike but need not be equal."""

import numpy as np

from keras_noisy._common.seeds import fixed_rng
from keras_noisy.actions import Actions
from keras_noisy.envs import Spaces
from keras_noisy.estimates._points import ObservationPoints, squared_distances
from keras_noisy.replay import Dataset

# Amounts agree if they lie this close, in the root mean square, where each range is [-1, 1].
_NEAR = 0.2
_EDGE_SHARE = 0.01
# A state that the log has so many times is known, however rare it is.
_EDGE_NEIGHBOURS = 5
# A squared distance below this is rounding.
_SAME_STATE = 1e-6
_DISTANCES_AT_ONCE = 4_000_000
# A larger log is judged by a sample of its rows.
_MOST_QUERIES = 1000
_NEIGHBOURS_FOR_EACH_ACTION = 20


def agree(actions: Actions, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns where flat actions have the same choices and like amounts. They may broadcast."""
    entries = len(actions.choices)
    gaps = first - second
    is_near = np.square(gaps[..., entries:]).sum(-1) <= _NEAR**2 * (gaps.shape[-1] - entries)
    return is_near & ~gaps[..., :entries].any(-1)


def nearest_rows(points: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    """Returns `(len(queries), count)` indices into `points`, in no order."""
    count = min(count, len(points))
    step = 1 + _DISTANCES_AT_ONCE // len(points)
    # Equal states are common. A little noise has them drawn from all over the log.
    jitter = fixed_rng().random(len(points), np.float32) * 1e-3
    pieces = []
    for start in range(0, len(queries), step):
        distances = squared_distances(queries[start : start + step], points) + jitter
        pieces.append(np.argpartition(distances, count - 1, axis=1)[:, :count].astype(np.int32))
    return np.concatenate(pieces)


def is_tried(
    actions: Actions, logged: np.ndarray, neighbours: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Returns for each row whether any of its neighbours has an action like the one `wanted`."""
    step = 1 + _DISTANCES_AT_ONCE // (neighbours.shape[1] * logged.shape[1])
    pieces = [
        agree(actions, logged[neighbours[start : start + step]], wanted[start : start + step, None])
        for start in range(0, len(wanted), step)
    ]
    return np.concatenate([piece.any(axis=1) for piece in pieces])


def is_at_edge(points: np.ndarray, neighbours: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns which queries lie where the log is thinnest. From there a policy may leave it."""
    distances = [np.square(points[column] - queries).sum(axis=1) for column in neighbours.T]
    reach = np.sort(distances, axis=0)[:_EDGE_NEIGHBOURS].mean(axis=0)
    return reach > np.quantile(reach, 1 - _EDGE_SHARE) + _SAME_STATE


def uncertainty_nearby(data: Dataset, spaces: Spaces) -> float:
    """As `replay.uncertainty`, where each row's nearest states stand for its very state."""
    actions = spaces.actions
    view = data.log.view(spaces)
    points = ObservationPoints(spaces, view)(view)
    rows = np.arange(0, len(data), 1 + len(data) // _MOST_QUERIES)
    count = _NEIGHBOURS_FOR_EACH_ACTION * max(actions.choices)
    columns = data.log.network_actions(slice(None)).reshape(len(data), -1) + actions.starts
    visits = np.array(
        [
            np.bincount(columns[own].ravel(), minlength=actions.size)
            for own in nearest_rows(points, points[rows], count)
        ]
    )
    if spaces.mask_key is not None:
        visits = np.where(view[-1][rows], visits, count)
    return float(np.mean(1 / np.maximum(visits.min(axis=1), 1)))
