"""An off-policy agent's replay, with the writers that fill it and the draws that read it."""

import numpy as np

from keras_noisy.agents._collector import Experience
from keras_noisy.envs._spaces import Spaces
from keras_noisy.replay import Uniform
from keras_noisy.replay._n_step import NStepWriter
from keras_noisy.replay._sequences import LINKS, SequenceReader, SequenceWriter
from keras_noisy.replay._transition import Columns


class Memory:
    """Stores experience as n-step transitions, or as sequences if `sequence_length` is given."""

    def __init__(
        self,
        replay: Uniform,
        spaces: Spaces,
        rng: np.random.Generator,
        *,
        gamma: float,
        n_step: int,
        sequence_length: int | None,
        burn_in: int,
    ) -> None:
        replay._open(spaces, rng, LINKS if sequence_length else ())
        self.replay, self.storage = replay, replay._opened()
        self._spaces, self._gamma, self._n_step = spaces, gamma, n_step
        self._writers: dict[int, NStepWriter] = {}
        self._reader = None
        if sequence_length:
            self._sequences = spaces, sequence_length, burn_in, n_step
            self._reader = SequenceReader(self.storage, *self._sequences)

    def store(self, experience: Experience) -> None:
        steps, actions = experience.columns, self._spaces.actions
        if actions.continuous:  # What the environment executed.
            steps = steps | {"action": np.clip(steps["action"], actions.low, actions.high)}
        if experience.stream not in self._writers:
            self._writers[experience.stream] = (
                SequenceWriter(self._gamma, self.storage)
                if self._reader
                else NStepWriter(self._n_step, self._gamma)
            )
        self.replay._add(self._writers[experience.stream].write(steps))

    def end_episodes(self) -> None:
        while self._writers:
            if rows := self._writers.popitem()[1].flush():
                self.replay._add(rows)

    def draw(self, batches: int, size: int, step: int) -> tuple[np.ndarray, Columns]:
        """Returns the slots `(batches, size)` of some minibatches, and their columns."""
        slots, weight = self.replay._draw(batches, size, step)
        rng = self.replay._rng
        columns = self._reader.read(slots, rng) if self._reader else self.storage.take(slots)
        if weight is not None:
            columns["weight"] = columns["weight"] * weight[..., None] if self._reader else weight
        return slots, columns

    def example(self, size: int) -> Columns:
        """Returns a minibatch of zeros."""
        storage, slots = self.storage.blank(), np.zeros(size, int)
        if not self._reader:
            return storage.take(slots)
        return SequenceReader(storage, *self._sequences).read(slots, np.random.default_rng(0))
