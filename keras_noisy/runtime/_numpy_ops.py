"""The table of TensorFlow ops that have a NumPy translation.

A rule gets a `Node` and returns a NumPy function and the indices of the op's inputs that it
takes. Shapes are fixed, so axes, slices and paddings are worked out here, once.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view


class UntranslatableError(Exception):
    """The graph must run in TensorFlow; the message says why."""


class Node(NamedTuple):
    """One output of an op, with example values of the op's inputs."""

    op: tf.Operation
    output: int
    inputs: list[np.ndarray]
    is_constant: list[bool]

    def attribute(self, name: str) -> Any:
        return self.op.get_attr(name)

    def constant(self, index: int) -> Any:
        if not self.is_constant[index]:
            raise UntranslatableError(f"an argument of {self.op.type} is not constant")
        return self.inputs[index].tolist()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.op.outputs[self.output].dtype.as_numpy_dtype)


Translation = tuple[Callable[..., Any], Sequence[int]]
Rule = Callable[[Node], Translation]


def unchanged(x: np.ndarray) -> np.ndarray:
    return x


def _elu(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


def _selu(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, 1.0507009873554805 * x, 1.7580993408473766 * np.expm1(np.minimum(x, 0)))


def _entry_by_entry(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    """For a function that NumPy lacks. It is quick enough for a small layer."""
    mapped = np.frompyfunc(function, 1, 1)
    return lambda x: np.asarray(mapped(x), x.dtype)


def _floor_div(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # TensorFlow rounds the quotient first, so that 1 // 0.1 is 10, where NumPy has 9.
    return np.floor(x / y) if x.dtype.kind == "f" else x // y


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "AddN": lambda *terms: sum(terms[1:], terms[0]),
    "AddV2": np.add,
    "BitwiseAnd": np.bitwise_and,
    "Cos": np.cos,
    "Elu": _elu,
    "Equal": np.equal,
    "Erf": _entry_by_entry(math.erf),
    "Erfc": _entry_by_entry(math.erfc),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "FloorDiv": _floor_div,
    "FloorMod": np.mod,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Log": np.log,
    "Log1p": np.log1p,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Relu6": lambda x: np.minimum(np.maximum(x, 0), 6),
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "SelectV2": np.where,
    "Selu": _selu,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),  # This form keeps tiny results.
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def _plain(function: Callable[..., Any]) -> Rule:
    return lambda node: (function, range(len(node.inputs)))


def _relu(node: Node) -> Translation:
    zeros = np.zeros_like(node.inputs[0])  # Faster than a scalar, which is broadcast each time.
    return (lambda x: np.maximum(x, zeros)), [0]


def _leaky_relu(node: Node) -> Translation:
    alpha = node.attribute("alpha")
    return (lambda x: np.where(x > 0, x, alpha * x)), [0]


def _bias_add(node: Node) -> Translation:
    if node.attribute("data_format") != b"NHWC":
        raise UntranslatableError("a bias is added channels first")
    return np.add, [0, 1]


def _cast(node: Node) -> Translation:
    dtype = node.dtype
    return (unchanged if node.inputs[0].dtype == dtype else lambda x: x.astype(dtype)), [0]


def _bitcast(node: Node) -> Translation:
    dtype = node.dtype
    if dtype.itemsize != node.inputs[0].itemsize:
        raise UntranslatableError("a bitcast changes the size of the elements")
    return (lambda x: x.view(dtype)), [0]


def _matmul(node: Node) -> Translation:
    names = ("transpose_a", "transpose_b") if node.op.type == "MatMul" else ("adj_x", "adj_y")
    flip_a, flip_b = map(node.attribute, names)
    # `dot` has less overhead, but it pairs batch axes differently.
    product: Any = np.ndarray.dot if all(x.ndim == 2 for x in node.inputs) else np.matmul
    if not (flip_a or flip_b):
        return product, [0, 1]

    def flipped_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if flip_a:
            a = a.swapaxes(-1, -2)
        if flip_b:
            b = b.swapaxes(-1, -2)
        return product(a, b)

    return flipped_product, [0, 1]


def _einsum(node: Node) -> Translation:
    """Translates a product of two arrays into one `matmul`, which is faster than `np.einsum`."""
    equation = node.attribute("equation").decode()
    operands, result = equation.split("->")
    if operands.count(",") != 1:
        raise UntranslatableError("an einsum is no plain product")
    left, right = map(_with_letters, operands.split(","), (x.ndim for x in node.inputs))
    result = _with_letters(result, len(node.op.outputs[0].shape))
    sizes = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape, strict=True))
    batch = [axis for axis in left if axis in right and axis in result]
    summed = [axis for axis in left if axis in right and axis not in result]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]

    def as_matrices(term: str, x: np.ndarray, *groups: list[str]) -> Callable[..., np.ndarray]:
        order = [term.index(axis) for group in groups for axis in group]
        # This rules out a diagonal, a sum over one operand alone, and a broadcast axis.
        if sorted(order) != list(range(x.ndim)) or x.shape != tuple(sizes[axis] for axis in term):
            raise UntranslatableError("an einsum is no plain product")
        shape = [math.prod(sizes[axis] for axis in group) for group in groups]
        return lambda x: x.transpose(order).reshape(shape)

    first = as_matrices(left, node.inputs[0], batch, rows, summed)
    second = as_matrices(right, node.inputs[1], batch, summed, columns)
    axes = batch + rows + columns
    shape = [sizes[axis] for axis in axes]
    order = [axes.index(axis) for axis in result]
    return (lambda a, b: (first(a) @ second(b)).reshape(shape).transpose(order)), [0, 1]


