"""Traces functions once, for fixed shapes, and says when XLA suits them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common.interrupts import compiling
from keras_noisy.runtime._devices import HOST, Mirrors, device_of
from keras_noisy.runtime._reuse import ConcreteFunction, earliest_equal

_HOST_OPS = ("PyFunc", "String", "LookupTable", "Hash", "Unique", "Ragged", "Print", "Summary")


def trace(
    function: Callable[..., Any], examples: Sequence[np.ndarray], jit: bool = False
) -> ConcreteFunction:
    """Returns a concrete function for arguments shaped like `examples`. It cannot retrace."""
    specs = [tf.TensorSpec(example.shape, example.dtype) for example in examples]
    compiled = tf.function(function, autograph=False, jit_compile=jit)
    with compiling():
        return compiled.get_concrete_function(*specs)


def trace_side_by_side(
    parts: dict[str, tuple[Callable[..., Any], Sequence[np.ndarray]]],
) -> tf.Graph:
    """Returns one graph to look at, with a box for each named function and its examples."""

    def every() -> None:
        for name, (function, examples) in parts.items():
            with tf.name_scope(name):
                with tf.name_scope("inputs"):
                    inputs = [
                        tf.raw_ops.Placeholder(dtype=x.dtype, shape=x.shape) for x in examples
                    ]
                function(*inputs)

    return trace(every, []).graph


def as_tensors(arrays: Sequence[np.ndarray]) -> list[tf.Tensor]:
    return [tf.constant(array) for array in arrays]


class PlacedFunction:
    """Calls a concrete function on the device of its variables, without its 150 µs of checks.

    Args:
        concrete: Its arguments must have the traced shapes.
        device: Overrules the variables' device.
    """

    def __init__(self, concrete: ConcreteFunction, device: str | None = None) -> None:
        self.device = device or device_of(concrete.variables) or HOST
        self._concrete = concrete
        self._call = None
        self._mirrors = None
        if hasattr(getattr(concrete, "inference_fn", None), "call_flat"):  # It is experimental.
            self._call = concrete.inference_fn.call_flat
            self._captured = concrete.captured_inputs
            is_xla = concrete.function_def.attr.get("_XlaMustCompile")
            if is_xla and is_xla.b:
                self._call = earliest_equal(concrete).call_flat
                self._mirrors = Mirrors(concrete, self.device, written(concrete))
                self._captured = self._mirrors.captured

    def __call__(self, *arguments: tf.Tensor | np.ndarray) -> Sequence[tf.Tensor]:
        """Returns the function's results as a flat sequence."""
        with tf.device(self.device):
            tensors = [x if tf.is_tensor(x) else tf.constant(x) for x in arguments]
            if self._call is None:
                return tf.nest.flatten(self._concrete(*tensors))
            if self._mirrors is None:
                return self._call(*tensors, *self._captured)
            self._mirrors.load()
            results = self._call(*tensors, *self._captured)
            self._mirrors.store()
            return results

    def to_arrays(self, *arguments: tf.Tensor | np.ndarray) -> list[np.ndarray]:
        return [result.numpy() for result in self(*arguments)]


def on_arrays(
    concrete: ConcreteFunction, device: str | None = None
) -> Callable[..., list[np.ndarray]]:
    """Returns a `PlacedFunction` that gives NumPy arrays."""
    return PlacedFunction(concrete, device).to_arrays


def eagerly_on_arrays(function: Callable[..., Any]) -> Callable[..., list[np.ndarray]]:
    return lambda *arrays: [np.asarray(x) for x in tf.nest.flatten(function(*as_tensors(arrays)))]


def op_types(graph: tf.Graph) -> set[str]:
    """Returns the types of the ops in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *nested)}


def written(concrete: ConcreteFunction) -> set[int]:
    """Returns the `id` of each variable's handle that a function does more with than read."""
    arguments = len(concrete.graph.inputs) - len(concrete.captured_inputs)
    inside = concrete.graph.inputs[arguments:]
    return {
        id(handle)
        for handle, tensor in zip(concrete.captured_inputs, inside, strict=True)
        if any(op.type not in ("ReadVariableOp", "ResourceGather") for op in tensor.consumers())
    }


def keras_allows_xla() -> bool:
    """Whether Keras would use XLA in this process: not under op determinism, for one."""
    _empty_model().jit_compile = False  # An assignment of the same value would be skipped.
    with warnings.catch_warnings(action="ignore"):
        _empty_model().jit_compile = True
    return _empty_model().jit_compile


@functools.cache
def _empty_model() -> keras.Model:
    return keras.Model(name="empty")


def uses_cudnn(types: set[str]) -> bool:
    """Whether a recurrent layer was traced as cuDNN's op, which XLA cannot compile."""
    return any(name.startswith("CudnnRNN") for name in types)


def suits_xla(types: set[str], in_cpu_loop: bool) -> bool:
    """Whether XLA can compile these ops, and would be the faster for it."""
    if "Where" in types or any(part in name for name in types for part in _HOST_OPS):
        return False
    if uses_cudnn(types):
        return False
    # On a CPU, a convolution inside an XLA loop is over ten times slower than outside one.
    return not (in_cpu_loop and any("Conv" in name for name in types))
