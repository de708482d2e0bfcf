"""Every rule of the NumPy translation, against TensorFlow."""

import itertools
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy.runtime._compiling import eagerly_on_arrays
from keras_noisy.runtime._fast_function import FastFunction
from keras_noisy.runtime._numpy_ops import RULES
from keras_noisy.runtime._snapshot import Snapshot, WeightsVersion

raw = tf.raw_ops
RNG = np.random.default_rng(0)


def normal(*shape):
    return (3 * RNG.standard_normal(shape)).astype("float32")


def pairs(left, right):
    """Returns a column and a row, which broadcast to every pair of their values."""
    return left[:, None], right


SIZES = np.array([0, 1e-6, 0.1, 0.5, 1, 2.5, 6, 7, 20, 100, 1e4, 1e30, np.inf], "float32")
EDGES = np.concatenate([SIZES, -SIZES, [np.nan]], dtype="float32")
INTEGERS = np.array([0, 1, -1, 2, -3, 7, -8, 255, 2**31 - 1, -(2**31) + 1], "int32")
FLAGS = np.array([False, True])
MATRIX, CUBE, IMAGES = normal(3, 4), normal(2, 3, 4), normal(2, 6, 5, 3)
COUNTS = RNG.integers(-9, 10, (2, 3, 4), "int32")
EXTREMES = np.array(
    [[1e4, -3e4, 0], [-1e30, 2, 2], [-np.inf, 1, 3], [np.inf, 1, 0], [0, 0, 0], [-90, -99, -95]],
    "float32",
)
TABLE = keras.Variable(normal(5, 3), name="table")

#: For each op, functions that contain it, each with its arguments.
CASES: dict[str, list] = {}


def case(op, function, *arguments):
    CASES.setdefault(op, []).append((function, [np.asarray(x) for x in arguments]))


def raw_case(op, *arguments, **fixed):
    """Calls the op itself. `arguments` fill the inputs that `fixed` leaves open."""
    function = getattr(raw, op)
    names = [name for name in function.__wrapped__.__code__.co_varnames if name not in fixed]
    case(op, lambda *xs: function(**dict(zip(names, xs, strict=False)), **fixed), *arguments)


UNARY = (
    "Abs Cos Elu Exp Expm1 Floor Identity Log Log1p Neg OnesLike Reciprocal Relu Relu6 Rsqrt Selu "
    "Erf Erfc Sigmoid Sign Sin Softplus Softsign Sqrt Square StopGradient Tanh ZerosLike"
)
for op in UNARY.split():
    raw_case(op, EDGES)
    raw_case(op, MATRIX.astype("float64"))
    raw_case(op, np.float32(0.3))
for op in ("Abs", "Neg", "OnesLike", "Relu", "Relu6", "Sign", "Square", "ZerosLike"):
    raw_case(op, INTEGERS)
for alpha in (0.2, 0.0, -0.5, 3.0):
    raw_case("LeakyRelu", EDGES, alpha=alpha)

BINARY = (
    "Add AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual "
    "SquaredDifference Sub"
)
for op in BINARY.split():
    raw_case(op, *pairs(EDGES, EDGES))
    raw_case(op, *pairs(INTEGERS, INTEGERS))
    raw_case(op, CUBE, y=MATRIX[0])
for op in ("FloorDiv", "FloorMod", "Pow", "RealDiv"):
    raw_case(op, *pairs(EDGES, EDGES))
    raw_case(op, CUBE, y=2.0)
for op in ("FloorDiv", "FloorMod"):
    raw_case(op, *pairs(INTEGERS, INTEGERS[1:]))
raw_case("Pow", *pairs(COUNTS.ravel(), np.arange(4, dtype="int32")))
raw_case("BitwiseAnd", *pairs(INTEGERS, INTEGERS))
raw_case("LogicalAnd", *pairs(FLAGS, FLAGS))
raw_case("LogicalOr", *pairs(FLAGS, FLAGS))
raw_case("LogicalNot", FLAGS)
raw_case("SelectV2", FLAGS[:, None, None], *pairs(EDGES, EDGES))
raw_case("SelectV2", COUNTS > 0, COUNTS, e=-1)
case("AddN", lambda *xs: raw.AddN(inputs=xs), EDGES)
case("AddN", lambda *xs: raw.AddN(inputs=xs), MATRIX, *CUBE)
raw_case("BiasAdd", EDGES[:24].reshape(2, 3, 4), MATRIX[0])
raw_case("BiasAdd", MATRIX, bias=MATRIX[0])

# Which entries of a softmax with +inf are NaN depends on the CPU.
LOGITS = EXTREMES[EXTREMES.max(1) < np.inf]
for op, x in itertools.product(("Softmax", "LogSoftmax"), (LOGITS, CUBE, MATRIX[:, :1])):
    raw_case(op, x)

for x, dtype in [
    (CUBE, tf.int32),
    (CUBE, tf.float32),
    (EDGES, tf.bool),
    (EDGES, tf.float64),
    (np.array([1e300, -1e300, 0.1]), tf.float32),
    (INTEGERS, tf.float32),
    (INTEGERS, tf.uint8),
    (INTEGERS.astype("uint8"), tf.float32),
    (FLAGS, tf.float32),
]:
    raw_case("Cast", x, DstT=dtype)
