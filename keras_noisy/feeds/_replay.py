"""Feeds updates from a replay, at a fixed number for each step."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

from keras_noisy import replay as replays
from keras_noisy.acting import Experience
from keras_noisy.envs import Spaces, View
from keras_noisy.exploration import Strategy, show_steps
from keras_noisy.feeds._feed import PROBE_ROWS, PROBE_STEPS, Feed, spread_rows
from keras_noisy.feeds._traced_columns import (
    ChangeObservations,
    change_observations,
    sequences_to_transitions,
)
from keras_noisy.learning import Burst, Minibatch
from keras_noisy.replay import Dataset, Replay, SavedReplay, Transition
from keras_noisy.runtime import Arrays, Tensors
from keras_noisy.scaling import BATCHES, LOGGED, Scaling

# The default burst is long enough to amortise the call, and short enough to keep the policy fresh.
# These are its limits: in updates, in the steps that it spans, and in the bytes of its inputs.
_BURST_UPDATES = 64
_PRIORITIZED_BURST_UPDATES = 32
_BURST_STEPS = 256
_BURST_BYTES = 32_000_000


class ReplayFeed(Feed):
    """Passes steps to a replay, and decides when updates on its batches are due.

    It opens the replay, which empties it. The arguments that are not listed are those of `DQN`.

    Args:
        rng: The stream that the replay draws from.
        scaling: Gets the steps of a data set, and those of a user's own loop.
        strategies: Observe the steps of a user's own loop.
        dtype: That in which a loss gets the rewards.
        may_grow: Whether the replay is a default one, which makes room for a data set.
    """

    may_lag = True

    def __init__(
        self,
        *,
        replay: Replay,
        spaces: Spaces,
        rng: np.random.Generator,
        scaling: Scaling,
        strategies: Sequence[Strategy],
        dtype: str,
        may_grow: bool,
        gamma: float,
        n_step: int,
        batch_size: int,
        learning_starts: int,
        updates_per_step: float,
        sequence_length: int | None,
        burn_in: int,
    ) -> None:
        self.replay = replay
        self.prioritized = replay.prioritized
        self._scaling = scaling
        self._strategies = strategies
        self._dtype = dtype
        self._batch_size = batch_size
        self._learning_starts = learning_starts
        self._updates_per_step = updates_per_step
        # Updates are counted in whole credits, so that rounding errors cannot add up.
        ratio = Fraction(updates_per_step).limit_denominator(10**9)
        self._credit_per_step = ratio.numerator
        self._credit_per_update = ratio.denominator
        self._credit = 0
        self._warm_up_left = learning_starts
        self._unprobed_steps = 0
        self._setup = replays.Setup(
            spaces=spaces,
            rng=rng,
            gamma=gamma,
            n_step=n_step,
            sequence_length=sequence_length,
            burn_in=burn_in,
            may_grow=may_grow,
            on_user_steps=self._count_user_steps,
            on_made_up_steps=functools.partial(scaling.add, stream="made up"),
        )
        replay.open(self._setup)
        scaling.history.remember(replay.capacity)

    def set_burst_length(self, chosen: int | str, drawn_bytes: int) -> None:
        if chosen == "auto":
            size = drawn_bytes + sum(rows.nbytes for rows in self.example().inputs.values())
            most = _PRIORITIZED_BURST_UPDATES if self.prioritized else _BURST_UPDATES
            chosen = min(most, _BURST_BYTES // size, int(_BURST_STEPS * self._updates_per_step))
        self.burst_length = max(1, int(chosen))

    def meet_environment(self, find_method: Callable[[str], Any]) -> None:
        self.replay.meet_environment(find_method)

    def steps_until_due(self) -> int:
        missing = self.burst_length * self._credit_per_update - self._credit
        return max(1, self._warm_up_left + math.ceil(missing / self._credit_per_step))

    def add(self, experience: Experience) -> None:
        executed = self._setup.spaces.actions.clip(experience.data["action"])
        steps = experience.data | {"action": executed}
        self.replay.add_steps(steps, experience.stream)
        warming = min(self._warm_up_left, experience.steps)
        self._warm_up_left -= warming
        self._credit += (experience.steps - warming) * self._credit_per_step
        self._unprobed_steps += experience.steps

    def add_dataset(self, data: Dataset) -> None:
        """Stores `data`, unless the replay holds it already, and ends the warm-up."""
        if self.replay.add_dataset(data):
            # The updates that follow see no other rows. Shuffled ones still give returns of about
            # the right size.
            self._scaling.end_episodes()
            self._scaling.history.restart()
            self._scaling.history.remember(self.replay.capacity)
            for steps in data.log.steps(self._setup.spaces):
                self._scaling.add(steps, LOGGED)
            self._scaling.end_episodes()
        self._warm_up_left = 0

    def logged_burst(self, updates: int) -> Burst:
        """Returns updates on the last data set alone."""
        return Burst(self.replay.sample_logged((updates, self._batch_size)), {}, self.burst_length)

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        self._leave_earlier_stages()
        fewest = 1 if flush else self.burst_length
        while len(self.replay) and self._updates_due() >= fewest:
            updates = min(self.burst_length, self._updates_due())
            batches = self.replay.sample_batches((updates, self._batch_size), step)
            yield Burst(batches.columns, {}, self.burst_length, batches.slots)
            self._credit -= updates * self._credit_per_update

    def has_another(self) -> bool:
        return self._updates_due() >= 2 * self.burst_length

    def feedback(self, burst: Burst, results: Arrays) -> None:
        if self.prioritized and burst.slots is not None:
            slots = burst.slots[: len(results["priority"])]
            is_held = slots >= 0
            if is_held.any():
                self.replay.update_priorities(slots[is_held], results["priority"][is_held])

    def probes(self) -> Iterator[Callable[[], View]]:
        def states() -> View:
            return self._states(self._setup.rng.integers(len(self.replay), size=PROBE_ROWS))

        while len(self.replay) and self._unprobed_steps >= PROBE_STEPS:
            self._unprobed_steps -= PROBE_STEPS
            yield states

    def seen_states(self) -> View | None:
        if not len(self.replay):
            return None
        return self._states(spread_rows(len(self.replay)))

    def end_episodes(self) -> None:
        self.replay.end_episodes()

    def from_batch(self, batch: Transition) -> Burst:  # type: ignore[override]
        if self._setup.sequence_length:
            raise ValueError(
                "A recurrent agent learns from sequences, which `fit` and `interact` make."
            )
        replay = self.replay
        columns = replays.to_target_columns(batch, self._setup.spaces)
        # Once the replay is in use, the statistics follow what goes into it, and not the batches.
        if not len(replay):
            self._scaling.add(replays.as_steps(columns), BATCHES)
        slots = replays.drawn_slots(batch, id(replay), replay.written, replay.capacity)
        return Burst({name: column[None] for name, column in columns.items()}, {}, slots=slots)

    def keeps_states(self) -> bool:
        return len(self.replay) > 0

    def example(self) -> Burst:
        return Burst(replays.example_batches(self.replay, self._batch_size), {})

    def minibatch(self, tensors: Tensors) -> Minibatch:
        """Returns a `Transition`. Sequences stay columns, as `read_sequences` gives them."""
        tensors = dict(tensors)
        for name in ("discount", "reward", "weight"):
            if name in tensors:
                tensors[name] = tf.cast(tensors[name], self._dtype)
        size = tensors["reward"].shape[0]
        if self._setup.sequence_length:
            return Minibatch(tensors, tf.fill((size,), 1 / size))
        weight = tensors.get("weight", tf.ones((size,))) / size
        return Minibatch(replays.from_columns(tensors, self._setup.spaces), weight)

    def transitions(self, tensors: Tensors) -> Minibatch:
        minibatch = self.minibatch(tensors)
        if not self._setup.sequence_length:
            return minibatch
        batch = sequences_to_transitions(minibatch.batch, self._setup.spaces)
        return Minibatch(
            batch, batch.weight / tf.math.count_nonzero(batch.weight, dtype=self._dtype)
        )

    def with_observations(self, tensors: Tensors, change: ChangeObservations) -> Tensors:
        spaces = self._setup.spaces
        tensors = change_observations(tensors, spaces.fields, spaces, change)
        if self._setup.sequence_length:  # A sequence holds its own next observations.
            return tensors
        return change_observations(tensors, spaces.next_fields, spaces, change)

    def get_state(self, copy: bool) -> dict[str, Any]:
        saved = replays.saved_form(self.replay)
        if copy:
            saved = deepcopy(saved)
        updates_due = [self._credit, self._credit_per_update]
        return {
            "replay": list(saved),
            "due": [self._warm_up_left, updates_due, self._unprobed_steps],
        }

    def adopt(self, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        if "replay" not in state:
            return state
        saved = replays.with_own_gamma(self.replay, SavedReplay(*state["replay"]), settings)
        return state | {"replay": list(saved)}

    def set_state(self, state: dict[str, Any]) -> None:
        warm_up_left, (credit, credit_per_update), unprobed_steps = state["due"]
        if "replay" in state:
            if self.replay.setup is not self._setup:  # A load that failed has opened it again.
                self.replay.open(self._setup)
            self.replay.end_episodes()
            replays.restore(self.replay, SavedReplay(*state["replay"]))
            self._warm_up_left = warm_up_left
            self._credit = credit * self._credit_per_update // credit_per_update
        else:
            self.replay.open(self._setup)
            self._warm_up_left = self._learning_starts
            self._credit = 0
        self._unprobed_steps = unprobed_steps
        self._scaling.history.remember(self.replay.capacity)

    def describe(self) -> dict[str, str]:
        return {"Replay": self.replay.describe()}

    def _updates_due(self) -> int:
        return self._credit // self._credit_per_update

    def _states(self, slots: np.ndarray) -> View:
        rows = self.replay.take(slots)
        return [rows[name] for name in self._setup.spaces.fields]

    def _count_user_steps(self, steps: Arrays) -> None:
        self._scaling.add(steps, replays.OWN_LOOP)
        show_steps(self._strategies, steps, self._setup.spaces)
        self._leave_earlier_stages()
        self._unprobed_steps += len(steps["reward"])

    def _leave_earlier_stages(self) -> None:
        """Rows from before the task went on in other units would contradict the later ones."""
        latest = self._scaling.history.take_new_stage()
        if latest is not None:
            self.replay.draw_only_from(max(0, self.replay.written - latest))
