"""The steps and batches that pass between a replay and a training loop of the user's own."""

from typing import Any, NamedTuple

import numpy as np

from keras_noisy._common import checks
from keras_noisy.envs import MASK, View
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._transition import Columns, Transition, to_target_columns

#: The stream of the steps that `Replay.add_step` gets.
OWN_LOOP = "own loop"


class Origin(NamedTuple):
    """Where a batch was drawn, and how many rows that replay had stored by then."""

    replay_id: int
    slots: np.ndarray
    written: int


class SampledTransition(Transition):
    """A `Transition` that knows its origin. The origin is no field, since users unpack those."""

    origin: Origin

    def _replace(self, **fields: Any) -> "SampledTransition":  # type: ignore[override]
        changed = SampledTransition(*Transition(*self)._replace(**fields))
        vars(changed).update(vars(self))
        return changed


def drawn_slots(
    batch: Transition, replay_id: int, written: int, capacity: int
) -> np.ndarray | None:
    """Returns the slots that a batch came from, or `None` if this replay did not draw it.

    A slot whose row has been overwritten since is -1.
    """
    origin: Origin | None = getattr(batch, "origin", None)
    if origin is None or origin.replay_id != replay_id or origin.slots.size != len(batch.reward):
        return None
    is_overwritten = (origin.slots - origin.written) % capacity < written - origin.written
    return np.where(is_overwritten, -1, origin.slots)


def read_batch(batch: Transition, setup: Setup) -> Columns:
    """Checks a user's batch, and returns it as rows to store."""
    columns = to_target_columns(batch, setup.spaces)
    for name in (MASK, f"next_{MASK}"):
        if name in columns and name not in setup.columns and not columns[name].all():
            raise ValueError(
                "This agent was built without masks, so its replay would lose those of the batch. "
                "Call `build_for` with an environment that gives a mask, or with the spaces of an "
                f"agent that has `mask_key={MASK!r}`."
            )
    return setup.to_rows(columns)


def as_steps(rows: Columns) -> Columns:
    """Returns rows as the `(time, 1, ...)` steps of one environment."""
    steps = dict(rows)
    discount = steps.pop("discount")
    steps["terminated"] = discount == 0
    steps["truncated"] = np.zeros(len(discount), bool)
    steps["valid"] = np.ones(len(discount), bool)
    return {name: column[:, None] for name, column in steps.items()}


class StepReader:
    """Checks a user's single steps, and that each goes on from the one before."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        # The observation that the next step must start from, within an episode.
        self._expected: View | None = None

    def read(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        action_mask: Any,
        next_action_mask: Any,
    ) -> Columns:
        """Returns the step as columns of shape `(1, 1, ...)`."""
        terminated = checks.flag("terminated", terminated)
        truncated = checks.flag("truncated", truncated)
        if action_mask is None and self._setup.spaces.mask_in_info:
            raise ValueError(
                "This agent learns with masks. Pass `action_mask=`, the one that `act` was given."
            )
        batch = Transition(
            observation=[observation],
            action=[action],
            reward=[reward],
            discount=[float(not terminated)],
            next_observation=[next_observation],
            action_mask=None if action_mask is None else [action_mask],
            next_action_mask=None if next_action_mask is None else [next_action_mask],
        )
        rows = {name: column.copy() for name, column in read_batch(batch, self._setup).items()}
        spaces = self._setup.spaces
        names = spaces.fields[: len(spaces.leaves)]
        self._require_expected([rows[name] for name in names])
        if terminated or truncated:
            self.end_episode()
        else:
            self._expected = [rows[f"next_{name}"] for name in names]
        return as_steps(rows) | {"truncated": np.full((1, 1), truncated)}

    def end_episode(self) -> None:
        self._expected = None

    def _require_expected(self, view: View) -> None:
        if self._expected is not None and not all(map(np.array_equal, view, self._expected)):
            raise ValueError(
                "`observation` is not the `next_observation` of the last step, which ended no "
                "episode. Report `truncated` before a reset, or call `replay.end_episodes()`. For "
                "several environments, use `agent.interact`."
            )
