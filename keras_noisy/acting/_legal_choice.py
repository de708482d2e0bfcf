"""Keeps an exported policy's discrete actions within their mask."""

from typing import Any

import numpy as np
from keras import ops

from keras_noisy.actions import Actions

Tensor = Any


def scores_in(decided: dict[str, Tensor], actions: Actions) -> Tensor | None:
    """Returns the `(B, A)` Q-values or logits among the results of `decide`, if it shows them."""
    scores = decided.get("values", decided.get("logits"))
    if scores is None or tuple(scores.shape[1:]) != (actions.size,):
        return None
    return scores


def by_entry(values: Tensor, actions: Actions) -> Tensor:
    """Gives `(B, A)` values a row for each entry of the action. Short rows repeat their last."""
    if len(actions.choices) == 1:
        return ops.expand_dims(values, 1)
    offsets = np.minimum(np.arange(max(actions.choices)), np.c_[actions.choices] - 1)
    columns = (actions.starts[:, None] + offsets).astype(np.int32)
    return ops.take(values, columns, axis=1)


def best_legal(scores: Tensor, mask: Tensor, actions: Actions) -> Tensor:
    """Returns the legal action with the highest score, and uses no number beyond the scores.

    The huge constant of `mask_illegal` would round all scores to the same 8-bit integer.
    """
    scores = by_entry(scores, actions)
    is_legal = _mask_by_entry(mask, actions)
    scores = ops.where(is_legal, scores, ops.min(scores, axis=2, keepdims=True))
    is_highest = ops.equal(scores, ops.max(scores, axis=2, keepdims=True))
    best = ops.argmax(ops.cast(ops.logical_and(is_highest, is_legal), "int32"), axis=2)
    return ops.reshape(best, (-1, *actions.shape))


def is_allowed(action: Tensor, mask: Tensor, actions: Actions) -> Tensor:
    """Returns for each row whether the mask allows every entry of the action."""
    entries = ops.reshape(ops.cast(actions.chosen(action), "int32"), (-1, len(actions.choices), 1))
    is_chosen = ops.equal(entries, np.arange(max(actions.choices), dtype=np.int32)[None, None])
    is_legal_choice = ops.logical_and(is_chosen, _mask_by_entry(mask, actions))
    return ops.all(ops.any(is_legal_choice, axis=2), axis=1)


def _mask_by_entry(mask: Tensor, actions: Actions) -> Tensor:
    # Not every runtime can gather booleans.
    return ops.greater(by_entry(ops.cast(mask, "int32"), actions), 0)
