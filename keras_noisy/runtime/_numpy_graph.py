"""Runs a traced TensorFlow graph as a list of NumPy calls."""

import enum
import math
from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_noisy.runtime._numpy_ops import ELEMENTWISE, RULES, Node, UntranslatableError, unchanged
from keras_noisy.runtime._reuse import ConcreteFunction
from keras_noisy.runtime._snapshot import Snapshot

# In multiply-adds, counting any other op as ten for each element. Past this, the 200 µs of a
# call into TensorFlow no longer dominate.
_MOST_WORK = 4_000_000

# A function, the slot of its first argument, that of its second, and that of its result. It is a
# plain tuple, since unpacking one is the fastest. In place of a second slot, `_UNARY` says that
# there is none, and `_MANY` that the first entry is a list of slots.
_Instruction = tuple[Callable[..., np.ndarray], Any, int, int]
_UNARY = -1
_MANY = -2


class _Stage(enum.IntEnum):
    """How often a value changes: never, with the weights, with held noise, or at each call."""

    CONSTANT = 0
    WEIGHTS = 1
    HELD = 2
    CALL = 3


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
        self._weights = snapshot.values()
        self._values: list[np.ndarray] = [*examples, *self._weights]
        self._stages = [_Stage.CALL] * self._first_held + [_Stage.HELD] * held
        self._stages += [_Stage.WEIGHTS] * len(self._weights)
        self._arity = len(examples)
        self._program: dict[_Stage, list[_Instruction]] = {stage: [] for stage in _Stage}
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
        self._outputs = [self._slots[tensor.name] for tensor in graph.outputs]
        self._call_program = self._program[_Stage.CALL]
        self._prepared = _Prepared(self._weights, held=(None,) * held, values=self._values)

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        # Each call works on a copy of the slots, so that several threads may call at once.
        known, held, values = self._prepared
        weights = self._snapshot.values()
        values = values.copy()
        values[: self._arity] = arguments
        if weights is not known or (held and any(map(is_not, held, arguments[self._first_held :]))):
            if weights is not known:
                values[self._arity : self._arity + len(weights)] = weights
                _run(self._program[_Stage.WEIGHTS], values)
            _run(self._program[_Stage.HELD], values)
            self._prepared = _Prepared(weights, arguments[self._first_held :], values.copy())
        _run(self._call_program, values)
        return [values[slot] for slot in self._outputs]

    def _capture(self, value: tf.Tensor) -> int:
        if value.dtype != tf.resource:
            return self._store(np.asarray(value), _Stage.CONSTANT)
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
                self._slots[tensor.name] = self._store(value, _Stage.CONSTANT)
                continue
            if op.type not in RULES:
                raise UntranslatableError(f"the op {op.type} has no NumPy translation")
            slots = [self._slots[source.name] for source in op.inputs]
            inputs = [np.asarray(self._values[slot]) for slot in slots]
            constant = [self._stages[slot] is _Stage.CONSTANT for slot in slots]
            function, taken = RULES[op.type](Node(op, output, inputs, constant))
            slots = [slots[index] for index in taken]
            if op.type in ELEMENTWISE or op.type == "BiasAdd":
                slots = self._expand_fixed(slots)
            slot = self._emit(function, slots)
            self._slots[tensor.name] = slot
            if self._stages[slot] >= _Stage.HELD and function is not unchanged:
                self._count_work(op, inputs, np.size(self._values[slot]))

    def _expand_fixed(self, slots: list[int]) -> list[int]:
        """Broadcasts small weights and constants ahead of time, which halves an op's cost."""
        shape = np.broadcast_shapes(*(np.shape(self._values[slot]) for slot in slots))
        stages = [self._stages[slot] for slot in slots]
        if _Stage.CALL not in stages or math.prod(shape) > 1024:
            return slots

        def expand(value: np.ndarray) -> np.ndarray:
            result = np.empty(shape, value.dtype)
            result[...] = value
            return result

        return [
            slot
            if stage is _Stage.CALL or np.shape(self._values[slot]) == shape
            else self._emit(expand, [slot])
            for slot, stage in zip(slots, stages, strict=True)
        ]

    def _emit(self, function: Callable[..., np.ndarray], slots: list[int]) -> int:
        if function is unchanged:
            return slots[0]
        stage = max((self._stages[slot] for slot in slots), default=_Stage.CONSTANT)
        result = self._store(function(*(self._values[slot] for slot in slots)), stage)
        if len(slots) == 1:
            self._program[stage].append((function, slots[0], _UNARY, result))
        elif len(slots) == 2:
            self._program[stage].append((function, slots[0], slots[1], result))
        else:
            self._program[stage].append((function, slots, _MANY, result))
        return result

    def _store(self, value: np.ndarray, stage: _Stage) -> int:
        self._values.append(value)
        self._stages.append(stage)
        return len(self._values) - 1

    def _count_work(self, op: tf.Operation, inputs: list[np.ndarray], size: int) -> None:
        self._work += size * _work_per_element(op, inputs)
        if self._work > _MOST_WORK:
            raise UntranslatableError("it is large enough for TensorFlow to be faster")


def _work_per_element(op: tf.Operation, inputs: list[np.ndarray]) -> int:
    if "MatMul" in op.type:
        return inputs[0].shape[-1]
    if op.type == "Reshape":
        return 0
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


def _run(program: list[_Instruction], values: list[np.ndarray]) -> None:
    for function, first, second, result in program:
        if second >= 0:
            values[result] = function(values[first], values[second])
        elif second == _UNARY:
            values[result] = function(values[first])
        else:
            values[result] = function(*[values[slot] for slot in first])


def _needed_ops(graph: tf.Graph) -> set[str]:
    needed = {tensor.op.name for tensor in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op.name in needed:
            needed.update(source.op.name for source in op.inputs)
    return needed
