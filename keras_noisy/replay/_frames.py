"""Stores stacked images one frame at a time, each frame once and compressed."""

import math
from typing import Any

import lz4.block
import numpy as np

from keras_noisy.saving import ByteRows

# For a smaller frame, the overhead of a Python object outweighs the saving.
_SMALLEST_FRAME = 1024
# Equal frames are found among the last few thousand: enough for many environments and steps.
_RECENT_FRAMES = 2048


class Frames:
    """Turns images into rows of references to shared `bytes`, and back.

    Frames are matched by content, so nothing is assumed about how an environment stacks them, and
    Python frees a frame when the last transition that shows it is overwritten.

    LZ4 loses nothing, and unpacks several times faster than zlib. A saved state has plain frames.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._axis = _stack_axis(shape)
        self.depth = shape[self._axis]
        self._frame_shape = shape[: self._axis] + shape[self._axis + 1 :]
        self.frame_bytes = math.prod(self._frame_shape)
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    @staticmethod
    def suits(shape: tuple[int, ...], dtype: np.dtype) -> bool:
        if dtype != np.uint8 or len(shape) < 3:
            return False
        return math.prod(shape) // shape[_stack_axis(shape)] >= _SMALLEST_FRAME

    def pack(self, images: np.ndarray) -> np.ndarray:
        """Returns an object array of shape `(len(images), depth)`."""
        stacks = np.moveaxis(images, self._axis + 1, 1)
        references = np.empty(len(images) * self.depth, object)
        references[:] = [self._shared(frame.tobytes()) for stack in stacks for frame in stack]
        return references.reshape(-1, self.depth)

    def unpack(self, references: np.ndarray) -> np.ndarray:
        """Returns images whose frames lie one after another in memory, whatever their shape.

        Interleaving the frames would take six times as long, and a burst takes them as they lie.
        """
        frames = map(lz4.block.decompress, references.ravel().tolist())
        # `bytes.join` would first hold every frame a second time, which is several times slower.
        joined = np.fromiter(frames, dtype=(np.void, self.frame_bytes), count=references.size)
        stacks = joined.view(np.uint8).reshape(*references.shape, *self._frame_shape)
        leading = references.ndim - 1
        return np.moveaxis(stacks, leading, leading + self._axis)

    def _shared(self, frame: bytes) -> bytes:
        compressed = lz4.block.compress(frame)
        if len(self._recent) >= _RECENT_FRAMES:
            self._older = self._recent
            self._recent = {}
        return self._recent.setdefault(compressed, self._older.get(compressed, compressed))


def frames_to_state(references: list[np.ndarray]) -> dict[str, Any]:
    """Numbers the distinct frames of some object arrays."""
    numbers: dict[bytes, int] = {}
    indices = [
        np.array([numbers.setdefault(frame, len(numbers)) for frame in array.flat], np.int64)
        for array in references
    ]
    return {"frames": ByteRows(list(numbers), decode=lz4.block.decompress), "indices": indices}


def frames_from_state(state: dict[str, Any]) -> list[np.ndarray]:
    """Returns the object arrays, flat."""
    rows = state["frames"]
    frames = np.empty(rows.shape[0], object)
    if isinstance(rows, ByteRows):
        frames[:] = rows.rows
    else:
        frames[:] = [lz4.block.compress(row.tobytes()) for row in rows]
    return [frames[indices] for indices in state["indices"]]


def _stack_axis(shape: tuple[int, ...]) -> int:
    """Returns the axis along which the frames of one image are stacked."""
    has_channels_last = len(shape) == 3 and shape[-1] <= shape[0]
    return 2 if has_channels_last else 0
