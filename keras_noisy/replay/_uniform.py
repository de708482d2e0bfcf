"""The uniform replay, which the others build on."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_noisy._common.parts import register
from keras_noisy.replay._n_step import Joined, NStepWriter, StreamWriter
from keras_noisy.replay._replay import Replay
from keras_noisy.replay._sequences import Linker, read_sequences
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._storage import LINKS, Storage
from keras_noisy.replay._transition import Columns, Transition

if TYPE_CHECKING:
    from keras_noisy.replay._dataset import Dataset

# Spare capacity in a replay that grew for a data set, so that `fit` evicts no row at once.
_ROOM_TO_GO_ON = 100_000


class _LoggedRows(NamedTuple):
    """The rows of the last data set, which have consecutive numbers from `first` on."""

    checksum: int
    first: int
    size: int


@register
class Uniform(Replay):
    """Holds the latest transitions, and draws each with equal probability.

    `len(replay)` is the number that it holds. Row number `k` lies in slot `k % capacity`. Stacked
    uint8 frames are stored once each, and compressed without loss.

    Args:
        capacity: The most transitions that it holds.

    Examples:
        >>> agent = kn.agents.DQN(replay=kn.replay.Uniform(10_000))
        >>> len(agent.replay)
        0
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._storage: Storage | None = None

    def __len__(self) -> int:
        return 0 if self._storage is None else len(self._storage)

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            raise ValueError("Give the replay to an agent and call `agent.build_for(env)` first.")
        return self._storage

    @property
    def written(self) -> int:
        return self.storage.written

    @property
    def reads_sequences(self) -> bool:
        # Sequences are read from the storage, which would bypass a subclass's `take`.
        return type(self).take is Uniform.take

    def open(self, setup: Setup) -> None:
        super().open(setup)
        links = LINKS if setup.sequence_length else ()
        storage = Storage(self.capacity, setup.spaces, links)
        storage.allocate()
        self._storage = storage
        self._writer = StreamWriter(setup, self.steps_per_row, storage.highest_source)
        self._linker = Linker(storage)
        self._knows_steps = True
        self._logged: _LoggedRows | None = None
        # Logged rows may lie below this row number, so sequences give one-step targets there.
        self._logged_until = 0
        self._first_drawn = 0

    def add(self, batch: Transition) -> None:
        before = self.written
        super().add(batch)
        self.storage.annotate({"steps": np.ones(self.written - before, int)})

    def add_steps(self, steps: Columns, stream: Hashable) -> None:
        self._store_with_notes(self._writer.write(steps, stream))

    def end_episodes(self) -> None:
        self._store_with_notes(self._writer.flush())
        self._linker.end_episodes()
        super().end_episodes()

    def store(self, rows: Columns) -> np.ndarray:
        return self.storage.add(rows)

    def take(self, slots: np.ndarray) -> Columns:
        return self.storage.take(slots, self.setup.columns)

    def read(self, slots: np.ndarray, weights: np.ndarray | None) -> Columns:
        if not self.setup.sequence_length:
            return super().read(slots, weights)
        columns = read_sequences(self.storage, self.setup, slots, self._logged_until)
        if weights is not None:
            columns["weight"] *= weights[..., None]
        return columns

    def draw_only_from(self, row: int) -> None:
        self._first_drawn = min(row, self.written - 1)

    def add_dataset(self, data: "Dataset") -> bool:
        logged = self._logged
        if logged and logged.checksum == data.log.checksum and logged.first >= self.storage.oldest:
            return False
        self.end_episodes()
        self._make_room(len(data))
        self._logged = None
        first = self.written
        # A longer target would count the logger's later actions as the agent's own.
        writer = NStepWriter(self.setup, n_step=1, first_source=self.storage.highest_source() + 1)
        for steps in data.log.steps_with_targets(self.setup.spaces):
            self._store_with_notes(writer.write(steps))
        self._logged = _LoggedRows(data.log.checksum, first, self.written - first)
        self._logged_until = self.written
        return True

    def sample_logged(self, shape: tuple[int, int]) -> Columns:
        assert self._logged is not None
        numbers = self._logged.first + self.setup.rng.integers(self._logged.size, size=shape)
        weights = np.ones(shape, np.float32) if self.prioritized else None
        return self.read(numbers % self.capacity, weights)

    def grow(self, capacity: int) -> None:
        state = self.get_state()
        before = self._capacity
        self._capacity = capacity
        try:
            self.open(self.setup)
        except MemoryError:
            self._capacity = before
            self.open(self.setup)
            raise
        finally:
            self.set_state(state)

    def describe(self) -> str:
        full = self.capacity * self.storage.row_bytes
        return f"{super().describe()}, {full / 1e6:,.1f} MB when full"

    def get_state(self) -> dict[str, Any]:
        state = self.storage.get_state()
        if self._logged:
            state["logged"] = list(self._logged)
        if self._logged_until:
            state["logged_until"] = self._logged_until
        if self._first_drawn:
            state["first_drawn"] = self._first_drawn
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        self.storage.set_state(state)
        self._knows_steps = True
        # Rows from a replay of another capacity have got lower numbers.
        shift = state["written"] - self.written
        self._logged = None
        if "logged" in state and not shift:
            self._logged = _LoggedRows(*state["logged"])
        self._logged_until = max(0, state.get("logged_until", 0) - shift)
        self._first_drawn = max(0, state.get("first_drawn", 0) - shift)

    def _checked_draw(
        self, shape: tuple[int, int], step: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        slots, weights = super()._checked_draw(shape, step)
        if self._first_drawn <= self.storage.oldest:
            return slots, weights
        is_earlier = (slots - self._first_drawn) % self.capacity >= self.written - self._first_drawn
        later = self.setup.rng.integers(self._first_drawn, self.written, shape) % self.capacity
        if weights is not None:
            weights = np.where(is_earlier, np.float32(1), weights)
        return np.where(is_earlier, later, slots), weights

    def _store_with_notes(self, transitions: Iterable[Joined]) -> None:
        """Stores rows, and notes beside them which steps they were made of."""
        for joined in transitions:
            expected = self.written + len(joined.ends_episode)
            self.store(joined.rows)
            if self.written != expected:
                self._lose_track_of_steps()
            if self._knows_steps:
                self.storage.annotate(joined.notes)
            if self.setup.sequence_length:
                self._linker.link(joined)

    def _lose_track_of_steps(self) -> None:
        """A subclass has left rows out or added some, so a row's neighbours are not known."""
        if self.setup.sequence_length:
            raise ValueError(
                "A recurrent agent's sequences need each step once, and "
                f"`{type(self).__name__}.store` kept another number of rows than it got."
            )
        if self._knows_steps:
            self._knows_steps = False
            self.storage.forget_notes()

    def _make_room(self, rows: int) -> None:
        needed = len(self) + rows
        if self.setup.may_grow and needed > self.capacity:
            self.grow(needed + min(self.capacity, _ROOM_TO_GO_ON))
        elif rows > self.capacity:
            raise ValueError(
                f"The data set has {rows:,} rows, and {self} cannot hold them all. "
                "Raise its `capacity`, or pass `replay=None` for one that makes room."
            )
