"""Passes many arrays to a compiled function as few: each argument costs about 25 µs."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

Key = TypeVar("Key", bound=Hashable)

# Past this size, copying an array into the pack costs more than an argument of its own.
_LARGE_BYTES = 1 << 18
# TensorFlow's kernels expect a tensor to start at a multiple of this many bytes.
_ALIGNMENT = 64


class Packing(Generic[Key]):
    """Lays arrays of fixed shapes end to end, in one flat array for each dtype.

    Args:
        specs: The shape and the dtype of each array.

    Attributes:
        flats: The flat arrays.
        views: A view into `flats` for each array. Writing to the views fills the pack.
    """

    def __init__(self, specs: Mapping[Key, tuple[tuple[int, ...], np.dtype]]) -> None:
        groups: dict[Hashable, list[Key]] = defaultdict(list)
        for key, (shape, dtype) in specs.items():
            if math.prod(shape) * dtype.itemsize > _LARGE_BYTES:
                groups[key].append(key)
            else:
                groups[dtype.num].append(key)
        self._groups = list(groups.values())
        self.flats: list[np.ndarray] = []
        self.views: dict[Key, np.ndarray] = {}
        for keys in self._groups:
            shapes = [specs[key][0] for key in keys]
            sizes = [math.prod(shape) for shape in shapes]
            flat = _aligned_zeros(sum(sizes), dtype=specs[keys[0]][1])
            self.flats.append(flat)
            pieces = np.split(flat, np.cumsum(sizes)[:-1])
            for key, piece, shape in zip(keys, pieces, shapes, strict=True):
                self.views[key] = piece.reshape(shape)

    def shared_tensors(self) -> list[tf.Tensor]:
        """Returns a tensor on the memory of each of `flats`, which so needs no copy for a call."""
        return [tf.experimental.dlpack.from_dlpack(flat.__dlpack__()) for flat in self.flats]

    def pack(self, tensors: Mapping[Key, tf.Tensor]) -> list[tf.Tensor]:
        """Returns the flat tensors that `unpack` takes."""
        return [
            flatten([tensors[key] for key in keys], flat.dtype)
            for keys, flat in zip(self._groups, self.flats, strict=True)
        ]

    def unpack(self, flats: Sequence[tf.Tensor]) -> dict[Key, tf.Tensor]:
        """Returns the tensors that `flats` hold."""
        tensors = {}
        for keys, flat in zip(self._groups, flats, strict=True):
            pieces = tf.split(flat, [self.views[key].size for key in keys])
            for key, piece in zip(keys, pieces, strict=True):
                tensors[key] = _reshaped(piece, self.views[key].shape)
        return tensors


def flatten(tensors: Sequence[tf.Tensor], dtype: DTypeLike | tf.DType) -> tf.Tensor:
    """Joins tensors into one vector of `dtype`."""
    vectors = []
    for tensor in tensors:
        tensor = tf.cast(tensor, dtype)
        vectors.append(tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1]))
    return tf.concat(vectors, 0)


def _aligned_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    memory = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size * dtype.itemsize].view(dtype)


def _reshaped(vector: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """Adds no op for a vector that has the shape already, since each op takes time to trace."""
    return vector if len(shape) == 1 else tf.reshape(vector, shape)