def _with_letters(term: str, rank: int) -> str:
    """Names the axes of an einsum's ellipsis by digits, counted from the right."""
    elided = rank - len(term.replace("...", ""))
    return term.replace("...", "".join(map(str, reversed(range(elided)))))


def _reshape(node: Node) -> Translation:
    x = node.inputs[0]
    if node.op.type == "Reshape":
        shape = x.reshape(node.constant(1)).shape
    elif node.op.type == "ExpandDims":
        shape = np.expand_dims(x, node.constant(1)).shape
    else:
        shape = x.squeeze(tuple(node.attribute("squeeze_dims")) or None).shape
    return (unchanged if shape == x.shape else lambda x: x.reshape(shape)), [0]


def _reduction(ufunc: np.ufunc, mean: bool = False) -> Rule:
    def rule(node: Node) -> Translation:
        x = node.inputs[0]
        keep = node.attribute("keep_dims")
        dtype = node.dtype
        if mean and dtype.kind != "f":
            raise UntranslatableError("it takes a mean of integers")
        axes = tuple(axis % x.ndim for axis in np.atleast_1d(node.constant(1)).tolist())
        scale = 1 / math.prod(x.shape[axis] for axis in axes) if mean else 1
        if ufunc is np.add and dtype.kind == "f" and x.ndim == 2 and axes == (1,):
            weights = np.full((x.shape[1], 1) if keep else x.shape[1], scale, dtype)
            return (lambda x: x.dot(weights)), [0]  # A third of the time of `reduce`.
        if mean:
            return (lambda x: ufunc.reduce(x, axes, keepdims=keep) * scale), [0]
        return (lambda x: ufunc.reduce(x, axes, dtype, keepdims=keep)), [0]

    return rule


def _cumsum(node: Node) -> Translation:
    if node.attribute("exclusive") or node.attribute("reverse"):
        raise UntranslatableError("a cumulative sum is exclusive or reversed")
    axis = node.constant(1)
    dtype = node.dtype
    return (lambda x: x.cumsum(axis, dtype)), [0]


def _argmax(node: Node) -> Translation:
    axis = node.constant(1)
    dtype = node.dtype
    if dtype == np.intp:
        return operator.methodcaller("argmax", axis), [0]
    return (lambda x: x.argmax(axis).astype(dtype)), [0]


def _index(index: tuple[Any, ...]) -> Translation:
    return (lambda x: x[index]), [0]


def _strided_slice(node: Node) -> Translation:
    index: list[Any] = []
    for axis, (begin, end, stride) in enumerate(zip(*map(node.constant, (1, 2, 3)), strict=True)):
        kinds = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        flags = {kind: node.attribute(f"{kind}_mask") >> axis & 1 for kind in kinds}
        if flags["ellipsis"]:
            index.append(...)
        elif flags["new_axis"]:
            index.append(None)
        elif flags["shrink_axis"]:
            index.append(begin)
        else:
            start = None if flags["begin"] else begin
            stop = None if flags["end"] else end
            index.append(slice(start, stop, stride))
    return _index(tuple(index))


def _along(x: np.ndarray, axis: int, index: int | slice) -> tuple[Any, ...]:
    return (slice(None),) * (axis % x.ndim) + (index,)


