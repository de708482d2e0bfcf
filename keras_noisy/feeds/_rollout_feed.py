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
from keras_noisy.feeds._feed import PROBE_ROWS, PROBE_STEPS, Feed, spread_rows
from keras_noisy.feeds._rollout import Rollout, RolloutBuffer, to_rows
from keras_noisy.layers import NoiseLayout
from keras_noisy.learning import Burst, Minibatch, Step
from keras_noisy.runtime import Arrays, Tensors


class StepCounter(Protocol):
    """Knows how many steps the agent has taken, over all its `fit` calls."""

    env_steps: int


@dataclasses.dataclass
class RolloutFeed(Feed):
    """A rollout is a burst's shared input, padded so that few shapes are ever compiled.

    An update's own inputs are the `index` of its rows in the rollout, and the `weight` of each in
    the loss, which is 0 for padding.

    Attributes:
        prepare_rollout: The algorithm's `prepare`.
        noise: The layout of the acting network's noise.
        needs_noise: Whether the policy acts with it, so that each step comes with its sample.
        steps, batch_size, epochs, sequence_length: As in `OnPolicyAgent`.
        state_size: The width of the acting network's recurrent state.
        rollout_length: The algorithm's, which may make a rollout shorter than `steps`.
    """

    spaces: Spaces
    rng: np.random.Generator
    prepare_rollout: Callable[[Any, Step], Mapping[str, Any]]
    noise: NoiseLayout
    needs_noise: bool
    steps: int
    batch_size: int | None
    epochs: int
    sequence_length: int | None
    state_size: int
    rollout_length: Callable[[int], int]
    counter: StepCounter

    def __post_init__(self) -> None:
        self.burst_length = self.epochs * math.ceil(self.steps / (self.batch_size or self.steps))
        self._seen: View | None = None
        self.close()

    def steps_until_due(self) -> int:
        return max(1, self._due_length() - self._buffer.steps)

    def add(self, experience: Experience) -> None:
        self._buffer.add(experience)

    def bursts(self, step: int, flush: bool) -> Iterator[Burst]:
        if self._buffer.steps >= (1 if self._ending else self._due_length()):
            yield self.take(whole=False)

    def take(self, whole: bool) -> Burst:
        """Returns the updates of the steps held; with `whole`, one update on them all."""
        # A short rollout gets a smaller update, so that a `fit`'s last steps undo nothing.
        share = min(1.0, self._buffer.steps / self._due_length())
        self._unprobed = self._buffer.take()
        burst = self._burst(self._unprobed, self._buffer.overshoot, whole)
        burst.inputs["weight"] *= share
        rows = spread_rows(len(self._unprobed["action"]))
        self._seen = [self._unprobed[name][rows] for name in self.spaces.fields]
        return burst

    def probes(self) -> Iterator[Callable[[], View]]:
        rows, self._unprobed = self._unprobed, {}

        def states() -> View:
            chosen = self.rng.integers(len(rows["action"]), size=PROBE_ROWS)
            return [rows[name][chosen] for name in self.spaces.fields]

        return iter([states] * math.ceil(len(rows.get("action", ())) / PROBE_STEPS))

    def seen_states(self) -> View | None:
        return self._seen

    def end_episodes(self) -> None:
        self._ending = True

    def cut_episodes(self) -> None:
        self._buffer.cut()

    def close(self) -> None:
        self._buffer, self._ending, self._unprobed = RolloutBuffer(), False, {}

    def set_state(self, state: dict[str, Any]) -> None:
        self.close()  # Steps that were held came from another policy.

    def from_batch(self, batch: Any, whole: bool) -> Burst:
        return self._burst(to_rows(batch, self.spaces, self.noise, self.needs_noise), 0, whole)

    def new_steps(self, burst: Burst) -> Arrays:
        return {name: column[:, None] for name, column in burst.shared.items()}

    def example(self) -> Burst:
        spaces = self.spaces
        observation = spaces.nest(spaces.example(1))
        action = spaces.actions.to_env(np.zeros((1, *spaces.actions.shape), spaces.actions.dtype))
        noise: Any = {} if self.needs_noise else None
        mask = None if spaces.mask_key is None else np.ones((1, spaces.actions.size))
        rollout = Rollout(observation, action, [0], [False], [False], observation, mask, noise)
        rows = to_rows(rollout, spaces, self.noise, self.needs_noise)
        burst = self._burst(rows, 0, False, np.random.default_rng(0))
        return Burst({name: x[:1] for name, x in burst.inputs.items()}, burst.shared)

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
        index, weight = tensors.pop("index"), tensors.pop("weight")
        rows = {name: tf.gather(column, index) for name, column in tensors.items()}
        steps = self._steps_of(rows | {"weight": weight}, self.sequence_length)
        return Minibatch(steps, weight, tf.reduce_sum(weight))

    def _due_length(self) -> int:
        """Returns the full length of the rollout that is being collected."""
        return self.rollout_length(self.counter.env_steps - self._buffer.steps)

    def _steps_of(self, rows: Tensors, time: int | None) -> SimpleNamespace:
        spaces = self.spaces
        nested = {
            "observation": spaces.nest([rows[name] for name in spaces.fields]),
            "next_observation": spaces.nest([rows[name] for name in spaces.next_fields]),
            "noise": self.noise.unpack(rows["noise"]) if "noise" in rows else {},
        }
        if self.sequence_length:
            nested["starts"] = tf.reshape(rows["starts"], (-1, time)) | (np.arange(time or 0) == 0)
        absent = dict.fromkeys((MASK, f"next_{MASK}", "state", "starts"))
        return SimpleNamespace(**absent | rows | nested)

    def _burst(self, rows: Arrays, overshoot: int, whole: bool, rng: Any = None) -> Burst:
        size = len(rows["action"])
        # `rollout_steps` is doubled until the rollout fits.
        length = self.steps << (max(0, size - overshoot - 1) // self.steps).bit_length()
        time = self.sequence_length or 1
        index = np.arange(math.ceil((length + overshoot) / time) * time, dtype=np.int32)
        if self.sequence_length:  # A user's rollout comes with no state.
            rows = {"state": np.zeros((size, self.state_size), np.float32)} | rows
            rows["starts"] = np.roll(rows["terminated"] | rows["truncated"], 1)
        if size < len(index):
            rows = {name: column.take(index, 0, mode="clip") for name, column in rows.items()}
        rollout = rows | {"valid": index < size}
        if whole or self.batch_size is None:
            most = 1 if whole else self.epochs
            row: Arrays = {"index": index, "weight": (index < size) / np.float32(size)}
            inputs = {name: np.tile(values, (most, 1)) for name, values in row.items()}
        else:
            count, full, batch = (math.ceil(n / time) for n in (size, length, self.batch_size))
            spare = len(index) // time - full
            inputs, most = split(count, full, spare, batch, self.epochs, rng or self.rng)
            inputs = _as_rows(inputs, time, size) if time > 1 else inputs
        # A `Normalizer` is updated last, so that the updates see the inputs that the policy saw.
        return Burst(inputs, rollout, most, observed=rollout)


def _as_rows(minibatches: Arrays, time: int, size: int) -> Arrays:
    """Turns minibatches of sequences of `time` rows into minibatches of the `size` rows."""
    first = minibatches["index"] * time
    index = (first[..., None] + np.arange(time, dtype=np.int32)).reshape(len(first), -1)
    real = np.repeat(minibatches["weight"] > 0, time, 1) & (index < size)
    return {"index": index, "weight": (real / real.sum(1, keepdims=True)).astype(np.float32)}


def split(
    size: int, length: int, overshoot: int, batch_size: int, epochs: int, rng: np.random.Generator
) -> tuple[Arrays, int]:
    """Returns the minibatches of a rollout of `size` rows, and the most that any could need.

    A full rollout has from `length` to `length + overshoot` rows. Shapes follow from those alone.
    """
    most = math.ceil(length / batch_size)
    width = math.ceil((length + overshoot) / most)
    count = max(math.ceil(min(size, length) / batch_size), math.ceil(size / width))
    # Rows are assigned round-robin, so the minibatch sizes differ by one at most.
    places = np.arange(count * width).reshape(width, count).T
    real = places < size
    weight = (real / real.sum(1, keepdims=True)).astype(np.float32)
    orders = np.array([rng.permutation(size) for _ in range(epochs)], np.int32)
    index = orders.take(places, 1, mode="wrap").reshape(-1, width)
    return {"index": index, "weight": np.tile(weight, (epochs, 1))}, most * epochs
