"""Splits a rollout into minibatches of a fixed shape.

A set of minibatches is an `index` of rows of the rollout, and the `weight` of each in the loss,
which is 0 for padding. Both have a row for each update.
"""

import math

import numpy as np

from keras_noisy.runtime import Arrays


def repeat_whole(size: int, padded_size: int, updates: int) -> Arrays:
    """Returns minibatches that each hold all `size` rows of a rollout."""
    index = np.arange(padded_size, dtype=np.int32)
    weight = (index < size) / np.float32(size)
    return {"index": np.tile(index, (updates, 1)), "weight": np.tile(weight, (updates, 1))}


def split(
    size: int, length: int, overshoot: int, batch_size: int, epochs: int, rng: np.random.Generator
) -> tuple[Arrays, int]:
    """Returns the minibatches of a rollout of `size` rows, and the most that any could need.

    A full rollout has from `length` to `length + overshoot` rows. Shapes follow from those alone.
    """
    most = math.ceil(length / batch_size)
    width = math.ceil((length + overshoot) / most)
    count = max(math.ceil(min(size, length) / batch_size), math.ceil(size / width))
    # Rows are assigned round-robin, so the minibatch sizes differ by one at most.
    places = np.arange(count * width).reshape(width, count).T
    weight = _equal_weights(places < size)
    orders = np.array([rng.permutation(size) for _ in range(epochs)], np.int32)
    index = orders.take(places, 1, mode="wrap").reshape(-1, width)
    return {"index": index, "weight": np.tile(weight, (epochs, 1))}, most * epochs


def sequences_to_rows(minibatches: Arrays, sequence_length: int, size: int) -> Arrays:
    """Turns minibatches of sequences into minibatches of the rollout's `size` rows."""
    first = minibatches["index"] * sequence_length
    index = first[..., None] + np.arange(sequence_length, dtype=np.int32)
    index = index.reshape(len(first), -1)
    is_real = np.repeat(minibatches["weight"] > 0, sequence_length, 1) & (index < size)
    return {"index": index, "weight": _equal_weights(is_real)}


def _equal_weights(is_real: np.ndarray) -> np.ndarray:
    return (is_real / is_real.sum(1, keepdims=True)).astype(np.float32)
