"""Lets a strategy for one choice explore an action of several entries."""

import copy
from collections.abc import Callable

import numpy as np

from keras_noisy.exploration._strategy import Context


def choose_each_entry(
    choose: Callable[[Context, np.ndarray], np.ndarray], context: Context, actions: np.ndarray
) -> np.ndarray:
    """Calls `choose` as if each entry of each environment's action had an environment of its own.

    Entry `e` of environment `n` has the row `n * entries + e`. A mask hides the padding of the
    entries that have fewer choices.
    """
    choices = np.array(context.choices)
    offsets = np.arange(choices.max())
    is_real = offsets < choices[:, None]
    columns = (choices.cumsum() - choices)[:, None] + offsets * is_real
    rows = copy.copy(context)
    rows.num_envs = actions.size
    rows.action_size = len(offsets)
    rows.observation = [part.repeat(len(choices), axis=0) for part in context.observation]
    legal = (
        np.ones((len(actions), 1, 1), bool) if context.mask is None else context.mask[:, columns]
    )
    rows.mask = (legal & is_real).reshape(actions.size, -1)
    if "values" in context.outputs:
        rows.outputs = {"values": context.outputs["values"][:, columns].reshape(actions.size, -1)}
    return choose(rows, actions.ravel()).reshape(actions.shape)
