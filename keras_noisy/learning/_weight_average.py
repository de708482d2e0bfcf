"""A running average of the acting network's weights, which stands in for them between epochs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_noisy.runtime import Snapshot, WeightsVersion

# An average would lag behind a young network, which improves with every burst. So it begins after
# these updates, or after its own span if that is shorter. It then spans at most this share.
_FIRST_UPDATES = 2000
_SHARE_OF_UPDATES = 0.1
# Reading the weights after each update would cost more than the update.
_UPDATES_BETWEEN_READS = 64
_FEWEST_READS_IN_SPAN = 25

#: The values of some weights, by each weight's `id`.
Known = dict[int, np.ndarray]


@dataclasses.dataclass
class _State:
    """`latest` holds the weights that training left, while the network holds `mean`."""

    mean: list[np.ndarray] = dataclasses.field(default_factory=list)
    latest: list[np.ndarray] = dataclasses.field(default_factory=list)
    begun_at: int = 0
    read_at: int = 0


class WeightAverage:
    """Evens out the jitter of the updates, which makes a greedy policy come and go.

    Training never sees the average. So how often it is shown changes no update.

    Args:
        network: Its trainable weights are averaged.
        span: The time constant of the average, in updates. `None` keeps no average.
        version: Is advanced when the weights are swapped.
    """

    def __init__(self, network: keras.Model, span: int | None, version: WeightsVersion) -> None:
        self._network = network
        self._span = span
        self._version = version
        self._snapshot = Snapshot(network.weights, WeightsVersion())
        self._state = _State()

    def add(self, updates: int, get_known: Callable[[], Known] = dict) -> None:
        """Counts the present weights, which are those after so many updates in all.

        `get_known` gives the values that the caller has already, which saves a read.
        """
        state = self._state
        if state.latest:  # These updates began from the average.
            self.forget()
            return
        if self._span is None or updates < min(_FIRST_UPDATES, self._span):
            return
        between_reads = min(_UPDATES_BETWEEN_READS, self._span / _FEWEST_READS_IN_SPAN)
        if updates < state.read_at + between_reads:
            return
        weights = self._read(get_known())
        if _shapes(weights) != _shapes(state.mean):
            self._state = _State(mean=weights, begun_at=updates, read_at=updates)
            return
        new_updates = updates - state.read_at
        span = min(self._span, _SHARE_OF_UPDATES * updates, updates - state.begun_at + new_updates)
        rate = min(1.0, new_updates / span)
        state.mean = [
            mean + rate * (weight - mean) for mean, weight in zip(state.mean, weights, strict=True)
        ]
        state.read_at = updates

    @contextlib.contextmanager
    def forgetting_if_changed(self) -> Iterator[None]:
        """Stands round what may put the weights into other units, which no average can mix."""
        before = self._read() if self._state.mean else []
        yield
        if before and not _are_equal(before, self._read()):
            self.forget()

    def show(self) -> None:
        """Puts the average into the network."""
        state = self._state
        if not state.mean or state.latest:
            return
        weights = self._read()
        if _shapes(weights) == _shapes(state.mean):
            state.latest = weights
            self._write(state.mean)

    def resume(self) -> None:
        """Undoes `show`. If a weight was assigned or frozen since, the network stays as it is."""
        state = self._state
        if not state.latest:
            return
        if _are_equal(self._read(), state.mean):
            self._write(state.latest)
            state.latest = []
        else:
            self.forget()

    def forget(self) -> None:
        self._state = _State()

    def get_state(self) -> dict[str, Any]:
        """Returns its entries of the agent's state."""
        return {"average": dict(vars(self._state))} if self._state.mean else {}

    def set_state(self, state: dict[str, Any]) -> None:
        self._state = _State(**state.get("average", {}))

    def _read(self, known: Known | None = None) -> list[np.ndarray]:
        weights = self._network.trainable_weights
        if not (known and all(id(weight) in known for weight in weights)):
            # A snapshot reads in one call, where Keras takes a third of a millisecond a weight.
            # It holds none of a large network, whose updates take far longer than that.
            snapshot = self._snapshot
            snapshot.version.advance()
            known = dict(zip(map(id, snapshot.variables), snapshot.values(), strict=True))
        return [known[id(x)] if id(x) in known else np.asarray(x.numpy()) for x in weights]

    def _write(self, values: list[np.ndarray]) -> None:
        for weight, value in zip(self._network.trainable_weights, values, strict=True):
            weight.value.assign(value, read_value=False)  # Keras's checks would triple the time.
        self._version.advance()


def _shapes(arrays: list[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _are_equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))
