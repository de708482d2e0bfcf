"""A ring of rows, kept as one array for each column."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from keras_noisy.envs import Spaces
from keras_noisy.replay._frames import Frames, frames_from_state, frames_to_state
from keras_noisy.replay._n_step import STEP_COLUMNS
from keras_noisy.replay._setup import ColumnSpec, column_specs
from keras_noisy.replay._transition import Columns

#: Columns that hold the row number of the episode's step before and after.
LINKS = ("previous", "following")
#: The values of a link that leads to no row, and of one that led to a row which is gone.
NO_LINK = -1
DROPPED = -2

# No replay may be larger, even where the size of the memory is unknown.
_MOST_BYTES = 10**12
# What Python needs to keep a frame as a `bytes` object.
_FRAME_OVERHEAD = 48


class Storage:
    """Holds the latest `capacity` rows. Row number `k` lies in slot `k % capacity`.

    It takes no memory until `allocate` is called.

    Args:
        capacity: The most rows that it holds.
        spaces: They decide the columns.
        links: `LINKS`, if sequences are to be read.

    Attributes:
        written: How many rows were ever added.
        row_bytes: The memory that a row takes if its frames do not compress.
        columns: The rows and their links. A stack of frames is a row of references.
        notes: The rows' `STEP_COLUMNS`.
    """

    def __init__(self, capacity: int, spaces: Spaces, links: tuple[str, ...] = ()) -> None:
        self.capacity = capacity
        self.written = 0
        self.columns: Columns = {}
        self.notes: Columns = {}
        self._links = links
        self._specs = column_specs(spaces)
        self._specs |= dict.fromkeys(links, ColumnSpec((), np.dtype(np.int64)))
        self._frames: dict[str, Frames] = {}
        self.row_bytes = sum(dtype.itemsize for dtype in STEP_COLUMNS.values())
        for name in spaces.fields:
            shape, dtype = self._specs[name]
            if Frames.suits(shape, dtype):
                self._share_frames(name, Frames(shape))
        for shape, dtype in self._specs.values():
            self.row_bytes += math.prod(shape) * dtype.itemsize

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    @property
    def oldest(self) -> int:
        """The number of the oldest row that it holds."""
        return self.written - len(self)

    def allocate(self) -> None:
        memory = _memory_limit()
        if self.capacity * self.row_bytes > min(memory, _MOST_BYTES):
            if memory < _MOST_BYTES:
                raise self.too_large(f"this machine has {memory / 1e9:.1f} GB")
            raise self.too_large(f"the limit is {_MOST_BYTES / 1e9:,.0f} GB")
        try:
            columns = {
                name: np.zeros((self.capacity, *shape), dtype)
                for name, (shape, dtype) in self._specs.items()
            }
            notes = {name: np.zeros(self.capacity, dtype) for name, dtype in STEP_COLUMNS.items()}
        except MemoryError:
            raise self.too_large() from None
        self.columns = columns
        self.notes = notes

    def too_large(self, limit: str = "this process may not take so much") -> MemoryError:
        """Returns the error for a replay that does not fit."""
        needed = self.capacity * self.row_bytes
        return MemoryError(
            f"A replay of {self.capacity:,} transitions needs {needed / 1e9:,.1f} GB "
            f"({self.row_bytes:,} bytes each), and {limit}. Lower its `capacity`, or make the "
            "observations smaller or uint8."
        )

    def add(self, rows: Columns) -> np.ndarray:
        """Stores the rows with no notes and no links, and returns the slots of those that fit."""
        count = len(rows["reward"])
        skipped = max(0, count - self.capacity)
        slots = np.arange(self.written + skipped, self.written + count) % self.capacity
        values = {name: rows[name][skipped:] for name in self.columns if name not in self._links}
        for name, frames in self._frames.items():
            values[name] = frames.pack(values[name])
        for name, column in self.columns.items():
            column[slots] = values.get(name, NO_LINK)
        for column in self.notes.values():
            column[slots] = 0
        self.written += count
        return slots

    def annotate(self, values: Columns) -> None:
        """Sets notes or links of the newest rows. The last value is that of the last row."""
        count = min(len(next(iter(values.values()))), len(self))
        slots = np.arange(self.written - count, self.written) % self.capacity
        for name, value in values.items():
            column = self.columns[name] if name in self._links else self._note(name)
            column[slots] = value[len(value) - count :]

    def forget_notes(self) -> None:
        for column in self.notes.values():
            column[: len(self)] = 0

    def take(self, slots: np.ndarray, names: Iterable[str]) -> Columns:
        rows = {name: self.columns[name].take(slots, 0) for name in names}
        for name in self._frames.keys() & rows.keys():
            rows[name] = self._frames[name].unpack(rows[name])
        return rows

    def highest_source(self) -> int:
        return int(self.notes["source"][: len(self)].max(initial=0))

    def get_state(self) -> dict[str, Any]:
        columns = {name: column[: len(self)] for name, column in self.columns.items()}
        frames = {}
        for name in self._frames:
            if not name.startswith("next_"):
                frames[name] = frames_to_state([columns.pop(name), columns.pop(f"next_{name}")])
        state = {"written": self.written, "columns": columns, "frames": frames}
        notes = {name: column[: len(self)] for name, column in self.notes.items()}
        if notes["steps"].any():
            state["steps"] = notes
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes the newest rows that fit. Rows from another capacity get new numbers."""
        columns = dict(state["columns"])
        for name, frames in state["frames"].items():
            depth = self._frames[name].depth
            now, following = frames_from_state(frames)
            columns[name] = now.reshape(-1, depth)
            columns[f"next_{name}"] = following.reshape(-1, depth)
        if columns.keys() != self._specs.keys():
            raise ValueError(
                f"The saved replay holds {sorted(columns)}, not {sorted(self._specs)}."
            )
        self.allocate()  # An earlier `get_state` may still point into the old arrays.
        self.written = state["written"]
        if not self._keeps_slots(state):
            self.written = min(len(columns["reward"]), self.capacity)
            first = state["written"] - self.written
            for name in self._links:
                link = columns[name]
                columns[name] = np.select([link < 0, link < first], [link, DROPPED], link - first)
        kept = self.kept_slots(state)
        for name, column in self.columns.items():
            column[: len(self)] = columns[name][kept]
        for name, saved in state.get("steps", {}).items():
            self._note(name)[: len(self)] = saved[kept]

    def kept_slots(self, state: dict[str, Any]) -> slice | np.ndarray:
        """Returns which of a state's slots `set_state` puts into its own, in their order."""
        if self._keeps_slots(state):
            return slice(None)
        held = len(state["columns"]["reward"])
        written = state["written"]
        return np.arange(written - min(held, self.capacity), written) % held

    def _note(self, name: str) -> np.ndarray:
        """Most agents know no probabilities, so that note takes memory only once it is written."""
        if name not in self.notes:
            self.notes[name] = np.zeros(self.capacity, np.float32)
        return self.notes[name]

    def _keeps_slots(self, state: dict[str, Any]) -> bool:
        """Whether each row of a state belongs in the slot that it was saved from."""
        return len(state["columns"]["reward"]) == min(state["written"], self.capacity)

    def _share_frames(self, name: str, frames: Frames) -> None:
        """Stores an observation's column, and that of the next one, as references to `frames`."""
        for column in (name, f"next_{name}"):
            self._frames[column] = frames
            self._specs[column] = ColumnSpec((frames.depth,), np.dtype(object))
        # A step brings one new frame to a stack, and three to a colour image.
        new_frames = 3 if frames.depth == 3 else 1
        self.row_bytes += new_frames * (frames.frame_bytes + _FRAME_OVERHEAD)


def row_bytes(spaces: Spaces) -> int:
    """Returns the memory that one row of a `Uniform` takes if its frames do not compress."""
    return Storage(1, spaces).row_bytes


def _memory_limit() -> float:
    """Returns the bytes of this machine, or of this container if that is less."""
    limits = [math.inf]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", {}):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK):
            text = path.read_text().strip()
            if text.isdigit():
                limits.append(int(text))
    return min(limits)
