"""Links stored steps to their neighbours, and reads them back as sequences."""

import numpy as np

from keras_noisy.envs import MASK
from keras_noisy.replay._n_step import Joined, n_step_sums
from keras_noisy.replay._setup import Setup
from keras_noisy.replay._storage import NO_LINK, Storage
from keras_noisy.replay._transition import Columns


class Linker:
    """Links each stored step to the steps before and after it in its episode."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # For each source whose episode is open, the number of its latest row.
        self._latest: dict[int, int] = {}

    def link(self, joined: Joined) -> None:
        """Takes the steps that were stored last."""
        storage = self._storage
        sources = joined.notes["source"].tolist()
        first = storage.written - len(sources)
        previous = np.full(len(sources), NO_LINK)
        following = np.full(len(sources), NO_LINK)
        oldest = storage.oldest
        for index, ends_episode in enumerate(joined.ends_episode.tolist()):
            number = first + index
            before = self._latest.pop(sources[index], NO_LINK)
            previous[index] = before
            if before >= first:
                following[before - first] = number
            elif before >= oldest:
                storage.columns["following"][before % storage.capacity] = number
            if not ends_episode:
                self._latest[sources[index]] = number
        storage.annotate({"previous": previous, "following": following})

    def end_episodes(self) -> None:
        self._latest = {}


def read_sequences(
    storage: Storage, setup: Setup, slots: np.ndarray, logged_until: int = 0
) -> Columns:
    """Reads a stretch of one episode around each drawn slot.

    A stretch has up to `burn_in + sequence_length` steps, and is padded at its end. Its first
    `burn_in` steps only warm the state up, unless the episode starts there and the state is exact.

    Args:
        storage: Holds linked single steps.
        setup: The replay's.
        slots: The drawn slots, of any shape.
        logged_until: Rows with a lower number get one-step targets.

    Returns:
        Columns of shape `(*slots.shape, time, ...)`. Observations have one more step and no `next_`
        column: `bootstrap` is the index of each step's next observation. `weight` is 1 for the
        steps that count, and else 0.
    """
    fields = setup.spaces.fields
    window, size = _windows(storage, setup, slots.ravel())
    rows = storage.take(window, [*fields, "action", "reward", "discount"])
    final = storage.take(window[:, -1], setup.spaces.next_fields)
    batch = np.arange(len(window))
    time = np.arange(window.shape[1])
    for name in fields:
        rows[name] = np.concatenate((rows[name], rows[name][:, -1:]), 1)
        rows[name][batch, size] = final[f"next_{name}"]

    newest = storage.written - 1
    numbers = newest - (newest - window) % storage.capacity
    goes_on = (time + 1 < size[:, None]) & (numbers >= logged_until)
    rows["reward"], rows["discount"], last = n_step_sums(
        rewards=rows["reward"].ravel(),
        discounts=rows["discount"].ravel(),
        goes_on=goes_on.ravel(),
        first=np.arange(window.size).reshape(window.shape),
        n_step=setup.n_step,
    )
    bootstrap = last % len(time) + 1

    starts_episode = storage.columns["previous"][window[:, 0]] == NO_LINK
    start = np.where(starts_episode, 0, np.minimum(setup.burn_in, size - 1))
    counts = (time >= start[:, None]) & (time < size[:, None])
    rows["weight"] = counts.astype(np.float32)
    rows["bootstrap"] = bootstrap.astype(np.int32)
    if MASK in rows:
        rows[f"next_{MASK}"] = rows[MASK][batch[:, None], bootstrap]
        rows[MASK] = rows[MASK][:, :-1]
    return {name: column.reshape(*slots.shape, *column.shape[1:]) for name, column in rows.items()}


def _windows(storage: Storage, setup: Setup, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each stretch's slots, padded with its last one, and its true size."""
    length = setup.sequence_length or 1
    # The drawn step may lie anywhere in its stretch, so that all steps are learned alike.
    ahead = setup.rng.integers(length, size=len(slots))
    for step in range(length - 1):
        number = storage.columns["following"][slots]
        slots = np.where((number >= 0) & (step < ahead), number % storage.capacity, slots)
    backwards = [slots]
    size = np.ones(len(slots), int)
    for _ in range(setup.burn_in + length - 1):
        number = storage.columns["previous"][backwards[-1]]
        is_held = number >= storage.oldest
        backwards.append(np.where(is_held, number % storage.capacity, backwards[-1]))
        size += is_held
    order = np.maximum(size[:, None] - 1 - np.arange(len(backwards)), 0)
    return np.take_along_axis(np.stack(backwards, 1), order, 1), size
