"""Recovers single steps from the rows of a replay, which may each sum several rewards."""

import numpy as np

from keras_noisy.replay._transition import Columns

#: What a replay keeps beside each row to undo its sum. No loss sees these columns.
STEP_COLUMNS = {
    # How many steps the row spans, or 0 if that is not known, as in a file from before 0.3.
    "steps": np.dtype(np.int32),
    # The reward of its first step.
    "first_reward": np.dtype(np.float32),
    # Rows with the same number above 0 are consecutive steps of one environment.
    "source": np.dtype(np.int32),
}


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
