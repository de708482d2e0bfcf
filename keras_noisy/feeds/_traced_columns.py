"""Rearranges the columns of an update within a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_noisy.envs import Spaces
from keras_noisy.replay import Transition, from_columns
from keras_noisy.runtime import Tensors

#: Takes a batch of observations, nested as their space is, and returns another.
ChangeObservations = Callable[[Any], Any]


def flatten_time(steps: tf.Tensor) -> tf.Tensor:
    """Turns `(B, T, ...)` into `(B * T, ...)`."""
    return tf.reshape(steps, (steps.shape[0] * steps.shape[1], *steps.shape[2:]))


def sequences_to_transitions(columns: Tensors, spaces: Spaces) -> Transition:
    """Returns the steps of a replay's sequences as one flat batch."""
    steps = dict(columns)
    for name in spaces.fields[: len(spaces.leaves)]:
        steps[name] = columns[name][:, :-1]
        steps[f"next_{name}"] = tf.gather(columns[name], columns["bootstrap"], batch_dims=1)
    return from_columns({name: flatten_time(x) for name, x in steps.items()}, spaces)


def change_observations(
    columns: Tensors, fields: Sequence[str], spaces: Spaces, change: ChangeObservations
) -> Tensors:
    """Applies `change` to the observations under `fields`, as one batch with no time axis."""
    names = fields[: len(spaces.leaves)]
    rows = [
        tf.reshape(columns[name], (-1, *leaf.space.shape))
        for name, leaf in zip(names, spaces.leaves, strict=True)
    ]
    changed = change(spaces.nest(rows))
    return columns | {
        name: tf.reshape(leaf.pick(changed), columns[name].shape)
        for name, leaf in zip(names, spaces.leaves, strict=True)
    }
