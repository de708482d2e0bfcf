"""Measures how well a log covers the actions of its states."""

import numpy as np

from keras_noisy._common.seeds import fixed_rng
from keras_noisy.envs import Spaces
from keras_noisy.replay._dataset import Dataset

# A larger log is judged by a sample, in which each state can only seem rarer than it is.
_MOST_ROWS = 200_000
_MOST_BYTES = 64_000_000


def uncertainty(data: Dataset, spaces: Spaces) -> float:
    """Returns how much of the discrete actions' values the log leaves to guesses, up to 1.

    A row counts 1 if the log never shows some legal action in that row's very state. Otherwise it
    counts 1 / n, where the rarest action is shown n times. The result is the mean over the rows.
    """
    row_bytes = sum(leaf[0].nbytes for leaf in data.log.observations) + spaces.actions.size
    count = min(len(data), _MOST_ROWS, max(1, _MOST_BYTES // row_bytes))
    rows = fixed_rng().choice(len(data), count, replace=False)
    masks = None
    if spaces.mask_in_info and data.action_masks is not None:
        masks = data.action_masks[rows]
    observations = spaces.nest([leaf[rows] for leaf in data.log.observations])
    view = spaces.flatten(observations, masks)
    legal = spaces.actions.size if spaces.mask_key is None else view[-1].sum(1)

    joined = np.concatenate([part.reshape(count, -1).view(np.uint8) for part in view], axis=1)
    _, states = np.unique(joined.view(f"V{joined.shape[1]}").ravel(), return_inverse=True)
    columns = data.log.network_actions(rows).reshape(count, -1) + spaces.actions.starts
    pairs, visits = np.unique(states[:, None] * spaces.actions.size + columns, return_counts=True)
    pair_states = pairs // spaces.actions.size
    fewest = np.full(count, count)
    np.minimum.at(fewest, pair_states, visits)
    is_covered = np.bincount(pair_states)[states] >= legal
    return float(np.mean(np.where(is_covered, 1 / fewest[states], 1.0)))
