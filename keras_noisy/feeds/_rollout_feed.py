"""Feeds updates from each rollout, in one burst, and then drops it."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_noisy.acting import Experience
from keras_noisy.envs import MASK, Spaces, View
from keras_noisy.feeds import _minibatches
from keras_noisy.feeds._feed import PROBE_ROWS, PROBE_STEPS, Feed, spread_rows
from keras_noisy.feeds._rollout import Rollout, to_rows
from keras_noisy.feeds._rollout_buffer import RolloutBuffer
from keras_noisy.feeds._traced_columns import ChangeObservations, change_observations
from keras_noisy.layers import NoiseLayout
from keras_noisy.learning import Burst, Minibatch, Step
from keras_noisy.replay import from_columns
from keras_noisy.runtime import Arrays, Tensors
from keras_noisy.scaling import Scaling

# The statistics count all of a rollout of this length before its updates. Short ones may wait.
_FEWEST_TO_COUNT_FIRST = 500
_FAINT = 1e-3
_OWN_ROLLOUTS = "own rollouts"

# Makes the burst of a rollout, given its rows and by how many a rollout can pass its length.
_MakeBurst = Callable[[Arrays, int], Burst]


class StepCounter(Protocol):
    """Knows how many steps the agent has taken, over all its `fit` calls."""

    env_steps: int


@dataclasses.dataclass(kw_only=True)
class RolloutFeed(Feed):
    """A rollout is a burst's shared input, padded so that few shapes are ever compiled.

    An update's own inputs are the `index` of its rows in the rollout, and the `weight` of each in
    the loss, which is 0 for padding.

    Attributes:
        scaling: Gets the steps of a user's own rollouts.
        prepare_rollout: The algorithm's `prepare`.
        noise: The layout of the acting network's noise.
        needs_noise: Whether the policy acts with noise, so that each step comes with its sample.
        gamma, steps, batch_size, epochs, sequence_length: As in `OnPolicyAgent`.
        state_size: The width of the acting network's recurrent state.
        rollout_length: The algorithm's, which may make a rollout shorter than `steps`.
        begin_stage: The algorithm's too.
    """

    spaces: Spaces
    rng: np.random.Generator
    scaling: Scaling
    prepare_rollout: Callable[[SimpleNamespace, Step], Mapping[str, Any]]
    noise: NoiseLayout
    needs_noise: bool
    gamma: float
    steps: int
    batch_size: int | None
    epochs: int
    sequence_length: int | None
    state_size: int
    rollout_length: Callable[[int], int]
    begin_stage: Callable[[], None]
    counter: StepCounter

    shares_steps = True

    def __post_init__(self) -> None:
        self.burst_length = self.epochs * math.ceil(self.steps / (self.batch_size or self.steps))
        self._buffer = RolloutBuffer()
        self._is_ending = False
        self._unprobed_rows: Arrays = {}
        self._seen: View | None = None

    def steps_until_due(self) -> int:
        return max(1, self._due_length() - self._buffer.steps)

    def add(self, experience: Experience) -> None:
        self._buffer.add(experience)

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        fewest = 1 if self._is_ending else self._due_length()
        if self._buffer.steps >= fewest:
            yield self._take(self._all_updates)

    def take_whole(self) -> Burst:
        """Returns one update on all the steps that it holds, and drops them."""
        return self._take(self._one_update)

    def probes(self) -> Iterator[Callable[[], View]]:
        rows = self._unprobed_rows
        self._unprobed_rows = {}
        size = len(rows.get("action", ()))

        def states() -> View:
            chosen = self.rng.integers(size, size=PROBE_ROWS)
            return [rows[name][chosen] for name in self.spaces.fields]

        return iter([states] * math.ceil(size / PROBE_STEPS))

    def seen_states(self) -> View | None:
        return self._seen

    def end_episodes(self) -> None:
        self._is_ending = True

    def cut_episodes(self) -> None:
        self._buffer.cut()

    def close(self) -> None:
        self._buffer = RolloutBuffer()
        self._is_ending = False
        self._unprobed_rows = {}

    def set_state(self, state: dict[str, Any]) -> None:
        self.close()  # The steps that it holds came from another policy.

    def from_batch(self, batch: object) -> Burst:
        return self._from_rollout(batch, self._all_updates)

    def from_whole_batch(self, batch: object) -> Burst:
        return self._from_rollout(batch, self._one_update)

    def example(self) -> Burst:
        spaces = self.spaces
        observation = spaces.nest(spaces.example(1))
        action = np.zeros((1, *spaces.actions.shape), spaces.actions.dtype)
        rollout = Rollout(
            observation=observation,
            action=spaces.actions.to_env(action),
            reward=[0],
            terminated=[False],
            truncated=[False],
            next_observation=observation,
            action_mask=None if spaces.mask_key is None else np.ones((1, spaces.actions.size)),
            noise={} if self.needs_noise else None,
        )
        rows = to_rows(rollout, spaces, self.noise, self.needs_noise)
        burst = self._all_updates(rows, overshoot=0, rng=np.random.default_rng(0))
        return Burst({name: column[:1] for name, column in burst.inputs.items()}, burst.shared)

    def prepare(self, shared: Tensors, step: Step) -> Tensors:
        size = shared["valid"].shape[0]
        with tf.name_scope("rollout"):
            prepared = self.prepare_rollout(self._steps_of(shared, size), step)
        for name, value in prepared.items():
            if tuple(value.shape[:1]) != (size,) or name in (*shared, "index", "weight"):
                raise ValueError(
                    f"`prepare` must return new names, each with a row for each of the {size} "
                    f"steps. Received: {name!r} of shape {tuple(value.shape)}"
                )
        return {name: tf.stop_gradient(value) for name, value in prepared.items()}

    def minibatch(self, tensors: Tensors) -> Minibatch:
        tensors = dict(tensors)
        index = tensors.pop("index")
        weight = tensors.pop("weight")
        rows = {name: tf.gather(column, index) for name, column in tensors.items()}
        steps = self._steps_of(rows | {"weight": weight}, self.sequence_length or 1)
        return Minibatch(steps, weight, tf.reduce_sum(weight))

    def transitions(self, tensors: Tensors) -> Minibatch:
        """It also takes a burst's shared data alone, and then gives the whole rollout."""
        if "index" in tensors:
            steps, weight, share = self.minibatch(tensors)
            rows = vars(steps)
            is_valid = tf.cast(rows["weight"] > 0, tf.float32)
        else:
            rows = tensors
            is_valid = tf.cast(rows["valid"], tf.float32)
            weight = is_valid / tf.reduce_sum(is_valid)
            share = 1.0
        discount = self.gamma * tf.cast(~rows["terminated"], tf.float32)
        rows = rows | {"discount": discount, "weight": is_valid}
        return Minibatch(from_columns(rows, self.spaces), weight, share)

    def with_observations(self, tensors: Tensors, change: ChangeObservations) -> Tensors:
        tensors = change_observations(tensors, self.spaces.fields, self.spaces, change)
        return change_observations(tensors, self.spaces.next_fields, self.spaces, change)

    def _due_length(self) -> int:
        """Returns the full length of the rollout that is being collected."""
        return self.rollout_length(self.counter.env_steps - self._buffer.steps)

    def _take(self, make_burst: _MakeBurst) -> Burst:
        # A short rollout gets a smaller update, so that a `fit`'s last steps undo nothing.
        share = min(1.0, self._buffer.steps / self._due_length())
        rows = self._buffer.take()
        if len(rows["action"]) >= _FEWEST_TO_COUNT_FIRST:
            self.scaling.flush()
        burst = make_burst(rows, self._buffer.overshoot)
        if self.scaling.history.take_new_stage() is not None:
            # The policy that acted read the old units. One faint update brings the new ones in.
            burst = burst._replace(inputs={name: x[:1] for name, x in burst.inputs.items()})
            share = _FAINT
            self.begin_stage()
        burst.inputs["weight"] *= share
        self._unprobed_rows = rows
        chosen = spread_rows(len(rows["action"]))
        self._seen = [rows[name][chosen] for name in self.spaces.fields]
        return burst

    def _from_rollout(self, rollout: object, make_burst: _MakeBurst) -> Burst:
        burst = make_burst(to_rows(rollout, self.spaces, self.noise, self.needs_noise), 0)
        steps = {name: column[:, None] for name, column in burst.shared.items()}
        self.scaling.add(steps, _OWN_ROLLOUTS)
        return burst

    def _steps_of(self, rows: Tensors, sequence_length: int) -> SimpleNamespace:
        """Returns flat rows as `prepare` and the losses get them."""
        spaces = self.spaces
        steps: dict[str, Any] = dict.fromkeys((MASK, f"next_{MASK}", "state", "starts"))
        steps |= rows
        steps["observation"] = spaces.nest([rows[name] for name in spaces.fields])
        steps["next_observation"] = spaces.nest([rows[name] for name in spaces.next_fields])
        steps["noise"] = self.noise.unpack(rows["noise"]) if "noise" in rows else {}
        if self.sequence_length:
            is_first = np.arange(sequence_length) == 0
            steps["starts"] = tf.reshape(rows["starts"], (-1, sequence_length)) | is_first
        return SimpleNamespace(**steps)

    def _one_update(self, rows: Arrays, overshoot: int) -> Burst:
        rollout = self._padded(rows, overshoot)
        inputs = _minibatches.repeat_whole(len(rows["action"]), len(rollout["valid"]), updates=1)
        return Burst(inputs, rollout, length=1)

    def _all_updates(
        self, rows: Arrays, overshoot: int, rng: np.random.Generator | None = None
    ) -> Burst:
        """Returns `epochs` passes over the rows. They are shuffled by `rng`, or the agent's."""
        rollout = self._padded(rows, overshoot)
        size = len(rows["action"])
        padded_size = len(rollout["valid"])
        if self.batch_size is None:
            inputs = _minibatches.repeat_whole(size, padded_size, updates=self.epochs)
            return Burst(inputs, rollout, length=self.epochs)
        # Whole sequences are shuffled. Without a recurrent network, each is one step long.
        time = self.sequence_length or 1
        full_length = math.ceil(self._full_length(size, overshoot) / time)
        inputs, most = _minibatches.split(
            size=math.ceil(size / time),
            length=full_length,
            overshoot=padded_size // time - full_length,
            batch_size=math.ceil(self.batch_size / time),
            epochs=self.epochs,
            rng=rng or self.rng,
        )
        if time > 1:
            inputs = _minibatches.sequences_to_rows(inputs, time, size)
        return Burst(inputs, rollout, length=most)

    def _full_length(self, size: int, overshoot: int) -> int:
        """Returns `steps`, doubled until a rollout of `size` rows fits."""
        length = self.steps
        while length + overshoot < size:
            length *= 2
        return length

    def _padded(self, rows: Arrays, overshoot: int) -> Arrays:
        """Pads a rollout to its full length, with copies of its last row that are not `valid`."""
        size = len(rows["action"])
        time = self.sequence_length or 1
        longest = self._full_length(size, overshoot) + overshoot
        index = np.arange(math.ceil(longest / time) * time)
        if self.sequence_length:
            # A user's rollout comes with no state.
            rows = {"state": np.zeros((size, self.state_size), np.float32)} | rows
            rows["starts"] = np.roll(rows["terminated"] | rows["truncated"], 1)
        if size < len(index):
            rows = {name: column.take(index, 0, mode="clip") for name, column in rows.items()}
        return rows | {"valid": index < size}
