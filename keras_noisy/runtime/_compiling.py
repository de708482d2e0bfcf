"""Traces functions once, for fixed shapes, and says when XLA suits them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_noisy._common.interrupts import compiling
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


def on_arrays(concrete: ConcreteFunction) -> Callable[..., list[np.ndarray]]:
    """As `on_tensors`, for arrays."""
    call = on_tensors(concrete)
    return lambda *arrays: call(*as_tensors(arrays))


def on_tensors(concrete: ConcreteFunction) -> Callable[..., list[np.ndarray]]:
    """Calls a concrete function on tensors of the traced shapes, without its 150 µs of checks."""
    if not hasattr(getattr(concrete, "inference_fn", None), "call_flat"):  # It is experimental.
        return lambda *tensors: [x.numpy() for x in tf.nest.flatten(concrete(*tensors))]
    is_xla = concrete.function_def.attr.get("_XlaMustCompile")
    function = earliest_equal(concrete) if is_xla and is_xla.b else concrete.inference_fn
    call = function.call_flat
    captured = concrete.captured_inputs
    return lambda *tensors: [result.numpy() for result in call(*tensors, *captured)]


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


def suits_xla(types: set[str], in_cpu_loop: bool) -> bool:
    """Whether XLA can compile these ops, and would be the faster for it."""
    if "Where" in types or any(part in name for name in types for part in _HOST_OPS):
        return False
    # On a CPU, a convolution inside an XLA loop is over ten times slower than outside one.
    return not (in_cpu_loop and any("Conv" in name for name in types))
