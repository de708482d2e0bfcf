"""Runs many updates in one call into TensorFlow."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common.interrupts import compiling
from keras_noisy.runtime._compiling import PlacedFunction, eagerly_on_arrays, trace
from keras_noisy.runtime._devices import HOST
from keras_noisy.runtime._joined_columns import JoinedColumns
from keras_noisy.runtime._options import Mode
from keras_noisy.runtime._packing import Packing, flatten
from keras_noisy.runtime._snapshot import Snapshot

Arrays = dict[str, np.ndarray]
Tensors = dict[str, tf.Tensor]
#: The inputs of an update, under keys that only the caller interprets.
Keyed = dict[Hashable, tf.Tensor]
#: Opens a block around a burst's updates, and gives every variable that they may change.
Guard = Callable[[], contextlib.AbstractContextManager[Sequence[keras.Variable]]]

# Past this size, a matrix product sums a weight several times faster than XLA's reduction.
_MOST_TO_REDUCE = 16_384
# The key of the number of updates, which equals no key of the caller's.
_COUNT = object()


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
        mode: How the burst runs.
        prepare: Turns the shared inputs into what `update` gets of them, once a burst.
        prefetched: Inputs whose row is copied out one update ahead. XLA otherwise fuses the
            indexing into each kernel that reads the row, and cannot vectorise that kernel. It
            pays for a row that is broadcast over a weight matrix, as noise is.
    """

    def __init__(
        self,
        update: Callable[[Keyed], Tensors],
        *,
        length: int,
        guard: Guard,
        snapshot: Snapshot,
        mode: Mode,
        prepare: Callable[[Keyed], Keyed] = dict,
        prefetched: Collection[Hashable] = (),
    ) -> None:
        self._update = update
        self._length = length
        self._guard = guard
        self._snapshot = snapshot
        self._mode = mode
        self._prepare = prepare
        self._prefetched = prefetched
        self._function: Callable[[], list[np.ndarray]] | None = None
        self._result_shapes: dict[str, list[int]] = {}

    @property
    def is_compiled(self) -> bool:
        return self._function is not None and self._mode != "eager"

    def run(
        self,
        rows: Mapping[Hashable, np.ndarray],
        shared: Mapping[Hashable, np.ndarray],
        on_begin: Callable[[], None] = lambda: None,
    ) -> tuple[Arrays, np.ndarray]:
        """Makes one update for each row of the arrays in `rows`.

        `on_begin` is called once the inputs are packed, just before TensorFlow takes over.

        Returns:
            The results of the updates, stacked, and the new weights for `snapshot.publish`.

        Raises:
            NonFiniteUpdateError: Every guarded variable is then as it was before the call.
        """
        if self._function is None:
            with contextlib.nullcontext() if self._mode == "eager" else compiling():
                self._build(rows, shared)
                return self.run(rows, shared, on_begin)  # XLA compiles at the first call.
        views = self._packing.views
        count = len(next(iter(rows.values())))
        views[_COUNT][...] = count
        for key, values in self._columns.join(rows).items():
            self._rows[key][:count] = values
        for key, value in shared.items():
            views[key][...] = value
        on_begin()
        [flat] = self._function()
        return self._read(flat)

    def _read(self, flat: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Takes apart the vector that `_burst` returns."""
        is_finite = flat[0]
        count = int(flat[1])
        width = sum(math.prod(shape) for shape in self._result_shapes.values())
        table_end = 2 + self._length * width
        table = flat[2:table_end].reshape(self._length, width)[:count]
        results = {}
        start = 0
        for name, shape in self._result_shapes.items():
            end = start + math.prod(shape)
            results[name] = table[:, start:end].reshape(count, *shape)
            start = end
        if not is_finite:
            bad = results["loss"][~np.isfinite(results["loss"])]
            raise NonFiniteUpdateError(
                f"the loss is {bad[0]}" if len(bad) else "a weight overflowed"
            )
        return results, flat[table_end:]

    def _build(
        self, rows: Mapping[Hashable, np.ndarray], shared: Mapping[Hashable, np.ndarray]
    ) -> None:
        # The count is a float so that it shares an argument with the other floats.
        specs: dict[Hashable, tuple[tuple[int, ...], np.dtype]] = {
            _COUNT: ((), np.dtype("float32"))
        }
        # A row is packed in the order in which it lies in memory, and the update turns it back.
        self._axes: dict[Hashable, list[int]] = {}
        self._columns = JoinedColumns({k: x for k, x in rows.items() if k not in self._prefetched})
        for key, values in self._columns.join(rows).items():
            order = _memory_order(values[0])
            self._axes[key] = np.argsort(order).tolist()
            specs[key] = (self._length, *(values.shape[1 + axis] for axis in order)), values.dtype
        specs |= {key: (x.shape, x.dtype) for key, x in shared.items()}
        self._packing = Packing(specs)
        self._rows = {
            key: self._packing.views[key].transpose(0, *(1 + axis for axis in axes))
            for key, axes in self._axes.items()
        }
        self._shared_keys = list(shared)
        if self._mode == "eager":
            self._function = functools.partial(eagerly_on_arrays(self._burst), *self._packing.flats)
        else:
            concrete = trace(self._burst, self._packing.flats, jit=self._mode == "xla")
            placed = PlacedFunction(concrete)
            # Another device would copy a shared tensor once, and never see it change.
            is_on_host = placed.device == HOST
            arguments = self._packing.shared_tensors() if is_on_host else self._packing.flats
            self._function = functools.partial(placed.to_arrays, *arguments)

    def _burst(self, *flats: tf.Tensor) -> tf.Tensor:
        tensors = self._packing.unpack(flats)
        with self._guard() as guarded:
            before = [variable.value.read_value() for variable in guarded]
            done, table = self._loop(tensors)
            after = [variable.value.value() for variable in guarded]
            # One check after the loop is far cheaper than a branch in each update.
            is_finite = _all_finite([table[:, 0], *after])
            for variable, old, new in zip(guarded, before, after, strict=True):
                variable.value.assign(tf.where(is_finite, new, old), read_value=False)
        return flatten([is_finite, done, table, self._snapshot.flat()], self._snapshot.dtype)

    def _loop(self, tensors: Keyed) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the number of updates that it made, and a row of results for each."""
        dtype = self._snapshot.dtype
        count = tf.cast(tensors[_COUNT], tf.int32)
        shared = self._prepare({key: tensors[key] for key in self._shared_keys})
        early_keys = [key for key in self._rows if key in self._prefetched]
        late_keys = [key for key in self._rows if key not in self._prefetched]

        def prefetch(index: tf.Tensor) -> list[tf.Tensor]:
            return [tf.gather(tensors[key], index) for key in early_keys]

        def update(index: tf.Tensor, fetched: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            early = dict(zip(early_keys, fetched, strict=True))
            late = {key: tf.gather(tensors[key], index) for key in late_keys}
            row = {key: _transposed(x, self._axes[key]) for key, x in (early | late).items()}
            results = self._update(shared | self._columns.split(row))
            goes_on = tf.logical_not(results.pop("stop", False))
            results = {"loss": results.pop("loss"), **results}
            self._result_shapes = {name: value.shape.as_list() for name, value in results.items()}
            return flatten(list(results.values()), dtype), goes_on

        def body(
            index: tf.Tensor, _: tf.Tensor, fetched: list[tf.Tensor], table: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], tf.TensorArray]:
            row, goes_on = update(index, fetched)
            following = prefetch(tf.minimum(index + 1, self._length - 1))
            return index + 1, goes_on, following, table.write(index, row)

        if self._length == 1:
            row, _ = update(0, prefetch(0))
            return count, row[None]
        done, _, _, table = tf.while_loop(
            cond=lambda index, goes_on, *_: (index < count) & goes_on,
            body=body,
            loop_vars=(0, True, prefetch(0), tf.TensorArray(dtype, self._length)),
            parallel_iterations=1,
        )
        return done, table.stack()


def _memory_order(array: np.ndarray) -> list[int]:
    """Returns the axes from the one with the longest stride to the one with the shortest."""
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _transposed(tensor: tf.Tensor, axes: list[int]) -> tf.Tensor:
    return tensor if axes == sorted(axes) else tf.transpose(tensor, axes)


def _all_finite(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Whether every entry of the float tensors is finite. It uses few ops, to trace quickly."""
    by_dtype: dict[tf.DType, list[tf.Tensor]] = {}
    for tensor in tensors:
        if tensor.dtype.is_floating:
            by_dtype.setdefault(tensor.dtype, []).append(_shrunk(tensor))
    totals = []
    for dtype, group in by_dtype.items():
        # Zero times an entry is 0, or NaN if the entry is not finite.
        zero = tf.zeros((), dtype)
        axes = {
            rank: tf.constant(np.arange(rank)) for rank in sorted({x.shape.rank for x in group})
        }
        sums = [tf.reduce_sum(tf.multiply(x, zero), axes[x.shape.rank]) for x in group]
        totals.append(tf.cast(tf.add_n(sums), tf.float32))
    return tf.math.is_finite(tf.add_n(totals))


def _shrunk(tensor: tf.Tensor) -> tf.Tensor:
    """Sums the rows of a large tensor, so that the result is finite exactly if the tensor is."""
    if tensor.shape.rank < 2 or tensor.shape.num_elements() <= _MOST_TO_REDUCE:
        return tensor
    rows = tf.reshape(tensor, (-1, tensor.shape[-1]))
    factors = tf.constant(2.0**-40, rows.dtype, (1, rows.shape[0]))  # No finite sum overflows.
    return factors @ rows
