"""A host copy of the weights that an agent acts with."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.runtime._compiling import on_arrays, trace
from keras_noisy.runtime._packing import flatten

# Past this many weights, copying them after each burst costs more than acting in NumPy saves.
_MOST_WEIGHTS = 1_000_000


class WeightsVersion:
    """Counts the changes of an agent's weights. Whoever writes a weight calls `advance`.

    A user can assign a Keras variable without telling the agent. So the agent also advances the
    version when one of its methods is called, and after a callback has run.
    """

    def __init__(self) -> None:
        self.number = 0

    def advance(self) -> None:
        self.number += 1


class _Copy(NamedTuple):
    """The values that the variables had at one version. Threads replace both fields at once."""

    version: int
    values: list[np.ndarray]


_UNREAD = _Copy(version=-1, values=[])


class Snapshot:
    """Holds the values of some variables in NumPy, and reads them again when the version moves.

    Attributes:
        source: All the variables that it was given.
        variables: Those that it holds: the floats, or none if they are too many.
        is_held: Whether a burst is changing the variables, so that it keeps their earlier values.
    """

    def __init__(self, variables: Sequence[keras.Variable], version: WeightsVersion) -> None:
        self.source = list(variables)
        self.version = version
        self.variables = [v for v in variables if v.dtype in ("float32", "float64")]
        if sum(math.prod(v.shape) for v in self.variables) > _MOST_WEIGHTS:
            self.variables = []
        self.dtype = np.result_type("float32", *(v.dtype for v in self.variables))
        self.is_held = False
        self._held_version = 0
        # Keras takes microseconds to give a variable's shape, and `publish` runs after every burst.
        self._layout: list[tuple[slice, tuple[int, ...], np.dtype]] = []
        start = 0
        for variable in self.variables:
            end = start + math.prod(variable.shape)
            self._layout.append(
                (slice(start, end), tuple(variable.shape), np.dtype(variable.dtype))
            )
            start = end
        self._reader: Callable[[], list[np.ndarray]] | None = None
        self._copy = _UNREAD

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process reads its own variables, with its own trace."""
        return vars(self) | {"_reader": None, "_copy": _UNREAD, "is_held": False}

    def values(self) -> list[np.ndarray]:
        """Returns one array for each variable. The list is the same object until they change."""
        copy = self._copy
        version = self.version.number
        if copy.version == version or self.is_held:
            return copy.values
        if self._reader is None:
            self._reader = on_arrays(trace(self.flat, []))
        copy = _Copy(version, self._split(self._reader()[0]))
        self._copy = copy
        return copy.values

    def flat(self) -> tf.Tensor:
        """Returns the variables as one vector, for a compiled function to hand back."""
        return flatten([v.value for v in self.variables] or [[]], self.dtype)

    def publish(self, flat: np.ndarray) -> None:
        """Advances the version for a writer that has the new value of `flat()`, to save a read."""
        self.version.advance()
        self._copy = _Copy(self.version.number, self._split(flat))

    def by_id(self, flat: np.ndarray) -> dict[int, np.ndarray]:
        """Returns what a value of `flat()` holds for each variable, by the variable's `id`."""
        return dict(zip(map(id, self.variables), self._split(flat), strict=True))

    def hold(self) -> None:
        """Keeps the present values until `release`, whatever is written meanwhile."""
        self.values()
        self._held_version = self._copy.version
        self.is_held = True

    def release(self, flat: np.ndarray | None) -> None:
        """Ends a `hold`. `flat` is what the burst handed back, or `None` if it failed."""
        self.is_held = False
        had_other_writers = self.version.number != self._held_version
        if flat is None or had_other_writers:
            self.version.advance()
        else:
            self.publish(flat)

    def _split(self, flat: np.ndarray) -> list[np.ndarray]:
        return [
            flat[span].reshape(shape).astype(dtype, copy=False)
            for span, shape, dtype in self._layout
        ]
