"""What an agent tells its replay."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_noisy.envs import Spaces
from keras_noisy.replay._transition import Columns


class ColumnSpec(NamedTuple):
    """The shape and the dtype of one row of a column."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """What a replay knows of its agent. The agent makes it, and passes it to `Replay.open`.

    Attributes:
        spaces: Has the Gymnasium spaces `observation_space` and `actions.space`.
        rng: Draw from this generator alone, so that a run repeats and resumes exactly.
        gamma: The discount of one step.
        n_step: The most rewards that a target sums.
        sequence_length: The steps that a recurrent agent learns from at once, or else `None`.
        burn_in: The steps before those, which only warm a recurrent state up.
        may_grow: Whether the agent chose the capacity, so that a data set may raise it.
        on_user_steps: Tells the agent of the steps that `Replay.add` and `Replay.add_step` get.
        on_made_up_steps: Shows the agent's statistics an episode of the replay's own making.
    """

    spaces: Spaces
    rng: np.random.Generator
    gamma: float
    n_step: int = 1
    sequence_length: int | None = None
    burn_in: int = 0
    may_grow: bool = False
    on_user_steps: Callable[[Columns], None] = lambda steps: None
    on_made_up_steps: Callable[[Columns], None] = lambda steps: None

    @functools.cached_property
    def columns(self) -> dict[str, ColumnSpec]:
        """The `(shape, dtype)` of one row of each column that a replay stores."""
        return column_specs(self.spaces)

    def column_of(self, *keys: str | int) -> str:
        """Returns the name of the column of `observation[key][key]...`.

        The same part of the next observation has that name with `next_` in front.
        """
        paths = [leaf.path for leaf in self.spaces.leaves]
        if keys not in paths:
            raise ValueError(
                f"The observation has no array under the keys {keys}. Its arrays are under {paths}."
            )
        return self.spaces.fields[paths.index(keys)]

    def to_rows(self, columns: Columns) -> Columns:
        """Returns just the columns that a replay stores, each in its dtype."""
        return {name: np.asarray(columns[name], spec.dtype) for name, spec in self.columns.items()}


def column_specs(spaces: Spaces) -> dict[str, ColumnSpec]:
    specs = {
        "action": ColumnSpec(spaces.actions.shape, spaces.actions.dtype),
        "reward": ColumnSpec((), np.dtype(np.float32)),
        "discount": ColumnSpec((), np.dtype(np.float32)),
    }
    for name, (shape, dtype) in zip(spaces.fields, spaces.specs, strict=True):
        specs[name] = ColumnSpec(shape, dtype)
        specs[f"next_{name}"] = ColumnSpec(shape, dtype)
    return specs
