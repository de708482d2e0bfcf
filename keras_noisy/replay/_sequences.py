"""Stores steps with links to their neighbours, and reads them back as sequences."""

import numpy as np

from keras_noisy.envs import MASK, Spaces
from keras_noisy.replay._n_step import NStepWriter, n_step_sums
from keras_noisy.replay._storage import Storage
from keras_noisy.replay._transition import Columns

#: Columns that hold the row number of the episode's step before and after, or -1.
LINKS = ("previous", "following")


class SequenceWriter(NStepWriter):
    """Gives one-step transitions with their links. Add them to `storage` at once."""

    def __init__(self, gamma: float, storage: Storage, first_source: int = 1) -> None:
        super().__init__(1, gamma, first_source)
        self._storage = storage
        self._open_rows: dict[int, int] = {}

    def write(self, steps: Columns) -> Columns:
        rows, storage = super().write(steps), self._storage
        valid, first = steps["valid"], storage.written
        ended = (steps["terminated"] | steps["truncated"])[valid].tolist()
        previous, following = np.full((2, len(ended)), -1)
        for index, env in enumerate(valid.nonzero()[1].tolist()):
            before = previous[index] = self._open_rows.get(env, -1)
            if before >= first:
                following[before - first] = first + index
            elif before >= max(0, first - storage.capacity):
                storage.columns["following"][before % storage.capacity] = first + index
            self._open_rows[env] = -1 if ended[index] else first + index
        return rows | {"previous": previous, "following": following}


class SequenceReader:
    """Reads a stretch of one episode around each drawn slot.

    A stretch has up to `burn_in + length` steps, and is padded at its end. Its first `burn_in`
    steps only warm the state up, unless the episode starts there and the state is exact.
    """

    def __init__(self, storage: Storage, spaces: Spaces, length: int, burn_in: int, n_step: int):
        self._storage, self._spaces = storage, spaces
        self._length, self._burn_in, self._n_step = length, burn_in, n_step

    def read(self, slots: np.ndarray, rng: np.random.Generator, logged_until: int = 0) -> Columns:
        """Returns columns of shape `(*slots.shape, width, ...)`.

        Observations and masks have one more step, and no `next_` twin: `bootstrap` is the index
        of each step's next observation. `weight` is 1 for the steps that count, and else 0.
        Rows with a number below `logged_until` get one-step targets.
        """
        storage, spaces = self._storage, self._spaces
        window, size = self._window(slots.ravel(), rng)
        rows = storage.take(window, [*spaces.fields, "action", "reward", "discount", "previous"])
        final = storage.take(window[:, -1], spaces.next_fields)
        batch, time = np.arange(len(window)), np.arange(window.shape[1])
        for name in spaces.fields:
            rows[name] = np.concatenate((rows[name], rows[name][:, -1:]), 1)
            rows[name][batch, size] = final[f"next_{name}"]

        newest = storage.written - 1
        numbers = newest - (newest - window) % storage.capacity
        goes_on = (time + 1 < size[:, None]) & (numbers >= logged_until)
        flat = rows["reward"].ravel(), rows["discount"].ravel(), goes_on.ravel()
        first = np.arange(window.size).reshape(window.shape)
        reward, discount, last = n_step_sums(*flat, first, self._n_step)
        last = last % len(time)
        start = np.where(rows.pop("previous")[:, 0] == -1, 0, np.minimum(self._burn_in, size - 1))
        counts = (time >= start[:, None]) & (time < size[:, None])
        rows |= {"reward": reward, "discount": discount, "weight": counts.astype(np.float32)}
        rows["bootstrap"] = (last + 1).astype(np.int32)
        if MASK in rows:
            rows[f"next_{MASK}"] = rows[MASK][batch[:, None], last + 1]
            rows[MASK] = rows[MASK][:, :-1]
        return {name: x.reshape(*slots.shape, *x.shape[1:]) for name, x in rows.items()}

    def _window(self, slots: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns each stretch's slots, padded with its last one, and its true size."""
        storage = self._storage
        previous, following = (storage.columns[name] for name in LINKS)
        # The drawn step may lie anywhere in its stretch, so that all steps are learned alike.
        ahead = rng.integers(self._length, size=len(slots))
        for step in range(self._length - 1):
            row = following[slots]
            slots = np.where((row >= 0) & (step < ahead), row % storage.capacity, slots)
        backwards, size = [slots], np.ones(len(slots), int)
        for _ in range(self._burn_in + self._length - 1):
            row = previous[backwards[-1]]
            kept = row >= storage.written - len(storage)
            backwards.append(np.where(kept, row % storage.capacity, backwards[-1]))
            size += kept
        order = np.maximum(size[:, None] - 1 - np.arange(len(backwards)), 0)
        return np.take_along_axis(np.stack(backwards, 1), order, 1), size
