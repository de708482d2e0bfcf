"""Passes the many narrow columns of a batch as one, since XLA compiles a kernel for each input."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_MOST_COLUMNS_APART = 16
# A wider column is not worth the copying.
_WIDEST = 256


class _Group(NamedTuple):
    """The key of a joined column."""

    dtype: np.dtype
    batch_size: int


class JoinedColumns:
    """Joins columns of shape `(updates, batch, ...)` along their last axis, if they are many."""

    def __init__(self, columns: Mapping[Hashable, np.ndarray]) -> None:
        groups: dict[_Group, dict[Hashable, tuple[int, ...]]] = defaultdict(dict)
        for key, column in columns.items():
            if column.ndim > 1 and math.prod(column.shape[2:]) <= _WIDEST:
                groups[_Group(column.dtype, column.shape[1])][key] = column.shape[1:]
        self._groups = {
            group: shapes for group, shapes in groups.items() if len(shapes) > _MOST_COLUMNS_APART
        }

    def join(self, columns: Mapping[Hashable, np.ndarray]) -> dict[Hashable, np.ndarray]:
        joined = dict(columns)
        for group, shapes in self._groups.items():
            members = [joined.pop(key) for key in shapes]
            flat = [column.reshape(*column.shape[:2], -1) for column in members]
            joined[group] = np.concatenate(flat, axis=2)
        return joined

    def split(self, row: Mapping[Hashable, tf.Tensor]) -> dict[Hashable, tf.Tensor]:
        """Undoes `join`, for the tensors of one update."""
        apart = dict(row)
        for group, shapes in self._groups.items():
            widths = [math.prod(shape[1:]) for shape in shapes.values()]
            pieces = tf.split(apart.pop(group), widths, axis=1)
            for (key, shape), piece in zip(shapes.items(), pieces, strict=True):
                apart[key] = piece if piece.shape == shape else tf.reshape(piece, shape)
        return apart
