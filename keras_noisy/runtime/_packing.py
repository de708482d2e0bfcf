"""Passes many arrays to a compiled function as few: each argument costs about 25 µs."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import tensorflow as tf

# Past this size, copying an array into the pack costs more than an argument of its own.
_LARGE_BYTES = 1 << 18


class Packing:
    """Lays named arrays of fixed shapes end to end, in one flat array for each dtype."""

    def __init__(self, specs: dict[str, tuple[tuple[int, ...], np.dtype]]) -> None:
        groups: dict[Any, list[str]] = defaultdict(list)
        for name, (shape, dtype) in specs.items():
            large = math.prod(shape) * dtype.itemsize > _LARGE_BYTES
            groups[name if large else dtype.num].append(name)
        self.flats: list[np.ndarray] = []
        #: Views into `flats`: writing to them fills the pack.
        self.views: dict[str, np.ndarray] = {}
        self._groups = list(groups.values())
        for names in self._groups:
            sizes = [math.prod(specs[name][0]) for name in names]
            self.flats.append(np.zeros(sum(sizes), specs[names[0]][1]))
            pieces = np.split(self.flats[-1], np.cumsum(sizes)[:-1])
            for name, piece in zip(names, pieces, strict=True):
                self.views[name] = piece.reshape(specs[name][0])

    def pack(self, tensors: dict[str, Any]) -> list[tf.Tensor]:
        """Returns the flat tensors that `unpack` takes."""
        return [
            flatten([tensors[name] for name in names], flat.dtype)
            for names, flat in zip(self._groups, self.flats, strict=True)
        ]

    def unpack(self, flats: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
        """Returns the named tensors that `flats` hold."""
        tensors = {}
        for names, flat in zip(self._groups, flats, strict=True):
            pieces = tf.split(flat, [self.views[name].size for name in names])
            for name, piece in zip(names, pieces, strict=True):
                tensors[name] = tf.reshape(piece, self.views[name].shape)
        return tensors


def flatten(tensors: list[Any], dtype: Any) -> tf.Tensor:
    """Joins tensors into one vector of `dtype`."""
    return tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0)
