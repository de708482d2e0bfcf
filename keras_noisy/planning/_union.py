"""Joins several problems into one with no connection between its parts.

The network then runs once for all of them. A pass for each would make the traced update, and
the time to compile it, grow with the number of problems.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

Tensor = Any
Wiring = Mapping[str, Tensor]


def places(wirings: Sequence[Wiring], keys: Sequence[str]) -> list[np.ndarray]:
    """Returns each problem's item indices in the union, ordered by table and then by problem."""
    parts: list[list[int]] = [[] for _ in wirings]
    start = 0
    for key in keys:
        for part, wiring in zip(parts, wirings, strict=True):
            count = wiring[key].shape[0] if key in wiring else 0
            part.extend(range(start, start + count))
            start += count
    return [np.array(part, np.int32) for part in parts]


def join_items(features: Sequence[Tensor], places: list[np.ndarray]) -> Tensor:
    order = np.argsort(np.concatenate(places)).astype(np.int32)
    return ops.take(ops.concatenate(features, 0), order, axis=0)


def join_tables(
    wirings: Sequence[Wiring], keys: Sequence[str], places: list[np.ndarray]
) -> dict[str, Tensor]:
    """Stacks the tables of each key. `places` gives the new indices of the items they point to."""
    padding = np.int32(sum(map(len, places)))
    joined = {}
    for key in keys:
        tables = [
            ops.take(np.append(new_indices, padding), wiring[key], axis=0)
            for wiring, new_indices in zip(wirings, places, strict=True)
            if key in wiring
        ]
        if tables:
            longest = max(table.shape[-1] for table in tables)
            joined[key] = ops.concatenate([_widen(x, longest, padding) for x in tables], 0)
    return joined


def _widen(table: Tensor, length: int, padding: np.int32) -> Tensor:
    if table.shape[-1] == length:
        return table
    filler = np.full((*table.shape[:-1], length - table.shape[-1]), padding)
    return ops.concatenate([table, filler], -1)
