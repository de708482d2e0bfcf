"""The base of feeds."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_noisy.acting import Experience
from keras_noisy.envs import View
from keras_noisy.feeds._traced_columns import ChangeObservations
from keras_noisy.learning import Burst, Minibatch, Step
from keras_noisy.runtime import Arrays, Tensors

#: How many steps lie between two probes of the policy by a strategy.
PROBE_STEPS = 50
#: The states of one such probe.
PROBE_ROWS = 64
#: The most rows that `seen_states` returns.
SEEN_ROWS = 256


class Feed:
    """Takes experience, and hands out the bursts of updates that it makes due.

    Attributes:
        burst_length: The most updates in a burst.
        prioritized: Whether `feedback` wants a "priority".
        may_lag: Whether its bursts may run while the policy from before them goes on collecting.
        shares_steps: Whether the steps are a burst's shared data, and its rows only index them.
    """

    burst_length: int
    prioritized = False
    may_lag = False
    shares_steps = False

    def set_burst_length(self, chosen: int | str, drawn_bytes: int) -> None:
        """Takes `steps_per_execution`, and the size of one update's random draws."""

    def meet_environment(self, find_method: Callable[[str], Any]) -> None:
        """As `Replay.meet_environment`."""

    def steps_until_due(self) -> int:
        """Returns how many steps to collect before `bursts` has work."""
        raise NotImplementedError

    def add(self, experience: Experience) -> None:
        """Takes experience."""
        raise NotImplementedError

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        """Yields the bursts that are due. With `flush`, at an epoch's end, short ones too."""
        raise NotImplementedError

    def has_another(self) -> bool:
        """For a feed that `may_lag`, returns whether a whole burst follows the one just yielded."""
        return False

    def feedback(self, burst: Burst, results: Arrays) -> None:
        """Takes the results of a burst."""

    def probes(self) -> Iterator[Callable[[], View]]:
        """Yields a function that draws recent states, for each `PROBE_STEPS` since the last."""
        return iter(())

    def seen_states(self) -> View | None:
        """Returns some of the states that it was given, or `None`. It draws no random number."""
        return None

    def end_episodes(self) -> None:
        """Counts the open episodes as truncated, before the last updates of a `fit`."""

    def cut_episodes(self) -> None:
        """Counts the open episodes as truncated, within a `fit` that goes on with new ones."""
        self.end_episodes()

    def close(self) -> None:
        """Ends a `fit`, also one that failed."""
        self.end_episodes()

    def from_batch(self, batch: object) -> Burst:
        """Checks a user's batch, and returns its updates. The statistics count its new steps."""
        raise NotImplementedError

    def from_whole_batch(self, batch: object) -> Burst:
        """As `from_batch`, but returns one update on all of the batch."""
        return self.from_batch(batch)

    def keeps_states(self) -> bool:
        """Returns whether `probes` has states to draw between a user's batches."""
        return False

    def example(self) -> Burst:
        """Returns one update of made-up values. It draws from none of the agent's streams."""
        raise NotImplementedError

    def prepare(self, shared: Tensors, step: Step) -> Tensors:
        """Traced once for a burst: returns what its updates get beside the shared inputs."""
        return {}

    def minibatch(self, tensors: Tensors) -> Minibatch:
        """Traced for each update."""
        raise NotImplementedError

    def transitions(self, tensors: Tensors) -> Minibatch:
        """As `minibatch`, but as a flat `Transition`, which is what an add-on gets."""
        raise NotImplementedError

    def with_observations(self, tensors: Tensors, change: ChangeObservations) -> Tensors:
        """Traced for an add-on: returns `tensors` with `change` applied to all observations."""
        raise NotImplementedError

    def get_state(self, copy: bool) -> dict[str, Any]:
        """Returns its entries of the agent's state. Without `copy` they last until it changes."""
        return {}

    def check_state(self, state: dict[str, Any]) -> None:
        """Refuses a state that does not fit, before anything is changed."""

    def adopt(self, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """Returns what still holds of a state that was saved under other `settings`."""
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def describe(self) -> dict[str, str]:
        """Returns lines for the agent's summary."""
        return {}


def spread_rows(count: int) -> np.ndarray:
    """Returns the indices of at most `SEEN_ROWS` of `count` rows, evenly spread."""
    chosen = min(count, SEEN_ROWS)
    return np.arange(chosen) * count // chosen
