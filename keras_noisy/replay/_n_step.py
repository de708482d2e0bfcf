"""Joins consecutive steps into n-step transitions."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from keras_noisy.replay._setup import Setup
from keras_noisy.replay._transition import Columns

#: What is noted beside each row, so that its sum can be undone. No loss sees these columns.
STEP_COLUMNS = {
    # How many steps the row spans, or 0 if that is not known.
    "steps": np.dtype(np.int32),
    # The reward of its first step.
    "first_reward": np.dtype(np.float32),
    # Rows with the same number above 0 are consecutive steps of one environment.
    "source": np.dtype(np.int32),
}

#: Steps may have this column. It marks the actions that a sum must end before, since what follows
#: them is not what the policy would have got (Watkins, 1989).
DEPARTS = "departs"
#: Steps may have this column too: the probability of each action, or 0 where it is not known.
PROBABILITY = "probability"


class Joined(NamedTuple):
    """Finished transitions.

    Attributes:
        rows: What a replay stores.
        notes: Their `STEP_COLUMNS`.
        ends_episode: Whether the last step of each was terminated or truncated.
    """

    rows: Columns
    notes: Columns
    ends_episode: np.ndarray


class NStepWriter:
    """Takes one stream of steps, as `(time, env, ...)` columns, and gives flat transitions.

    A transition has the next observation of its last step, and all else of its first.

    Attributes:
        last_source: The highest `source` that it has used. Its environments count up from
            `first_source`.
    """

    def __init__(self, setup: Setup, n_step: int, first_source: int = 1) -> None:
        self._setup = setup
        self._n_step = n_step
        self._first_source = first_source
        self._waiting: Columns = {}
        self.last_source = first_source

    def write(self, steps: Columns) -> Iterator[Joined]:
        """Yields the transitions that are complete, if any. The last `n_step - 1` steps wait."""
        steps = with_optional_columns(steps)
        if self._waiting:
            steps = {name: np.concatenate((self._waiting[name], steps[name])) for name in steps}
        self.last_source = self._first_source + steps["reward"].shape[1] - 1
        complete = max(0, len(steps["reward"]) - self._n_step + 1)
        if self._n_step > 1:
            self._waiting = {name: column[complete:] for name, column in steps.items()}
        return self._join(steps, complete)

    def flush(self) -> Iterator[Joined]:
        """Yields the waiting steps as shorter transitions, as if their episodes were cut."""
        steps = self._waiting
        self._waiting = {}
        if steps:
            yield from self._join(steps, len(steps["reward"]))

    def _join(self, steps: Columns, complete: int) -> Iterator[Joined]:
        """Yields the transitions that start within the first `complete` times, if any."""
        envs = steps["reward"].shape[1]
        flat = {name: column.reshape(-1, *column.shape[2:]) for name, column in steps.items()}
        first = flat["valid"][: complete * envs].nonzero()[0]
        if not len(first):
            return
        has_ended = flat["terminated"] | flat["truncated"]
        goes_on = ~has_ended
        goes_on[:-envs] &= ~flat[DEPARTS][envs:]
        goes_on[-envs:] = False
        reward, discount, last = n_step_sums(
            rewards=flat["reward"].astype(np.float64),
            discounts=self._setup.gamma * ~flat["terminated"],
            goes_on=goes_on,
            first=first,
            n_step=self._n_step,
            stride=envs,
        )
        rows = {"action": flat["action"][first], "reward": reward, "discount": discount}
        for name in self._setup.spaces.fields:
            rows[name] = flat[name][first]
            rows[f"next_{name}"] = flat[f"next_{name}"][last]
        notes = {
            "steps": (last - first) // envs + 1,
            "first_reward": flat["reward"][first],
            "source": self._first_source + first % envs,
        }
        if flat[PROBABILITY].any():
            notes[PROBABILITY] = flat[PROBABILITY][first]
        yield Joined(self._setup.to_rows(rows), notes, has_ended[last])


class StreamWriter:
    """Keeps an `NStepWriter` for each stream, and gives each environment a `source` of its own.

    Args:
        setup: The replay's.
        n_step: The most steps that a row spans.
        highest_source: Returns the highest `source` among the rows that are already stored.
    """

    def __init__(
        self, setup: Setup, n_step: int, highest_source: Callable[[], int] = lambda: 0
    ) -> None:
        self._setup = setup
        self._n_step = n_step
        self._highest_source = highest_source
        self._writers: dict[Hashable, NStepWriter] = {}

    def write(self, steps: Columns, stream: Hashable) -> Iterator[Joined]:
        if stream not in self._writers:
            used = [writer.last_source for writer in self._writers.values()]
            first_source = max([self._highest_source(), *used]) + 1
            self._writers[stream] = NStepWriter(self._setup, self._n_step, first_source)
        return self._writers[stream].write(steps)

    def flush(self) -> Iterator[Joined]:
        """Ends every stream, and yields the transitions of the steps that were waiting."""
        while self._writers:
            _, writer = self._writers.popitem()
            yield from writer.flush()


def with_optional_columns(steps: Columns) -> Columns:
    shape = steps["valid"].shape
    return {DEPARTS: np.zeros(shape, bool), PROBABILITY: np.zeros(shape, np.float32)} | steps


def n_step_sums(
    rewards: np.ndarray,
    discounts: np.ndarray,
    goes_on: np.ndarray,
    first: np.ndarray,
    n_step: int,
    stride: int = 1,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sums up to `n_step` rewards from each row in `first`.

    The arrays are flat. Where `goes_on` holds, a row's next step lies `stride` rows later.

    Returns:
        The discounted sums, the products of the discounts, and the row of each last step.
    """
    reward = rewards[first]
    discount = discounts[first]
    last = first
    for _ in range(n_step - 1):
        moves = goes_on[last]
        last = last + moves * stride
        reward += moves * discount * rewards[last]
        discount *= np.where(moves, discounts[last], 1)
    return reward, discount, last