def _split(node: Node) -> Translation:
    if node.op.type == "Split":
        source = 1
        axis = node.constant(0)
        sizes = [node.inputs[1].shape[axis] // len(node.op.outputs)] * len(node.op.outputs)
    else:
        source = 0
        axis = node.constant(2)
        sizes = node.constant(1)
        rest = node.inputs[0].shape[axis] - sum(sizes) - 1
        sizes = [rest if size < 0 else size for size in sizes]
    start = sum(sizes[: node.output])
    index = _along(node.inputs[source], axis, slice(start, start + sizes[node.output]))
    return (lambda x: x[index]), [source]


def _unpack(node: Node) -> Translation:
    return _index(_along(node.inputs[0], node.attribute("axis"), node.output))


def _concat(node: Node) -> Translation:
    axis = node.constant(-1)
    return (lambda *parts: np.concatenate(parts, axis)), range(len(node.inputs) - 1)


def _pack(node: Node) -> Translation:
    axis = node.attribute("axis")
    return (lambda *parts: np.stack(parts, axis)), range(len(node.inputs))


def _with_constant(function: Callable[..., Any]) -> Rule:
    def rule(node: Node) -> Translation:
        argument = node.constant(1)
        return (lambda x: function(x, argument)), [0]

    return rule


def _fill(node: Node) -> Translation:
    shape = node.constant(0)
    return (lambda value: np.full(shape, value)), [1]


def _gather(node: Node) -> Translation:
    if node.attribute("batch_dims"):
        raise UntranslatableError("a gather has batch dimensions")
    axis = node.constant(2) if node.op.type == "GatherV2" else 0
    return (lambda table, indices: table.take(indices, axis)), [0, 1]


def _one_hot(node: Node) -> Translation:
    if node.attribute("axis") not in (-1, node.inputs[0].ndim):
        raise UntranslatableError("a one-hot axis is not the last")
    classes = np.arange(node.constant(1))
    on, off = (np.asarray(node.constant(index), node.dtype) for index in (2, 3))
    return (lambda x: np.where(x[..., None] == classes, on, off)), [0]


def _conv2d(node: Node) -> Translation:
    x, kernel = node.inputs
    padding = node.attribute("padding")
    usual = node.attribute("data_format") == b"NHWC" and set(node.attribute("dilations")) == {1}
    if not usual or padding == b"EXPLICIT" or kernel.shape[2] != x.shape[3]:
        raise UntranslatableError("a convolution is dilated, grouped or channels first")
    strides = node.attribute("strides")[1:3]
    pads = [(0, 0)] * 4
    if padding == b"SAME":
        for axis in (1, 2):
            size = x.shape[axis]
            stride = strides[axis - 1]
            total = max((math.ceil(size / stride) - 1) * stride + kernel.shape[axis - 1] - size, 0)
            pads[axis] = (total // 2, total - total // 2)
    # Patches are gathered by index. Index -1, the padding, reads a zero appended to the input.
    cells = np.pad(np.arange(x.size).reshape(x.shape), pads, constant_values=-1)
    windows = sliding_window_view(cells, kernel.shape[:2], (1, 2))[:, :: strides[0], :: strides[1]]
    shape = (*windows.shape[:3], kernel.shape[3])
    depth = math.prod(kernel.shape[:3])
    patches = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, depth)
    zero = np.zeros(1, x.dtype)

    def convolve(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        values = np.concatenate((x.ravel(), zero)).take(patches)
        return values.dot(kernel.reshape(depth, -1)).reshape(shape)

    return convolve, [0, 1]


def _of_shape(function: Callable[..., Any]) -> Rule:
    """A rule for an op that needs only the shape of its input, and so gives a constant."""
    return lambda node: ((lambda: np.asarray(function(node.inputs[0]), node.dtype)), [])


RULES: dict[str, Rule] = {name: _plain(function) for name, function in ELEMENTWISE.items()} | {
    "All": _reduction(np.logical_and),
    "Any": _reduction(np.logical_or),
    "ArgMax": _argmax,
    "BatchMatMulV2": _matmul,
    "BiasAdd": _bias_add,
    "Bitcast": _bitcast,
    "BroadcastTo": _with_constant(np.broadcast_to),
    "Cast": _cast,
    "ConcatV2": _concat,
    "Conv2D": _conv2d,
    "Cumsum": _cumsum,
    "Einsum": _einsum,
    "ExpandDims": _reshape,
    "Fill": _fill,
    "GatherV2": _gather,
    "Identity": _plain(unchanged),
    "IdentityN": lambda node: (unchanged, [node.output]),
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": _plain(_log_softmax),
    "MatMul": _matmul,
    "Max": _reduction(np.maximum),
    "Mean": _reduction(np.add, mean=True),
    "Min": _reduction(np.minimum),
    "OneHot": _one_hot,
    "OnesLike": _of_shape(np.ones_like),
    "Pack": _pack,
    "Pad": _with_constant(np.pad),
    "Prod": _reduction(np.multiply),
    "Range": lambda node: ((lambda *bounds: np.arange(*bounds, dtype=node.dtype)), [0, 1, 2]),
    "ReadVariableOp": _plain(unchanged),
    "Relu": _relu,
    "Reshape": _reshape,
    "ResourceGather": _gather,
    "Shape": _of_shape(np.shape),
    "Size": _of_shape(np.size),
    "Softmax": _plain(lambda x: np.exp(_log_softmax(x))),
    "Split": _split,
    "SplitV": _split,
    "Squeeze": _reshape,
    "StopGradient": _plain(unchanged),
    "StridedSlice": _strided_slice,
    "Sum": _reduction(np.add),
    "Tile": _with_constant(np.tile),
    "Transpose": _with_constant(np.transpose),
    "Unpack": _unpack,
    "ZerosLike": _of_shape(np.zeros_like),
}
