"""A ring of rows, kept as one array for each column."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_noisy.envs import Spaces
from keras_noisy.replay._frames import Frames, frames_from_state, frames_to_state
from keras_noisy.replay._single_steps import STEP_COLUMNS
from keras_noisy.replay._transition import Columns

#: Marks a link to a row that was evicted. -1 marks no link.
DROPPED = -2
# No replay may be larger, even where the size of the memory is unknown.
_MOST_BYTES = 10**12


class Storage:
    """Holds the latest `capacity` transitions. Row number `k` lies in slot `k % capacity`.

    Attributes:
        written: How many rows were ever added.
        row_bytes: The memory that a row takes.
        columns: What a loss gets of the rows.
        steps: Their `STEP_COLUMNS`.
    """

    def __init__(self, capacity: int, spaces: Spaces, links: tuple[str, ...] = ()) -> None:
        self.capacity, self.written, self._layout = capacity, 0, (spaces, links)
        self._specs: dict[str, Any] = {"action": (spaces.actions.shape, spaces.actions.dtype)}
        self._specs |= dict.fromkeys(("reward", "discount"), ((), np.dtype(np.float32)))
        self._specs |= dict.fromkeys(links, ((), np.dtype(np.int64)))
        self._frames: dict[str, Frames] = {}
        self.row_bytes = 0
        for name, spec in zip(spaces.fields, spaces.specs, strict=True):
            if Frames.suits(*spec):
                frames = self._frames[name] = self._frames[f"next_{name}"] = Frames(spec[0])
                spec = (frames.depth,), np.dtype(object)
                # A step brings one new frame to a stack, and three to a colour image.
                self.row_bytes += (frames.frame_bytes + 48) * (3 if frames.depth == 3 else 1)
            self._specs[name] = self._specs[f"next_{name}"] = spec
        self.row_bytes += sum(math.prod(s) * dtype.itemsize for s, dtype in self._specs.values())
        self.row_bytes += sum(dtype.itemsize for dtype in STEP_COLUMNS.values())
        self.columns: Columns = {}
        self.steps: Columns = {}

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
            steps = {name: np.zeros(self.capacity, dtype) for name, dtype in STEP_COLUMNS.items()}
        except MemoryError:
            raise self.too_large() from None
        self.columns = columns
        self.steps = steps

    def too_large(self, limit: str = "this process may not take so much") -> MemoryError:
        """Returns the error for a replay that does not fit."""
        needed = self.capacity * self.row_bytes
        return MemoryError(
            f"A replay of {self.capacity:,} transitions needs {needed / 1e9:,.1f} GB "
            f"({self.row_bytes:,} bytes each), and {limit}. Lower its `capacity`, or make the "
            "observations smaller or uint8."
        )

    def blank(self) -> "Storage":
        """Returns a like storage that holds one row of zeros."""
        blank = Storage(1, *self._layout)
        blank.allocate()
        row = {name: np.zeros_like(column) for name, column in blank.columns.items()}
        for name, frames in self._frames.items():
            row[name] = np.zeros((1, *frames.shape), np.uint8)
        blank.add(row)
        return blank

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def add(self, rows: Columns) -> np.ndarray:
        """Stores the rows, and returns their slots."""
        count = len(rows["reward"])
        kept = min(count, self.capacity)
        slots = np.arange(self.written + count - kept, self.written + count) % self.capacity
        values = {name: rows[name][count - kept :] for name in self.columns}
        for name, frames in self._frames.items():
            values[name] = frames.pack(values[name])
        for name, column in self.columns.items():
            column[slots] = values[name]
        for name, column in self.steps.items():
            column[slots] = rows[name][count - kept :] if name in rows else 0
        self.written += count
        return slots

    def take(self, slots: np.ndarray, names: Any = None) -> Columns:
        rows = {name: self.columns[name].take(slots, 0) for name in names or self.columns}
        for name in self._frames.keys() & rows.keys():
            rows[name] = self._frames[name].unpack(rows[name])
        return rows

    def take_steps(self, slots: np.ndarray) -> Columns:
        return {name: column[slots] for name, column in self.steps.items()}

    def get_state(self) -> dict[str, Any]:
        filled = {name: column[: len(self)] for name, column in self.columns.items()}
        frames = {
            name: frames_to_state([filled.pop(name), filled.pop(f"next_{name}")])
            for name in self._frames
            if not name.startswith("next_")
        }
        state = {"written": self.written, "columns": filled, "frames": frames}
        steps = {name: column[: len(self)] for name, column in self.steps.items()}
        if steps["steps"].any():
            state["steps"] = steps
        return state

    def set_state(self, state: dict[str, Any]) -> Any:
        """Takes the newest rows that fit, and returns which of the saved rows fill the slots."""
        filled = dict(state["columns"])
        for name, frames in state["frames"].items():
            for key, flat in zip((name, f"next_{name}"), frames_from_state(frames), strict=True):
                filled[key] = flat.reshape(-1, self._frames[name].depth)
        if filled.keys() != self._specs.keys():
            raise ValueError(f"The saved replay holds {sorted(filled)}, not {sorted(self._specs)}.")
        self.allocate()  # New arrays: an earlier `get_state` may still point into the old ones.
        written, held = state["written"], len(filled["reward"])
        self.written, order = written, slice(None)
        if held != min(written, self.capacity):  # From another capacity. Rows get new numbers.
            self.written = min(held, self.capacity)
            first = written - self.written
            order = np.arange(first, written) % held  # type: ignore[assignment]
            for name in self._layout[1]:
                link = filled[name]
                filled[name] = np.select([link < 0, link < first], [link, DROPPED], link - first)
        for name, column in self.columns.items():
            column[: len(self)] = filled[name][order]
        for name, saved in state.get("steps", {}).items():
            self.steps[name][: len(self)] = saved[order]
        return order


def _memory_limit() -> float:
    """Returns the bytes of this machine, or of this container if that is less."""
    limits = [math.inf]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", {}):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)
