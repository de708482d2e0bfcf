"""Judges whether an export's actions are those of `act`.

A difference is measured as a share of a range. For a `Box` that is the action's own range. For a
discrete action it is the Q-value or logit given up, over the usual gap between the best legal
action and the worst. So a near tie, which rounding may break either way, hardly counts.
"""

from typing import NamedTuple

import numpy as np

from keras_noisy.acting._validity import integer_range
from keras_noisy.envs import Actions

#: The share of its range by which any one result may differ. A GPU rounds products to about 0.1%.
MOST_DIFFERENCE = 0.005
#: The same for the mean over all results, which is what counts where precision was given up.
MOST_MEAN_DIFFERENCE = 0.02


class Reference(NamedTuple):
    """What `act` does on a batch.

    Attributes:
        actions: In the environment's units.
        scores: The `(B, A)` Q-values or logits behind discrete actions, if the agent shows them.
        masks: Booleans `(B, A)`, if the agent has masks.
        rounding: The relative error that the agent's own arithmetic leaves in a score.
    """

    actions: np.ndarray
    scores: np.ndarray | None
    masks: np.ndarray | None
    rounding: float


def action_fault(
    found: np.ndarray, reference: Reference, actions: Actions, is_lossy: bool
) -> str | None:
    """Returns what is wrong with the actions that an export gave, or `None`."""
    if found.shape != reference.actions.shape:
        return f"its actions have shape {found.shape}, and not {reference.actions.shape}"
    if actions.continuous:
        is_allowed = (found >= actions.space.low) & (found <= actions.space.high)
    else:
        low, high = integer_range(actions.space)
        is_allowed = (found >= low) & (found <= high)
    if not is_allowed.all():
        return f"it gave the action {found[~is_allowed][0]}, which is not in {actions.space}"

    if actions.continuous:
        differences = _box_differences(found, reference.actions, actions)
    else:
        chosen = _columns(found, actions)
        if reference.masks is not None and not np.take_along_axis(reference.masks, chosen, 1).all():
            return "it chose an action that the mask forbids"
        differences = _choice_differences(chosen, reference, actions)
        # With no scores to tell a near tie by, a few other choices have to be allowed.
        is_lossy = is_lossy or reference.scores is None
    if (fault := excess(differences, is_lossy)) is None:
        return None
    row = differences.max(axis=1).argmax()
    return (
        f"its actions differ from those of `act` {fault}. In one state it gave {found[row]}, and "
        f"`act` gave {reference.actions[row]}"
    )


def excess(differences: np.ndarray, is_lossy: bool) -> str | None:
    """Says by how much the differences are too large, or returns `None`."""
    size = differences.mean() if is_lossy else differences.max()
    limit = MOST_MEAN_DIFFERENCE if is_lossy else MOST_DIFFERENCE
    if size <= limit:
        return None
    how = "on average" if is_lossy else "at worst"
    return f"by {size:.1%} of their range {how}, and the limit is {limit:.1%}"


def _box_differences(found: np.ndarray, wanted: np.ndarray, actions: Actions) -> np.ndarray:
    found = found.reshape(len(found), -1)
    wanted = wanted.reshape(len(wanted), -1)
    is_bounded = np.isfinite(actions.low) & np.isfinite(actions.high)
    halves = np.where(is_bounded, actions.scale, np.maximum(1, np.abs(wanted).max(axis=0)))
    # The space's own dtype may have no value between the two.
    gaps = np.abs(found.astype(np.float64) - wanted) - np.spacing(np.abs(wanted))
    return _share(gaps, 2 * halves.astype(np.float64))


def _choice_differences(chosen: np.ndarray, reference: Reference, actions: Actions) -> np.ndarray:
    wanted = _columns(reference.actions, actions)
    if reference.scores is None:
        return (chosen != wanted).astype(np.float64)
    scores = reference.scores.astype(np.float64)
    is_legal = np.isfinite(scores)  # A network may do its own masking.
    if reference.masks is not None:
        is_legal &= reference.masks
    best = np.maximum.reduceat(np.where(is_legal, scores, -np.inf), actions.starts, axis=1)
    worst = np.minimum.reduceat(np.where(is_legal, scores, np.inf), actions.starts, axis=1)
    spreads = best - worst
    usual_spread = spreads.sum(axis=0) / np.maximum(1, np.count_nonzero(spreads, axis=0))
    gaps = np.abs(np.take_along_axis(scores, wanted, 1) - np.take_along_axis(scores, chosen, 1))
    return _share(gaps - reference.rounding * np.abs(best), usual_spread)


def _columns(taken: np.ndarray, actions: Actions) -> np.ndarray:
    """Returns where in a mask each entry of each action lies."""
    return (taken.reshape(len(taken), -1) - actions.offset).astype(np.int64) + actions.starts


def _share(gaps: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    return np.maximum(gaps, 0) / np.where(ranges > 0, ranges, 1)
