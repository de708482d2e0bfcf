"""Compares some of an actor's steps with what the clean policy would have done."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_noisy.actions import Actions

#: What a policy's `decide` gave for some steps.
Decided = Mapping[str, np.ndarray]

# Continuous actions that are closer than this count as the same.
_TOLERANCE = 1e-4


class Comparison(NamedTuple):
    """What the noisy layers alone did to a sample of steps.

    Attributes:
        steps: How many steps the sample stands for.
        disagreement: The share of greedy actions that the noise changed.
        gaps: The gaps between the best two legal actions without noise, where there are scores.
        shifts: How far the noise moved each of those gaps, or else each continuous action.
        arguments: The view and any recurrent state of a few of the steps.
    """

    steps: int
    disagreement: float
    gaps: np.ndarray | None
    shifts: np.ndarray | None
    arguments: list[np.ndarray]


def share_that_differs(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the share of rows in which two batches of actions differ in any entry."""
    differences = np.abs(first - second).reshape(len(first), -1)
    return np.count_nonzero(differences.max(axis=1) > _TOLERANCE) / len(first)


def gaps_and_shifts(
    clean: Decided, noisy: Decided, mask: np.ndarray | None, actions: Actions
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Returns those fields of a `Comparison`. Each entry of an action has a gap of its own."""
    if actions.continuous:
        return None, (noisy["action"] - clean["action"]).ravel()
    name = "values" if "values" in clean else "logits"
    if name not in clean or clean[name].shape[1:] != (actions.size,):
        return None, None
    scores = clean[name].astype(np.float64)
    if mask is not None:
        scores[~mask] = -np.inf
    gaps = []
    shifts = []
    for start, count in zip(actions.starts.tolist(), actions.choices, strict=True):
        entry = slice(start, start + count)
        gap, noisy_gap = _gaps_of_best_two(scores[:, entry], noisy[name][:, entry])
        gaps.append(gap)
        shifts.append(noisy_gap - gap)
    return np.concatenate(gaps), np.concatenate(shifts)


def _gaps_of_best_two(clean: np.ndarray, noisy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both gaps between the best two clean scores, for the rows that have a choice."""
    rows = np.arange(len(clean))
    best = clean.argmax(axis=1)
    others = clean.copy()
    others[rows, best] = -np.inf
    second = others.argmax(axis=1)
    has_choice = others[rows, second] > -np.inf
    rows = rows[has_choice]
    best = best[has_choice]
    second = second[has_choice]
    noisy_gap = noisy[rows, best].astype(np.float64) - noisy[rows, second].astype(np.float64)
    return clean[rows, best] - clean[rows, second], noisy_gap