raw_case("Bitcast", EDGES, type=tf.int32)
case("Bitcast", lambda x: tf.bitcast(tf.transpose(x), tf.uint32), COUNTS)

for keep in (False, True):
    for op in ("Max", "Mean", "Min", "Prod", "Sum"):
        for x, axis in [
            (MATRIX, 1),
            (MATRIX, 0),
            (EXTREMES, -1),
            (CUBE, [0, -1]),
            (CUBE, [0, 1, 2]),
            (CUBE, []),
        ]:
            raw_case(op, x, axis=np.array(axis, "int32"), keep_dims=keep)
    for op in ("Max", "Min", "Prod", "Sum"):
        raw_case(op, COUNTS, axis=-2, keep_dims=keep)
    for axis in (0, -1, [0, 1]):
        raw_case("All", COUNTS > -6, axis=axis, keep_dims=keep)
        raw_case("Any", COUNTS > 6, axis=axis, keep_dims=keep)
raw_case("Cumsum", CUBE, axis=-2)
raw_case("Cumsum", COUNTS, axis=0)
raw_case("Sum", np.array([[200, 100, 3]], "uint8"), axis=1)
for x, axis in [(EXTREMES, -1), (EXTREMES, 0), (CUBE, -2), (COUNTS // 5, 2), (MATRIX[0], 0)]:
    for dtype in (tf.int32, tf.int64):
        raw_case("ArgMax", x, dimension=axis, output_type=dtype)

for flip_a, flip_b in itertools.product((False, True), repeat=2):
    for left, right in [((), ()), ((2,), (2,)), ((2,), ()), ((), (2,)), ((2, 1), (3,))]:
        a = normal(*left, *((4, 3) if flip_a else (3, 4)))
        b = normal(*right, *((5, 4) if flip_b else (4, 5)))
        raw_case("BatchMatMulV2", a, b, adj_x=flip_a, adj_y=flip_b)
    raw_case("MatMul", normal(4, 4), normal(4, 4), transpose_a=flip_a, transpose_b=flip_b)
raw_case("MatMul", EXTREMES, MATRIX)


def einsum(equation):
    return lambda *xs: raw.Einsum(inputs=xs, equation=equation)


for equation, left, right in [
    ("abc,cde->abde", (2, 3, 4), (4, 2, 5)),
    ("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    ("...x,yx->...y", (2, 3, 4), (5, 4)),
    ("a...b,...b->...a", (2, 3, 5, 4), (5, 4)),
    ("ab,c->cab", (2, 3), (4,)),
]:
    case("Einsum", einsum(equation), normal(*left), normal(*right))
raw_case("MatMul", *COUNTS, transpose_b=True)
for padding, (rows, columns), size in itertools.product(
    ("SAME", "VALID"), ((1, 1), (2, 2), (1, 3)), ((1, 1), (3, 3), (2, 4))
):
    raw_case("Conv2D", IMAGES, normal(*size, 3, 2), strides=[1, rows, columns, 1], padding=padding)
raw_case("Conv2D", IMAGES, normal(7, 7, 3, 1), strides=[1, 1, 1, 1], padding="SAME")

for shape in ([-1], [4, -1, 2], [2, 3, 4]):
    raw_case("Reshape", CUBE, shape=shape)
raw_case("Reshape", MATRIX[:1, :1], shape=np.zeros(0, "int32"))
for axes in ([], [0], [-2], [0, 2]):
    raw_case("Squeeze", MATRIX.reshape(1, 3, 1, 4), axis=axes)
for permutation in ([2, 0, 1], [0, 2, 1], [0, 1, 2]):
    raw_case("Transpose", CUBE, perm=permutation)
for axis in (0, 1, -1, -2):
    raw_case("ExpandDims", CUBE, axis=axis)
    case("ConcatV2", lambda *xs, axis=axis: tf.concat(xs, axis), MATRIX, *CUBE)
    case("Pack", lambda *xs, axis=axis: tf.stack(xs, axis), MATRIX, *CUBE)
    case("Unpack", partial(tf.unstack, axis=axis), CUBE)
    case("Split", partial(tf.split, num_or_size_splits=2, axis=axis), normal(2, 4, 6))
    raw_case("GatherV2", CUBE, [[1, 0], [1, 1]], axis=axis)
raw_case("GatherV2", COUNTS, 3, axis=2)
case("Pack", lambda *xs: tf.stack(xs), *MATRIX[0])
for sizes, axis in [([1, 3], -1), ([1, -1, 1], 2), ([-1, 0, 2], -2)]:
    case("SplitV", partial(tf.split, num_or_size_splits=sizes, axis=axis), CUBE)
for index in [
    np.s_[1],
    np.s_[-1, -2, -3],
    np.s_[:, 1:],
    np.s_[:, :-1, ::2],
    np.s_[..., ::-1],
    np.s_[..., 3:0:-2],
    np.s_[None, ..., -1, None],
    np.s_[0, None, -99:99],
    np.s_[:, 2:1],
]:
    case("StridedSlice", lambda x, index=index: x[index], CUBE)
raw_case("Pad", CUBE, paddings=[[0, 0], [1, 2], [3, 0]])
raw_case("Pad", INTEGERS, paddings=[[0, 1]])
raw_case("Tile", CUBE, multiples=[2, 1, 3])
raw_case("Tile", FLAGS, multiples=[0])
raw_case("BroadcastTo", MATRIX[:, :1], shape=[2, 3, 4])
raw_case("BroadcastTo", np.int32(-7), shape=[2])
case("IdentityN", lambda *xs: tf.identity_n(xs), EDGES, INTEGERS)

for value in (np.float32(-1e30), np.int32(-7), False):
    raw_case("Fill", value, dims=[2, 3])
raw_case("OneHot", COUNTS, depth=5, on_value=1.0, off_value=0.0)  # Many are out of range.
raw_case("OneHot", INTEGERS, depth=3, on_value=7, off_value=-2, axis=1)
raw_case("OneHot", np.uint8(2), depth=300, on_value=True, off_value=False)
for start, limit, delta in [(0, 5, 1), (7, -4, -3), (2, 2, 1), (0.0, 1.0, 0.1), (1.0, -1.0, -0.3)]:
    case("Range", partial(tf.range, start, limit, delta))
case("Range", lambda start: tf.range(start, start + 3), np.int32(-8))
for op, x in itertools.product(("Shape", "Size"), (CUBE, np.float32(2))):
    raw_case(op, x)
    raw_case(op, x, out_type=tf.int64)

case("ReadVariableOp", lambda x: x * TABLE.value, normal(5, 3))
case("ResourceGather", lambda indices: tf.gather(TABLE.value, indices), [[4, 0], [2, 2]])
case("ResourceGather", lambda index: tf.gather(TABLE.value, index), 4)

#: Variants that a rule must leave to TensorFlow, by a part of the reason that it gives.
REFUSED = {
    "channels first": (lambda x: tf.nn.bias_add(x, MATRIX[:, 0], "NCHW"), CUBE),
    "size of the elements": (lambda x: tf.bitcast(x, tf.uint8), CUBE),
    "batch dimensions": (lambda x: tf.gather(x, [[0], [2]], batch_dims=1), CUBE),
    "one-hot axis": (lambda x: tf.one_hot(x, 3, axis=0), COUNTS),
    "dilated": (lambda x: tf.nn.conv2d(x, tf.ones((2, 2, 3, 1)), 1, "SAME", dilations=2), IMAGES),
    "grouped": (lambda x: tf.nn.conv2d(x, tf.ones((2, 2, 1, 3)), 1, "SAME"), IMAGES),
    "a convolution": (
        lambda x: tf.nn.conv2d(x, tf.ones((2, 2, 3, 1)), 1, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        IMAGES,
    ),
    "an einsum": (lambda x: einsum("abc,ad->ad")(x, tf.ones((2, 5))), CUBE),
    "no plain product": (einsum("abc->cb"), CUBE),
    "reversed": (lambda x: tf.cumsum(x, reverse=True), CUBE),
    "mean of integers": (lambda x: tf.reduce_mean(x, 1), COUNTS),
    "not constant": (lambda axis: tf.reduce_sum(CUBE, axis), np.int32(2)),
}


def translate(function, arguments):
    """Translates on ones, so that the comparison is on values that the translation never saw."""

    def listed(*xs):
        return tf.nest.flatten(function(*xs))

    examples = [np.ones_like(x) for x in arguments]
    return FastFunction(listed, examples, Snapshot([TABLE], WeightsVersion()), "graph")


def assert_agrees(fast, function, arguments):
    with np.errstate(all="ignore"):
        results = fast.call(*arguments)
    for ours, theirs in zip(results, eagerly_on_arrays(function)(*arguments), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            # A sum that cancels is only as exact as its terms, whose size the median stands for.
            typical = np.median(np.append(np.abs(theirs[np.isfinite(theirs)]), 1))
            assert_allclose(ours, theirs, rtol=1e-5, atol=2e-6 * np.clip(typical, 0.1, 100))
        else:
            assert_array_equal(ours, theirs)


def test_every_rule_has_a_case():
    assert set(CASES) == set(RULES)


@pytest.mark.parametrize(
    ("op", "number"), [(op, number) for op in sorted(CASES) for number in range(len(CASES[op]))]
)
def test_a_rule_agrees_with_tensorflow(op, number, monkeypatch):
    function, arguments = CASES[op][number]
    rule = mock.Mock(side_effect=RULES[op])
    monkeypatch.setitem(RULES, op, rule)
    fast = translate(function, arguments)
    assert fast.description == "NumPy"
    assert rule.called
    assert_agrees(fast, function, arguments)


@pytest.mark.parametrize("reason", REFUSED)
def test_a_variant_with_no_rule_is_left_to_tensorflow(reason):
    function, argument = REFUSED[reason]
    fast = translate(function, [argument])
    assert fast.description.startswith("graph, since") and reason in fast.description
    assert_agrees(fast, function, [argument])
