"""Keeps the last value that each running episode's `info` gave for some keys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

#: The `info` entry that says whether an episode has reached its goal. It is always read.
SUCCESS = "is_success"

#: A row, a key and its number.
Entry = tuple[int, str, float]


class EpisodeInfos:
    """Reads `SUCCESS` and the user's `info_keys` from the `info` of each step.

    Reading changes nothing, and may refuse a value. `keep` then stores what was read.

    Attributes:
        asked: The user's `info_keys`.
        given: The keys that any step has had so far.
    """

    def __init__(self, num_envs: int, info_keys: Sequence[str] = ()) -> None:
        self.given: tuple[str, ...] = ()
        self.asked = tuple(info_keys)
        self._keys = tuple(dict.fromkeys([*info_keys, SUCCESS]))
        self._latest: list[dict[str, float]] = [{} for _ in range(num_envs)]

    def read_each(self, infos: Sequence[Any]) -> list[Entry]:
        """Reads an `info` for each row."""
        entries = []
        for key in self._keys:
            for row, info in enumerate(infos):
                if info and key in info:
                    entries += self._entry(row, key, info[key])
        return entries

    def read_batch(self, info: Mapping[str, Any], ended: Sequence[int]) -> list[Entry]:
        """Reads a `VectorEnv`'s `info`. A row that was reset at once has `final_info`."""
        rows: Iterable[int] = range(len(self._latest))
        final = info.get("final_info")
        if not isinstance(final, Mapping):
            return self._read_rows(info, rows)
        going_on = [row for row in rows if row not in ended]
        return self._read_rows(info, going_on) + self._read_rows(final, ended)

    def keep(self, entries: list[Entry], valid: Sequence[bool] | np.ndarray) -> None:
        """Stores the entries of the rows that made a transition."""
        for row, key, number in entries:
            if valid[row]:
                self._latest[row][key] = number
                if key not in self.given:
                    self.given = (*self.given, key)

    def take(self, row: int) -> dict[str, float]:
        """Returns the values of a row's episode, which has ended, and forgets them."""
        values = self._latest[row]
        self._latest[row] = {}
        return values

    def clear(self) -> None:
        self._latest = [{} for _ in self._latest]

    def _read_rows(self, info: Mapping[str, Any], rows: Iterable[int]) -> list[Entry]:
        entries = []
        for key in self._keys:
            if key not in info:
                continue
            values = info[key]
            if _length(values) != len(self._latest):
                self._refuse(key, f"have a number for each of {len(self._latest)} rows", values)
                continue
            has_it = info.get(f"_{key}")
            for row in rows:
                if has_it is None or has_it[row]:
                    entries += self._entry(row, key, values[row])
        return entries

    def _entry(self, row: int, key: str, value: Any) -> list[Entry]:
        """Returns the entry, or none for a value that is `None`."""
        if value is None:
            return []
        number = _as_number(value)
        if number is None:
            self._refuse(key, "be one number", value)
            return []
        return [(row, key, number)]

    def _refuse(self, key: str, expected: str, value: object) -> None:
        """An environment may mean anything by a key that the user has not asked for."""
        if key in self.asked:
            raise ValueError(
                f"`info[{key!r}]` must {expected}, since it is in `info_keys`. "
                f"Received: {value!r:.200}."
            )


def _length(values: Any) -> int | None:
    if isinstance(values, Mapping | str):
        return None
    try:
        return len(values)
    except TypeError:
        return None


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        return None
