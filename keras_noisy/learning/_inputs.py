"""What goes into a burst of updates, and the side of a feed that supplies it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from keras_noisy.acting import Experience
from keras_noisy.envs import View
from keras_noisy.learning._plan import Draw
from keras_noisy.learning._step import Nest, Step
from keras_noisy.runtime import Arrays, Tensors

#: An array on the host, or a tensor in a trace.
Value = TypeVar("Value")


class Burst(NamedTuple):
    """The data of some updates that run in one call into TensorFlow.

    Attributes:
        inputs: A row for each update.
        shared: What is the same for all of them. It is prepared once.
        length: The most updates that such a burst can have.
        slots: Where a replay drew the rows from.
    """

    inputs: Arrays
    shared: Arrays
    length: int = 1
    slots: np.ndarray | None = None

    @property
    def updates(self) -> int:
        return len(next(iter(self.inputs.values())))

    @property
    def signature(self) -> Hashable:
        """All that a trace depends on in the data."""
        rows = frozenset((name, x.shape[1:], x.dtype) for name, x in self.inputs.items())
        shared = frozenset((name, x.shape, x.dtype) for name, x in self.shared.items())
        return rows, shared


class Inputs(NamedTuple, Generic[Value]):
    """All that an update reads, apart from variables.

    Attributes:
        data: The feed's columns.
        draws: The random numbers that the losses ask for.
        due: For each objective with `every` above 1, whether it runs.
        target_rates: For each target network, how far it moves.
    """

    data: dict[str, Value]
    draws: dict[Draw, Value]
    due: dict[str, Value]
    target_rates: dict[str, Value]

    def keyed(self) -> dict[Hashable, Value]:
        """Returns every value in one dict, under its field's name and its own key."""
        return {
            (field, key): value
            for field, values in self._asdict().items()
            for key, value in values.items()
        }

    @staticmethod
    def from_keyed(keyed: Mapping[Any, tf.Tensor]) -> "Inputs[tf.Tensor]":
        """Undoes `keyed`."""
        fields: dict[str, dict[Any, tf.Tensor]] = {field: {} for field in Inputs._fields}
        for (field, key), value in keyed.items():
            fields[field][key] = value
        return Inputs(**fields)


class Minibatch(NamedTuple):
    """What a feed makes of one update's tensors.

    Attributes:
        batch: What a loss gets.
        weight: Each example's part in a loss, `(B,)`, or `None` if only scalars are taken.
        share: How much of a whole update this is, which scales the regularizers too.
    """

    batch: Any
    weight: tf.Tensor | None = None
    share: tf.Tensor | float = 1.0


class BurstFeed(Protocol):
    """The side of a feed that the learner uses. `feeds.Feed` describes each member."""

    burst_length: int
    prioritized: bool
    may_lag: bool
    shares_steps: bool

    def set_burst_length(self, chosen: int | str, drawn_bytes: int) -> None: ...
    def steps_until_due(self) -> int: ...
    def add(self, experience: Experience) -> None: ...
    def bursts(self, step: int, flush: bool) -> Iterator[Burst]: ...
    def has_another(self) -> bool: ...
    def feedback(self, burst: Burst, results: Arrays) -> None: ...
    def probes(self) -> Iterator[Callable[[], View]]: ...
    def end_episodes(self) -> None: ...
    def cut_episodes(self) -> None: ...
    def close(self) -> None: ...
    def example(self) -> Burst: ...
    def prepare(self, shared: Tensors, step: Step) -> Tensors: ...
    def minibatch(self, tensors: Tensors) -> Minibatch: ...
    def transitions(self, tensors: Tensors) -> Minibatch: ...
    def with_observations(self, tensors: Tensors, change: Callable[[Nest], Nest]) -> Tensors: ...
    def describe(self) -> dict[str, str]: ...
