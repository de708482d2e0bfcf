"""Folds the linear ops that follow a matrix product into its kernel and its bias.

A dueling head, the mean of a layer normalisation and the scale of the returns are such ops. Once
folded, they run when the weights or the held noise change, and not at every step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.runtime._program import Program, Stage

# Folding into a larger kernel takes longer than it saves until the weights change.
_MOST_KERNEL_ENTRIES = 20_000
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")
_RESHAPES = ("ExpandDims", "Reshape", "Squeeze")


class _Affine(NamedTuple):
    """The slots of a value that equals `source @ kernel + offset`.

    Attributes:
        source: A matrix that changes at each call.
        kernel: It has the value's shape, but with a row for each column of `source`.
        offset: The value where `source` is 0.
    """

    source: int
    kernel: int
    offset: int


class Folding:
    """Follows the ops of a graph, and offers `program` one product in place of each linear run."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._forms: dict[int, _Affine] = {}

    def follow(
        self, op: tf.Operation, function: Callable[..., np.ndarray], slots: list[int], result: int
    ) -> None:
        """Takes an op whose translation `function` gave `result` of `slots`."""
        program = self._program
        changing = [slot for slot in slots if not program.is_fixed(slot)]
        sources = {self._forms[slot].source if slot in self._forms else None for slot in changing}
        if len(sources) != 1:
            return
        [source] = sources
        if source is None:
            if self._is_product_with_kernel(op, slots):
                zeros = program.store(np.zeros_like(program.values[result]), Stage.CONSTANT)
                self._forms[result] = _Affine(slots[0], kernel=slots[1], offset=zeros)
            return
        rows, columns = program.shape(source)
        shape = program.shape(result)
        if shape[:1] != (rows,):
            return
        kernel = self._kernel(op, function, slots, shape)
        if kernel is None or program.shape(kernel) != (columns, *shape[1:]):
            return
        offsets = [self._forms[slot].offset if slot in changing else slot for slot in slots]
        form = _Affine(source, kernel, offset=program.call(function, *offsets))
        self._forms[result] = form
        program.offer(result, self._evaluate(form))

    def _is_product_with_kernel(self, op: tf.Operation, slots: list[int]) -> bool:
        if op.type != "MatMul" or op.get_attr("transpose_a") or op.get_attr("transpose_b"):
            return False
        kernel = self._program.values[slots[1]]
        is_small = kernel.dtype.kind == "f" and kernel.size <= _MOST_KERNEL_ENTRIES
        return is_small and self._program.is_fixed(slots[1])

    def _kernel(
        self,
        op: tf.Operation,
        function: Callable[..., np.ndarray],
        slots: list[int],
        shape: tuple[int, ...],
    ) -> int | None:
        """Returns the kernel of the op's result, or `None` unless the op is linear in each row."""
        program = self._program
        kernels = [self._forms[slot].kernel for slot in slots if slot in self._forms]
        fixed = [slot for slot in slots if slot not in self._forms]
        is_first = slots[0] in self._forms
        if op.type in _RESHAPES:
            return program.call(lambda kernel: kernel.reshape(-1, *shape[1:]), *kernels)
        if op.type in ("Mean", "Sum") and _keeps_rows(op):
            return program.call(function, *kernels)
        if any(len(program.shape(kernel)) != len(shape) for kernel in kernels):
            return None
        if op.type in _SUMS:
            if not fixed:
                return program.call(function, *kernels)
            is_subtracted = op.type == "Sub" and not is_first
            return program.call(np.negative, *kernels) if is_subtracted else kernels[0]
        if fixed and (op.type == "Mul" or (op.type == "RealDiv" and is_first)):
            factors = program.shape(fixed[0])
            is_same_for_rows = len(factors) < len(shape) or factors[0] == 1
            return program.call(function, *kernels, *fixed) if is_same_for_rows else None
        if self._is_product_with_kernel(op, slots):
            return program.call(function, *kernels, *fixed)
        return None

    def _evaluate(self, form: _Affine) -> int:
        program = self._program
        shape = program.shape(form.offset)
        if len(shape) == 2:
            product = program.call(np.ndarray.dot, form.source, form.kernel)
        else:
            matrix = program.call(lambda kernel: kernel.reshape(len(kernel), -1), form.kernel)
            flat = program.call(np.ndarray.dot, form.source, matrix)
            product = program.call(lambda values: values.reshape(shape), flat)
        return program.call(np.add, product, form.offset)


def _keeps_rows(reduction: tf.Operation) -> bool:
    axes = tf.get_static_value(reduction.inputs[1])
    return axes is not None and bool(np.all(axes % reduction.inputs[0].shape.rank))
