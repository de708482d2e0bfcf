"""A host copy of the weights that an agent acts with."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.runtime._compiling import on_arrays, trace
from keras_noisy.runtime._packing import flatten

# Past this many weights, copying them after each burst costs more than acting in NumPy saves.
_MOST_WEIGHTS = 1_000_000


class Snapshot:
    """Holds the values of `variables` in NumPy. Whoever changes them calls `set` or `expire`.

    Attributes:
        source: All the variables that it was given. It holds only floats, and only a few.
        is_held: Whether a burst is changing them, so that it keeps the values from before.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self.source, self.is_held, self._is_stale = list(variables), False, False
        floats = [v for v in variables if v.dtype in ("float32", "float64")]
        small = sum(math.prod(v.shape) for v in floats) <= _MOST_WEIGHTS
        self.variables = floats if small else []
        self.dtype = np.result_type("float32", *(v.dtype for v in self.variables))
        edges = itertools.accumulate((math.prod(v.shape) for v in self.variables), initial=0)
        # Keras takes microseconds to give a variable's shape, and `set` runs after every burst.
        self._layout = [
            (slice(*span), tuple(v.shape), np.dtype(v.dtype))
            for v, span in zip(self.variables, itertools.pairwise(edges), strict=True)
        ]
        self._reader: Any = None
        self._values: list[np.ndarray] | None = None

    def flat(self) -> tf.Tensor:
        """Returns the variables as one vector, for a compiled function to hand back."""
        return flatten([v.value for v in self.variables] or [[]], self.dtype)

    def set(self, flat: np.ndarray) -> list[np.ndarray]:
        """Takes the value of `flat()`, and returns it as `values` does."""
        values = self._values = [
            flat[span].reshape(shape).astype(dtype, copy=False)
            for span, shape, dtype in self._layout
        ]
        return values

    def expire(self) -> None:
        """Makes the next use read the variables again."""
        if self.is_held:
            self._is_stale = True
        else:
            self._values = None

    def hold(self) -> None:
        self.values()
        self.is_held, self._is_stale = True, False

    def release(self, flat: np.ndarray | None) -> None:
        """Ends a `hold`, with what the burst handed back, if it went well."""
        self.is_held = False
        if flat is None or self._is_stale:
            self.expire()
        else:
            self.set(flat)

    def values(self) -> list[np.ndarray]:
        """Returns one array for each variable: the same list, until they change."""
        if (values := self._values) is not None:  # Another thread may expire them at any time.
            return values
        self._reader = self._reader or on_arrays(trace(self.flat, []))
        return self.set(self._reader()[0])
