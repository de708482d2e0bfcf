"""Judges whether an export's actions are those of `act`.

A difference is measured as a share of a range. For a `Box` that is the action's own range. For a
discrete action it is the Q-value or logit given up, over the usual gap between the best legal
action and the worst. So a near tie, which rounding may break either way, hardly counts.
"""

from typing import Any

import numpy as np

from keras_noisy.actions import Actions, Reference

#: The share of its range by which any one result may differ. A GPU rounds products to about 0.1%.
MOST_DIFFERENCE = 0.005
#: The same for the mean over all results, which is what counts where precision was given up.
MOST_MEAN_DIFFERENCE = 0.02


def action_fault(found: Any, reference: Reference, actions: Actions, is_lossy: bool) -> str | None:
    """Returns what is wrong with the actions that an export gave, or `None`."""
    for (_, kind), own, wanted in zip(
        actions.parts, actions.split(found), actions.split(reference.actions), strict=True
    ):
        if own.shape != wanted.shape:
            return f"its actions have shape {own.shape}, and not {wanted.shape}"
        is_allowed = kind.contains(own)
        if not is_allowed.all():
            return f"it gave the action {own[~is_allowed][0]}, which is not in {kind.space}"

    masks = reference.masks
    if masks is not None and not actions.are_legal(actions.from_env(found), masks).all():
        return "it chose an action that the mask forbids"
    differences = actions.differences(found, reference)
    # With no scores to tell a near tie by, a few other choices have to be allowed.
    if actions.choices and reference.scores is None:
        is_lossy = True
    fault = excess(differences, is_lossy)
    if fault is None:
        return None
    row = differences.max(axis=1).argmax()
    own, wanted = (
        actions.nest([part[row] for part in actions.split(each)])
        for each in (found, reference.actions)
    )
    return (
        f"its actions differ from those of `act` {fault}. In one state it gave {own}, and "
        f"`act` gave {wanted}"
    )


def excess(differences: np.ndarray, is_lossy: bool) -> str | None:
    """Says by how much the differences are too large, or returns `None`."""
    if is_lossy:
        size = differences.mean()
        limit = MOST_MEAN_DIFFERENCE
        how = "on average"
    else:
        size = differences.max()
        limit = MOST_DIFFERENCE
        how = "at worst"
    if size <= limit:
        return None
    return f"by {size:.1%} of their range {how}, and the limit is {limit:.1%}"
