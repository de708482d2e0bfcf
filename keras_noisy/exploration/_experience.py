"""The steps that a strategy may observe."""

import functools
from collections.abc import Mapping

import numpy as np

from keras_noisy.envs import MASK, Spaces

#: `include_replay=False` leaves this key out of a strategy's state.
FROM_STEPS = "from_steps"


class Experience:
    """Steps that the agent has taken in training, a row for each, in the environment's units.

    A strategy gets copies, which it may keep. The observations are gathered only if it reads them.

    Attributes:
        action: As in `Strategy.choose`. It is what the agent chose, even if a user's loop took
            another action in its place.
        reward, terminated: What the environment returned.
    """

    def __init__(self, columns: Mapping[str, np.ndarray], spaces: Spaces) -> None:
        self._columns = columns
        self._spaces = spaces
        self.action = self._rows("action")
        self.reward = self._rows("reward").astype(np.float64)
        self.terminated = self._rows("terminated")

    @functools.cached_property
    def observation(self) -> list[np.ndarray]:
        """As `Context.observation`."""
        return [self._rows(name) for name in self._spaces.fields]

    @functools.cached_property
    def next_observation(self) -> list[np.ndarray]:
        """The observations that the steps led to."""
        return [self._rows(name) for name in self._spaces.next_fields]

    @property
    def mask(self) -> np.ndarray | None:
        """The actions that were legal, if the environment says."""
        return self._rows(MASK) if MASK in self._columns else None

    @property
    def next_mask(self) -> np.ndarray | None:
        """The actions that were legal after the steps."""
        return self._rows(f"next_{MASK}") if MASK in self._columns else None

    def _rows(self, name: str) -> np.ndarray:
        return self._columns[name][self._columns["valid"]]
