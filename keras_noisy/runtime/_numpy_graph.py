"""Runs a traced TensorFlow graph as a list of NumPy calls."""

import math
from collections.abc import Sequence
from operator import is_not
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.runtime._folding import Folding
from keras_noisy.runtime._numpy_ops import ELEMENTWISE, RULES, Node, UntranslatableError, unchanged
from keras_noisy.runtime._program import Program, Stage, run
from keras_noisy.runtime._reuse import ConcreteFunction
from keras_noisy.runtime._snapshot import Snapshot

# In multiply-adds, counting any other op as ten for each element. Past this, the 200 µs of a
# call into TensorFlow no longer dominate.
_MOST_WORK = 4_000_000


class _Prepared(NamedTuple):
    """The slots, with all values that follow from these weights and these held arguments."""

    weights: list[np.ndarray]
    held: Sequence[np.ndarray | None]
    values: list[np.ndarray]


class NumpyGraph:
    """A concrete function that returns a list of tensors, translated op by op.

    Args:
        concrete: The traced function.
        examples: Arguments for it. Translation evaluates each op on them, to learn its shape.
        snapshot: Supplies the values of the variables that it reads.
        held: How many of the last arguments are often the very arrays of the call before. Their
            contents must never change.

    Raises:
        UntranslatableError: If an op is not in the table, or TensorFlow would be faster.
    """

    def __init__(
        self,
        concrete: ConcreteFunction,
        examples: Sequence[np.ndarray],
        snapshot: Snapshot,
        held: int = 0,
    ) -> None:
        self._snapshot = snapshot
        self._first_held = len(examples) - held
        self._arity = len(examples)
        weights = snapshot.values()
        self._program = Program()
        for index, example in enumerate(examples):
            self._program.store(example, Stage.CALL if index < self._first_held else Stage.HELD)
        for weight in weights:
            self._program.store(weight, Stage.WEIGHTS)
        self._folding = Folding(self._program)
        self._work = 0

        graph = concrete.graph
        self._slots = {tensor.name: slot for slot, tensor in enumerate(graph.inputs[: self._arity])}
        captured = graph.inputs[self._arity :]
        for value, tensor in zip(concrete.captured_inputs, captured, strict=True):
            self._slots[tensor.name] = self._capture(value)
        needed = _needed_ops(graph)
        for op in graph.get_operations():
            if op.type in ("Placeholder", "NoOp"):
                continue
            if op.name in needed:
                self._translate(op)
            elif op.op_def.is_stateful and op.type not in RULES:
                raise UntranslatableError(f"the op {op.type} has a side effect")
        outputs = [self._slots[tensor.name] for tensor in graph.outputs]
        self._instructions, self._outputs = self._program.finish(outputs)
        self._each_call = self._instructions[Stage.CALL]
        self._prepared = _Prepared(weights, held=(None,) * held, values=self._program.values)

    @property
    def calls(self) -> int:
        """The NumPy calls that it makes while the weights and the held arguments stay the same."""
        return len(self._each_call)

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        # Each call works on a copy of the slots, so that several threads may call at once.
        known, held, values = self._prepared
        weights = self._snapshot.values()
        values = values.copy()
        values[: self._arity] = arguments
        if weights is not known or (held and any(map(is_not, held, arguments[self._first_held :]))):
            if weights is not known:
                values[self._arity : self._arity + len(weights)] = weights
                run(self._instructions[Stage.WEIGHTS], values)
            run(self._instructions[Stage.HELD], values)
            self._prepared = _Prepared(weights, arguments[self._first_held :], values.copy())
        run(self._each_call, values)
        return [values[slot] for slot in self._outputs]

    def _capture(self, value: tf.Tensor) -> int:
        if value.dtype != tf.resource:
            return self._program.store(np.asarray(value), Stage.CONSTANT)
        for index, variable in enumerate(self._snapshot.variables):
            if variable.value.handle is value:
                return self._arity + index
        raise UntranslatableError("its weights are too many, or are not float Keras weights")

    def _translate(self, op: tf.Operation) -> None:
        for output, tensor in enumerate(op.outputs):
            if not (tensor.dtype.is_integer or tensor.dtype in (tf.float32, tf.float64, tf.bool)):
                raise UntranslatableError(f"it computes in {tensor.dtype.name}")
            if op.type == "Const":
                value = tf.make_ndarray(op.get_attr("value"))
                self._slots[tensor.name] = self._program.store(value, Stage.CONSTANT)
                continue
            if op.type not in RULES:
                raise UntranslatableError(f"the op {op.type} has no NumPy translation")
            program = self._program
            slots = [self._slots[source.name] for source in op.inputs]
            inputs = [np.asarray(program.values[slot]) for slot in slots]
            constant = [program.stages[slot] is Stage.CONSTANT for slot in slots]
            function, taken = RULES[op.type](Node(op, output, inputs, constant))
            slots = [slots[index] for index in taken]
            if function is unchanged:
                self._slots[tensor.name] = slots[0]
                continue
            broadcasts = op.type in ELEMENTWISE or op.type == "BiasAdd"
            result = program.call(function, *(self._expand_fixed(slots) if broadcasts else slots))
            self._slots[tensor.name] = result
            self._folding.follow(op, function, slots, result)
            if program.stages[result] >= Stage.HELD:
                self._count_work(op, inputs, np.size(program.values[result]))

    def _expand_fixed(self, slots: list[int]) -> list[int]:
        """Broadcasts small weights and constants ahead of time, which halves an op's cost."""
        program = self._program
        shape = np.broadcast_shapes(*map(program.shape, slots))
        if all(map(program.is_fixed, slots)) or math.prod(shape) > 1024:
            return slots

        def expand(value: np.ndarray) -> np.ndarray:
            result = np.empty(shape, value.dtype)
            result[...] = value
            return result

        return [
            program.call(expand, slot)
            if program.is_fixed(slot) and program.shape(slot) != shape
            else slot
            for slot in slots
        ]

    def _count_work(self, op: tf.Operation, inputs: list[np.ndarray], size: int) -> None:
        self._work += size * _work_per_element(op, inputs)
        if self._work > _MOST_WORK:
            raise UntranslatableError("it is large enough for TensorFlow to be faster")


def _work_per_element(op: tf.Operation, inputs: list[np.ndarray]) -> int:
    if "MatMul" in op.type:
        return inputs[0].shape[-1]
    if op.type == "Reshape":
        return 0
    if op.type in ("Erf", "Erfc"):  # Each entry is a Python call.
        return 1500
    if op.type == "Conv2D":
        return math.prod(inputs[1].shape[:3])
    if op.type == "Einsum":
        return _summed_length(op.get_attr("equation").decode(), inputs[0].shape)
    return 10


def _summed_length(equation: str, shape: tuple[int, ...]) -> int:
    """Returns how many products an einsum adds for each result, given its first operand's shape."""
    operands, result = equation.split("->")
    leading, _, trailing = operands.split(",")[0].partition("...")
    sizes = dict(zip(leading, shape, strict=False))
    sizes.update(zip(reversed(trailing), reversed(shape), strict=False))
    return math.prod(size for axis, size in sizes.items() if axis not in result)


def _needed_ops(graph: tf.Graph) -> set[str]:
    needed = {tensor.op.name for tensor in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op.name in needed:
            needed.update(source.op.name for source in op.inputs)
    return needed
