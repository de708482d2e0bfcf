"""Labelled states with their counts, for each problem, and the file that holds them."""

import os
import zlib
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box

from keras_noisy._common.costs import LEAST_CAP
from keras_noisy._common.paths import PathLike
from keras_noisy.envs import MASK, Spaces, View
from keras_noisy.replay import Dataset
from keras_noisy.runtime import Arrays
from keras_noisy.saving import OtherKindError, atomic_path, read_state, write_state

_KIND = "data set"


class Examples:
    """One problem's data. Each example is stored as the bytes of a `row`, with a count.

    Attributes:
        owner: Identifies the problem. `None` for examples from a file that records no owner.
        fixed: The parts of the observation that are a `Box` with equal bounds, such as a
            planning problem's wiring. They are not stored in the rows.
        row: The other fields of a view, then `costs` and `dead_end_cost`, or a `Box`'s `action`.
        counts: In how many epochs each example was seen.
    """

    def __init__(self, spaces: Spaces, owner: str | None = None) -> None:
        self.spaces = spaces
        self.owner = owner
        self.fixed: Arrays = {
            field: leaf.space.low
            for field, leaf in zip(spaces.fields, spaces.leaves, strict=False)
            if isinstance(leaf.space, Box) and np.array_equal(leaf.space.low, leaf.space.high)
        }
        columns = [
            (field, dtype, shape)
            for field, (shape, dtype) in zip(spaces.fields, spaces.specs, strict=True)
            if field not in self.fixed
        ]
        actions = spaces.actions
        example = actions.labels(np.zeros((1, *actions.shape), actions.dtype), True, LEAST_CAP)
        labels = [(name, "float32", column.shape[1:]) for name, column in example.items()]
        self.row = np.dtype(columns + labels)
        self.counts: dict[bytes, int] = {}
        # The rows as an array, and the running sum of their counts. It is made for `draw`.
        self._table: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def form(self) -> Hashable:
        """A key that is equal for problems whose examples can share a forward pass."""
        fixed = tuple((field, part.tobytes()) for field, part in self.fixed.items())
        return sizes_of(self.spaces), fixed

    def checksum(self) -> int:
        total = 0
        for row in self.counts:
            total = zlib.crc32(row, total)
        return total

    def key(self, view: View) -> bytes:
        """Returns the observation's bytes, which start its row. `view` has one observation."""
        pairs = zip(self.spaces.fields, view, strict=True)
        return b"".join(array.tobytes() for field, array in pairs if field not in self.fixed)

    def add(self, rows: Iterable[bytes]) -> None:
        for row in rows:
            self.counts[row] = self.counts.get(row, 0) + 1
        self._table = None

    def include(self, other: "Examples") -> None:
        """Merges in the examples of `other`. Merging twice is the same as merging once."""
        for row, count in other.counts.items():
            self.counts[row] = max(count, self.counts.get(row, 0))
        self._table = None

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Returns rows, each drawn in proportion to its count."""
        if self._table is None:
            self._table = (self._rows(), np.cumsum(list(self.counts.values())))
        rows, running_counts = self._table
        tickets = rng.integers(running_counts[-1], size=shape)
        return rows[np.searchsorted(running_counts, tickets, side="right")]

    def view(self, indices: np.ndarray) -> View:
        """Returns the observations and masks of some examples, with their fixed parts."""
        stored = list(self.counts)
        rows = np.frombuffer(b"".join(stored[index] for index in indices), self.row)
        columns = {name: column.copy() for name, column in columns_of(rows).items()}
        for field, part in self.fixed.items():
            columns[field] = np.repeat(part[None], len(rows), axis=0)
        return [columns[field] for field in self.spaces.fields]

    def get_state(self) -> dict[str, Any]:
        return {
            "spaces": self.spaces.get_config(),
            "columns": columns_of(self._rows()),
            "counts": np.array([*self.counts.values()], np.int64),
            "owner": self.owner,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        examples = cls(Spaces.from_config(state["spaces"]), state["owner"])
        rows = examples.pack(state["columns"], count=len(state["counts"]))
        examples.counts = dict(zip(rows, state["counts"].tolist(), strict=True))
        return examples

    def pack(self, columns: Arrays, count: int) -> list[bytes]:
        """Returns the bytes of `count` rows, given a column for each field of `row`."""
        rows = np.zeros(count, self.row)
        for name, column in columns_of(rows).items():
            column[:] = columns[name]
        return rows.view(f"V{rows.itemsize}").tolist()

    def _rows(self) -> np.ndarray:
        return np.frombuffer(b"".join(self.counts), self.row)


Labels = dict[str, Examples]


def columns_of(rows: np.ndarray) -> Arrays:
    """Returns each field of an array of `Examples.row`."""
    return {name: rows[name] for name in rows.dtype.names or ()}


def sizes_of(spaces: Spaces) -> Hashable:
    """Returns a key of everything in `spaces` that a traced policy depends on."""
    leaves = []
    for leaf in spaces.leaves:
        # The range of a discrete part decides its encoding. The bounds of a `Box` do not.
        choices = str(leaf.space) if leaf.choices else None
        leaves.append((leaf.path, leaf.space.shape, leaf.space.dtype.name, choices))
    return tuple(leaves), str(spaces.actions.space), spaces.mask_key


def to_state(dataset: Labels) -> list[dict[str, Any]]:
    """Returns a list, not a dict, so that user-chosen names never become keys in the file."""
    return [{"name": name, **examples.get_state()} for name, examples in dataset.items()]


def from_state(state: list[dict[str, Any]]) -> Labels:
    return {entry["name"]: Examples.from_state(entry) for entry in state}


def write_dataset(dataset: Labels, path: PathLike) -> None:
    with atomic_path(path) as partial:
        write_state(partial, _KIND, to_state(dataset))


def from_logged(data: Dataset, owner: str, mask_key: str | None) -> Examples:
    """Returns each step's observation, labelled with the action that was taken."""
    key = MASK if mask_key == "auto" else mask_key
    info = {key: None} if data.action_masks is not None and key else {}
    spaces = Spaces.detect(data.observation_space, data.action_space, info, mask_key)
    examples = Examples(spaces, owner)
    for steps in data.log.steps(examples.spaces):
        columns = {name: column[:, 0] for name, column in steps.items()}
        taken = columns["action"]
        legal = columns.get(MASK, True)
        columns |= examples.spaces.actions.labels(taken, legal, LEAST_CAP)
        examples.add(examples.pack(columns, count=len(taken)))
    return examples


def read_dataset(
    given: Dataset | PathLike,
    name: str,
    owner: str,
    mask_key: str | None,
) -> Labels:
    """Takes a `kn.Dataset`, which gets `name` and `owner`, or the path of either kind of data."""
    if isinstance(given, Dataset):
        return {name: from_logged(given, owner, mask_key)}
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            "`dataset` must be a `kn.Dataset`, or a path that its `save` or `save_dataset` wrote. "
            f"Received: {given!r:.200}"
        )
    try:
        state = read_state(given, _KIND)
    except OtherKindError:
        return read_dataset(Dataset.load(given), name, owner, mask_key)
    try:
        return from_state(state)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"Cannot read '{given}': its contents are damaged ({error!r}).") from error
