"""Recovers single steps from the rows of a replay, which may each sum several rewards."""

import numpy as np

from keras_noisy.replay._n_step import PROBABILITY, STEP_COLUMNS
from keras_noisy.replay._replay import Replay
from keras_noisy.replay._transition import Columns
from keras_noisy.replay._uniform import Uniform


def noted_rows(replay: Replay) -> Columns:
    """Returns a replay's rows with their `STEP_COLUMNS`, which only a `Uniform` knows."""
    unknown = {name: np.zeros(len(replay), dtype) for name, dtype in STEP_COLUMNS.items()}
    unknown[PROBABILITY] = np.zeros(len(replay), np.float32)
    if not isinstance(replay, Uniform):
        return replay.take(np.arange(len(replay))) | unknown
    storage = replay.storage
    slots = np.arange(storage.oldest, storage.written) % storage.capacity
    notes = {name: column[slots] for name, column in storage.notes.items()}
    return storage.take(slots, replay.setup.columns) | unknown | notes


def single_steps(rows: Columns, gamma: float) -> Columns:
    """Takes rows with their `STEP_COLUMNS`, oldest first, and groups them by environment.

    A row that spans several steps becomes its first step, whose next observation is that of the
    environment's next row. It is left out if that row is not among them. A row of unknown span
    stays as it is.
    """
    order = np.argsort(rows["source"], kind="stable")
    is_summed = rows["steps"][order] > 1
    source = rows["source"][order]
    has_successor = np.append(source[1:] == source[:-1], False)
    kept = has_successor | ~is_summed
    successors = np.roll(order, -1)[kept & is_summed]
    is_summed = is_summed[kept]
    steps = {name: column[order[kept]] for name, column in rows.items()}
    steps["reward"][is_summed] = steps["first_reward"][is_summed]
    steps["discount"][is_summed] = gamma
    steps["steps"][is_summed] = 1
    for name in steps:
        if name.startswith("next_"):
            steps[name][is_summed] = rows[name.removeprefix("next_")][successors]
    return steps
