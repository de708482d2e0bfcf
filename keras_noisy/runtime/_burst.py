"""Runs many updates in one call into TensorFlow."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy.runtime._compiling import eagerly_on_arrays, on_arrays, trace
from keras_noisy.runtime._interrupts import compiling
from keras_noisy.runtime._packing import Packing, flatten
from keras_noisy.runtime._snapshot import Snapshot

Arrays = dict[str, np.ndarray]
Tensors = dict[str, tf.Tensor]
#: Opens a block around a burst's updates, and gives every variable that they may change.
Guard = Callable[[], contextlib.AbstractContextManager[Sequence[keras.Variable]]]

# Past this size, a matrix product sums a weight several times faster than XLA's reduction.
_MOST_TO_REDUCE = 16_384


class NonFiniteUpdateError(FloatingPointError):
    """A burst gave a loss or a weight that is not finite, and was undone."""


class BurstRunner:
    """Loops over `update` inside one compiled function, and undoes a burst that diverges.

    A burst has one padded shape and a count given at run time, so a short one does not recompile.

    Args:
        update: Makes one update from its row of each input, and from the shared inputs. It
            returns tensors of fixed shapes, `"loss"` among them. If `"stop"` is one and is
            true, the burst ends after this update.
        length: The most updates in a burst.
        guard: Says what to put back if the burst diverges.
        snapshot: Says which weights the burst hands back, in the same call.
        prepare: Turns the shared inputs into what `update` gets of them, once a burst.
        mode: `"xla"`, `"graph"` or `"eager"`.
        prefetched: Inputs whose row is copied out one update ahead. XLA otherwise fuses the
            indexing into each kernel that reads the row, and cannot vectorise that kernel. It
            pays for a row that is broadcast over a weight matrix, as noise is.
    """

    def __init__(
        self,
        update: Callable[[Tensors], Tensors],
        *,
        length: int,
        guard: Guard,
        snapshot: Snapshot,
        mode: str,
        prepare: Callable[[Tensors], Tensors] = dict,
        prefetched: Collection[str] = (),
    ) -> None:
        self._update, self._prepare, self._prefetched = update, prepare, prefetched
        self._length, self._mode = length, mode
        self._guard, self._snapshot = guard, snapshot
        self._function: Any = None
        self._result_shapes: dict[str, list[int]] = {}

    @property
    def is_compiled(self) -> bool:
        return self._function is not None and self._mode != "eager"

    def run(self, inputs: Arrays, shared: Arrays) -> tuple[Arrays, np.ndarray]:
        """Makes one update for each row of `inputs`.

        Returns:
            Their results, stacked, and the new weights for `snapshot.set`.

        Raises:
            NonFiniteUpdateError: Every guarded variable is then as it was before the call.
        """
        if self._function is None:
            with compiling() if self._mode != "eager" else contextlib.nullcontext():
                self._build(inputs, shared)
                return self.run(inputs, shared)  # XLA compiles at the first call.
        views = self._packing.views
        count = len(next(iter(inputs.values())))
        views["count"][...] = count
        for name, rows in inputs.items():
            views[name][:count] = rows
        for name, value in shared.items():
            views[name][...] = value
        [flat] = self._function(*self._packing.flats)

        width = sum(math.prod(shape) for shape in self._result_shapes.values())
        count, end = int(flat[1]), 2 + self._length * width
        table, results, start = flat[2:end].reshape(self._length, width)[:count], {}, 0
        for name, shape in self._result_shapes.items():
            size = math.prod(shape)
            results[name] = table[:, start : start + size].reshape(count, *shape)
            start += size
        if not flat[0]:
            bad = results["loss"][~np.isfinite(results["loss"])]
            reason = f"the loss is {bad[0]}" if len(bad) else "a weight overflowed"
            raise NonFiniteUpdateError(reason)
        return results, flat[end:]

    def _build(self, inputs: Arrays, shared: Arrays) -> None:
        # The count is a float so that it shares an argument with the other floats.
        specs: dict[str, Any] = {"count": ((), np.dtype("float32"))}
        specs |= {name: ((self._length, *x.shape[1:]), x.dtype) for name, x in inputs.items()}
        specs |= {name: (x.shape, x.dtype) for name, x in shared.items()}
        self._packing = Packing(specs)
        self._names = list(inputs), list(shared)
        if self._mode == "eager":
            self._function = eagerly_on_arrays(self._burst)
        else:
            self._function = on_arrays(trace(self._burst, self._packing.flats, self._mode == "xla"))

    def _burst(self, *flats: tf.Tensor) -> tf.Tensor:
        tensors, dtype = self._packing.unpack(flats), self._snapshot.dtype
        with self._guard() as guarded:
            before = [tf.identity(variable.value) for variable in guarded]
            done, table = self._loop(tensors, dtype)
            # One check after the loop is far cheaper than a branch in each update.
            watched = [table[:, 0], *(v.value for v in guarded if "float" in v.dtype)]
            total = tf.add_n([tf.cast(_zero_if_finite(value), dtype) for value in watched])
            finite = tf.math.is_finite(total)
            for variable, value in zip(guarded, before, strict=True):
                variable.assign(tf.where(finite, variable.value, value))
        return flatten([finite, done, table, self._snapshot.flat()], dtype)

    def _loop(self, tensors: Tensors, dtype: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the number of updates that it made, and a row of results for each."""
        row_names, shared_names = self._names
        count = tf.cast(tensors["count"], tf.int32)
        shared = self._prepare({name: tensors[name] for name in shared_names})

        def fetch(index: Any, ahead: bool) -> Tensors:
            names = [name for name in row_names if (name in self._prefetched) == ahead]
            return {name: tf.gather(tensors[name], index) for name in names}

        def step(index: Any, fetched: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
            results = self._update(shared | fetched | fetch(index, ahead=False))
            go_on = tf.logical_not(results.pop("stop", False))
            results = {"loss": results.pop("loss"), **results}
            self._result_shapes = {name: value.shape.as_list() for name, value in results.items()}
            return flatten(list(results.values()), dtype), go_on

        def body(index: Any, _: Any, fetched: Tensors, rows: tf.TensorArray) -> tuple[Any, ...]:
            row, go_on = step(index, fetched)
            following = fetch(tf.minimum(index + 1, self._length - 1), ahead=True)
            return index + 1, go_on, following, rows.write(index, row)

        if self._length == 1:
            return count, step(0, fetch(0, ahead=True))[0][None]
        done, _, _, rows = tf.while_loop(
            lambda index, go_on, *_: (index < count) & go_on,
            body,
            (0, True, fetch(0, ahead=True), tf.TensorArray(dtype, self._length)),
            parallel_iterations=1,
        )
        return done, rows.stack()


def _zero_if_finite(value: tf.Tensor) -> tf.Tensor:
    """Returns 0, or NaN if any entry is not finite."""
    if len(value.shape) > 1 and value.shape.num_elements() > _MOST_TO_REDUCE:
        rows = tf.reshape(value, (-1, value.shape[-1]))
        shrink = tf.constant(2.0**-40, rows.dtype, (1, rows.shape[0]))  # No finite sum overflows.
        value = shrink @ rows
    return tf.reduce_sum(value * 0)
