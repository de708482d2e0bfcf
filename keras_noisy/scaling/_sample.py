"""A small, even sample of the latest rows of a stream."""

from typing import Any

import numpy as np

# Its multiples fall evenly into [0, 1), and in step with no episode's length.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Sample:
    """Keeps about `size` of the last `memory` rows. It draws no random number.

    Attributes:
        count: How many rows it was given.
        columns: The kept rows of each column, oldest first.
    """

    def __init__(self, size: int) -> None:
        self.count = 0
        self.columns: dict[str, np.ndarray] = {}
        self._size = size
        self._numbers = np.zeros(0, np.int64)

    def add(self, rows: dict[str, np.ndarray], memory: float) -> None:
        first = self.count
        self.count += len(next(iter(rows.values())))
        numbers = np.arange(first, self.count)
        old = self._is_kept(self._numbers, memory)
        new = self._is_kept(numbers, memory)
        self._numbers = np.concatenate([self._numbers[old], numbers[new]])
        self.columns = {
            name: np.concatenate([self.columns.get(name, column[:0])[old], column[new]])
            for name, column in rows.items()
        }

    def drop_latest(self, count: int) -> None:
        """Leaves out those that it kept of the last `count` rows, unless it has no others."""
        is_older = self._numbers < self.count - count
        if is_older.any():
            self._numbers = self._numbers[is_older]
            self.columns = {name: column[is_older] for name, column in self.columns.items()}

    def get_state(self) -> dict[str, Any]:
        return {"count": self.count, "numbers": self._numbers, "columns": dict(self.columns)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self._numbers = np.array(state["numbers"])
        self.columns = {name: np.array(column) for name, column in state["columns"].items()}

    def _is_kept(self, numbers: np.ndarray, memory: float) -> np.ndarray:
        share = self._size / max(1, min(self.count, memory))
        return (numbers * _GOLDEN_RATIO % 1 < share) & (numbers >= self.count - memory)
