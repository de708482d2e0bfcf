"""The checks of `act`, as ops inside an exported policy."""

from typing import Any, NamedTuple

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

from keras_noisy._common.checks import LARGEST_VALUE
from keras_noisy.actions import Actions
from keras_noisy.envs import discrete_range

Tensor = Any


class Checked(NamedTuple):
    """A batch of one input.

    Attributes:
        values: The input, with any integer outside its space replaced, since it may be an index.
        is_valid: A boolean for each row, or `None` if the input's dtype holds no invalid value.
    """

    values: Tensor
    is_valid: Tensor | None


def check_part(values: Tensor, space: spaces.Space, checks_floats: bool) -> Checked:
    """Checks one part of an observation. As for `act`, it may lie outside a `Box`'s bounds."""
    dtype = np.dtype(space.dtype)
    if dtype.kind == "f" and not checks_floats:
        return Checked(values, is_valid=None)
    if dtype.kind == "f":
        return check_floats(values, limit=min(LARGEST_VALUE, float(np.finfo(dtype).max)))
    is_box = isinstance(space, spaces.Box)
    if is_box and values.dtype == dtype.name:
        return Checked(values, is_valid=None)
    # Runtimes compare few kinds of integers, and int32 would wrap a large value into the space.
    low, high = (np.asarray(x, np.int64) for x in discrete_range(space) or _dtype_range(dtype))
    integers = ops.cast(values, "int64")
    is_valid = ops.logical_and(ops.greater_equal(integers, low), ops.less_equal(integers, high))
    if "float" in values.dtype:
        is_valid = ops.logical_and(is_valid, ops.equal(ops.cast(integers, values.dtype), values))
    integers = ops.where(is_valid, integers, low)
    return Checked(ops.cast(integers, dtype.name) if is_box else integers, _in_all(is_valid))


def check_floats(values: Tensor, limit: float = LARGEST_VALUE) -> Checked:
    """Finds NaN, infinity and magnitudes from `limit` on."""
    if "float" not in values.dtype:
        return Checked(values, is_valid=None)
    floats = values if values.dtype == "float32" else ops.cast(values, "float32")
    # Float16 quantisation would clip a constant as large as the limit, but not its fourth root.
    root = ops.sqrt(ops.sqrt(ops.abs(floats)))
    is_valid = ops.less(root, np.float32(limit**0.25))
    return Checked(values, _in_all(is_valid))


def check_mask(mask: Tensor) -> Checked:
    """Checks that a `(B, A)` mask holds 0 and 1 alone. Returns booleans."""
    # Quantisation would round a float 2 down to the 1 that was the highest in its data set.
    dtype = "float32" if "float" in mask.dtype else "int64"
    numbers = ops.cast(mask, dtype)
    is_legal = ops.equal(numbers, np.ones((), dtype))
    is_flag = ops.logical_or(is_legal, ops.equal(numbers, np.zeros((), dtype)))
    return Checked(is_legal, _in_all(is_flag))


def check_results(decided: dict[str, Tensor], actions: Actions) -> list[Tensor]:
    """Returns flags for each row: no result is NaN, and an action of floats is finite."""
    flags = []
    for name, result in decided.items():
        if not keras.backend.is_keras_tensor(result):  # It is the same for every input.
            if np.isnan(ops.convert_to_numpy(result)).any():
                raise ValueError(f"The policy cannot act: its {name!r} is NaN in every state.")
        elif name == "action" and actions.dtype.kind == "f":
            flags.append(check_floats(result, limit=float(np.finfo(np.float32).max)).is_valid)
        elif "float" in result.dtype:
            # A converter may take `x == x` to be always true.
            is_number = ops.greater_equal(ops.abs(ops.cast(result, "float32")), np.float32(0))
            flags.append(_in_all(is_number) if result.shape else is_number)
    return flags


def _dtype_range(dtype: np.dtype) -> tuple[int, int]:
    """Returns the values that a `Box` of integers or booleans takes, as far as int64 holds them."""
    if dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(dtype)
    return limits.min, min(limits.max, np.iinfo(np.int64).max)


def _in_all(flags: Tensor) -> Tensor:
    """Returns for each row whether all its flags are true."""
    rank = len(flags.shape)
    return flags if rank == 1 else ops.all(flags, axis=tuple(range(1, rank)))
