"""The checks of every value that comes from an environment, directly or through a user.

They run at each step, so that no policy acts on a bad value and no environment gets the result.
For speed, each starts with the cheapest test that a valid value passes. Error messages are
sentence fragments: the caller adds where the value came from.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import le
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy._common.checks import LARGEST_VALUE
from keras_noisy._common.tables import as_rows
from keras_noisy.actions import Actions

_FLOAT32_MAX = 3e38
# Up to this many values, Python lists are faster than NumPy.
_MOST_FOR_LIST = 24
# Above this many values, BLAS may start threads.
_MOST_FOR_DOT = 8192
# These types are immutable, so an environment cannot change a value after returning it.
_NUMBERS = frozenset([float, int, bool, np.float64, np.float32, np.int64, np.int32])
_FLAGS = frozenset([bool, np.bool_])


class Fault(Exception):
    """An environment returned an invalid value. The caller adds the step through `within`."""

    def within(self, before: str, after: str = "") -> Exception:
        """Returns the error for the user."""
        kind = FloatingPointError if isinstance(self, FloatingPointError) else ValueError
        return kind(f"{before}: {self} {after}".rstrip())


class BadValueError(Fault, ValueError):
    """A value does not fit its space."""


class NotFiniteError(Fault, FloatingPointError):
    """A value is not finite in float32."""


class LeafCheck:
    """Copies batches of one part of an observation into its space's dtype, or refuses them."""

    def __init__(self, name: str, space: Any) -> None:
        self._name = name
        self._space = space
        self._shape = space.shape
        self._dtype = space.dtype
        self._is_float = space.dtype.kind == "f"
        self._limit = 0.0
        if self._is_float:
            self._limit = min(LARGEST_VALUE, float(np.finfo(space.dtype).max))
        self._range = discrete_range(space)
        # The bounds of each value of a small batch, as lists.
        self._lows: list[int] = []
        self._highs: list[int] = []
        if self._range is not None and math.prod(space.shape) <= _MOST_FOR_LIST:
            low, high = self._range
            self._lows = np.broadcast_to(low, space.shape).ravel().tolist() * _MOST_FOR_LIST
            self._highs = np.broadcast_to(high, space.shape).ravel().tolist() * _MOST_FOR_LIST

    def read(self, batch: Any, axes: int = 1, single: bool = True) -> np.ndarray:
        """Returns a checked copy.

        Args:
            batch: The values.
            axes: How many leading axes they have.
            single: Whether the rows came one by one, so that an error should describe one row.
        """
        try:
            given = np.array(batch)  # A copy, since an environment may reuse its buffer.
        except ValueError:
            raise self._misshapen([_shape_of(row) for row in batch], axes, single) from None
        if given.shape[axes:] != self._shape or given.ndim < axes:
            raise self._misshapen(given.shape[1:] if single else given.shape, axes, single)
        values = given if given.dtype is self._dtype else self._cast(given)
        if self._is_float:
            if values is given and not _is_below(values, self._limit):
                self._refuse_large(values)
        elif self._range is not None:
            if values.size <= _MOST_FOR_LIST:
                listed = values.ravel().tolist()
                if all(map(le, self._lows, listed)) and all(map(le, listed, self._highs)):
                    return values
            outside = (values < self._range[0]) | (values > self._range[1])
            if np.count_nonzero(outside):
                raise self._outside(values[outside][0])
        return values

    def _cast(self, given: np.ndarray) -> np.ndarray:
        given = _numeric(given, f"'{self._name}'")
        if self._is_float:
            floats = given if given.dtype.kind == "f" else given.astype(np.float64)
            if not _is_below(floats, self._limit):
                self._refuse_large(floats)
            return given.astype(self._dtype)
        if given.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                values = given.astype(self._dtype)
        else:
            values = given.astype(self._dtype)
        changed = values != given
        if np.count_nonzero(changed):
            raise self._outside(given[changed][0])
        return values

    def _refuse_large(self, values: np.ndarray) -> None:
        raise self._outside(values.flat[np.abs(values).argmax()])

    def _outside(self, value: Any) -> Exception:
        found = f"an observation holds {value!s} in '{self._name}'"
        if not math.isfinite(value) or (self._is_float and abs(float(value)) >= LARGEST_VALUE):
            return _too_large(found, value)
        if self._range is not None:
            return ValueError(f"{found}, which must lie in {self._space}. Correct it or the space.")
        return ValueError(
            f"{found}, which its space's dtype {self._dtype} cannot hold. Correct it, or give the "
            "space a dtype that can."
        )

    def _misshapen(self, shape: Any, axes: int, single: bool) -> ValueError:
        leading = () if single else ("batch", "time")[:axes]
        return ValueError(
            f"expected {'one observation' if single else 'a batch of observations'} with "
            f"'{self._name}' of shape {(*leading, *self._shape)}, as its space says. "
            f"Received: shape {shape}."
        )


def discrete_range(space: spaces.Space) -> tuple[Any, Any] | None:
    """Returns the lowest and highest values of a discrete space. A `Box`'s need not hold."""
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return None


def read_masks(masks: Any, actions: Actions) -> np.ndarray:
    """Returns a batch of masks as booleans `(B, A)`.

    A `MultiDiscrete` mask is either flat, or has one part per entry, like Gymnasium's tuples.
    """
    if not actions.takes_masks:
        raise ValueError(f"an action mask needs discrete actions, not {actions.space}.")
    try:
        given = np.array(masks)
    except ValueError:
        given = np.zeros(0)
    if actions.is_nested and not _is_flat(given, masks, actions):
        return _read_nested_masks(masks, actions)
    if given.shape[1:] != (actions.size,) or given.dtype.kind == "O":
        rows = as_rows(masks) if np.iterable(masks) else [masks]
        given = np.array([_joined(row, actions) for row in rows]).reshape(-1, actions.size)
    if given.dtype.kind == "b":
        return given
    given = _numeric(given, "an action mask")
    legal = given.astype(bool)
    if legal.tobytes() != given.tobytes() and np.count_nonzero(legal != given):
        raise ValueError(
            "an action mask must hold 1 for each legal action and 0 for the others. Received: "
            f"{given[(legal != given).any(1)][0]}. For a mask that is added to logits, pass "
            "`mask == 0`."
        )
    return legal


def _is_flat(given: np.ndarray, masks: Any, actions: Actions) -> bool:
    """Whether a nest's masks come as rows of all its choices. A tuple holds columns."""
    is_numeric = given.dtype.kind != "O" and not isinstance(masks, tuple)
    return is_numeric and given.shape[1:] == (actions.size,)


def _read_nested_masks(masks: Any, actions: Actions) -> np.ndarray:
    """Takes a list of nested rows, or a nest with a batch for each discrete part."""
    kinds = [kind for _, kind in actions.parts if kind.takes_masks]
    if isinstance(masks, Mapping | tuple):
        columns = actions.split_mask(masks)
        rows = max((len(column) for column in columns if column is not None), default=1)
        columns = [[None] * rows if column is None else column for column in columns]
    else:
        by_row = [_mask_of_each_part(mask, actions, kinds) for mask in as_rows(masks)]
        columns = [[row[place] for row in by_row] for place in range(len(kinds))]
    parts = []
    for kind, column in zip(kinds, columns, strict=True):
        filled = [np.ones(kind.size, bool) if mask is None else mask for mask in column]
        parts.append(read_masks(filled, kind))
    return np.concatenate(parts, axis=1)


def _mask_of_each_part(mask: Any, actions: Actions, kinds: list[Actions]) -> list[Any]:
    if isinstance(mask, np.ndarray) and mask.shape == (actions.size,):
        return np.split(mask, np.cumsum([kind.size for kind in kinds])[:-1])
    return actions.split_mask(mask)


def require_legal(masks: np.ndarray, actions: Actions, ended: Sequence[int] = ()) -> None:
    """Rejects a mask with no legal action, except in the rows listed in `ended`."""
    # Fast path: without this many consecutive zeros, every entry has a legal action.
    if bytes(min(actions.choices)) not in masks.tobytes():
        return
    playable = np.logical_or.reduceat(masks, actions.starts, 1)
    if np.count_nonzero(playable) < playable.size:
        stuck = [row for row in (~playable).nonzero()[0].tolist() if row not in ended]
        if stuck:
            entry = _entry_name(actions, int(playable[stuck[0]].argmin()))
            raise ValueError(
                f"the action mask allows no action{entry}, though the episode has not terminated. "
                "Terminate it there (a truncated episode needs a legal action for its target), or "
                "allow an action that does nothing. "
                f"Received: {masks[stuck[0]] * 1}."
            )


def _entry_name(actions: Actions, entry: int) -> str:
    if actions.is_nested:
        paths = [path for path, kind in actions.parts for _ in kind.choices]
        return f" for the part {list(paths[entry])}"
    return f" for entry {entry}" if actions.shape else ""


def read_outcomes(rewards: Any, terminated: Any, truncated: Any) -> tuple[Any, Any, Any]:
    """Checks three tuples, and returns their values as immutable numbers and booleans."""
    for reward in rewards:
        if type(reward) not in _NUMBERS or not -LARGEST_VALUE < reward < LARGEST_VALUE:
            rewards = [read_reward(each) for each in rewards]
            break
    for flag in terminated + truncated:
        if flag is not False and type(flag) not in _FLAGS:
            terminated = [_flag("terminated", each) for each in terminated]
            truncated = [_flag("truncated", each) for each in truncated]
            break
    return rewards, terminated, truncated


def read_column(name: str, values: Any, size: int) -> np.ndarray:
    """Takes a `VectorEnv`'s "reward", "terminated" or "truncated", and returns a copy."""
    column = np.array(values)
    if column.shape != (size,):
        if column.size != size:
            raise ValueError(
                f"`{name}` must have shape ({size},), one value for each environment. "
                f"Received: shape {column.shape}."
            )
        column = column.reshape(size)
    if name != "reward":
        if column.dtype.kind == "b":
            return column
        return np.array([_flag(name, flag) for flag in column])
    column = _numeric(column, "the reward").astype(np.float64, copy=False)
    if _is_below(column, LARGEST_VALUE):
        return column
    return np.array([read_reward(reward) for reward in column])


def read_reward(reward: Any) -> float:
    value = _one_number("the reward", reward)
    if not abs(value) < LARGEST_VALUE:
        raise _too_large(f"the reward is {value:g}", value)
    return value


def _flag(name: str, flag: Any) -> bool:
    value = 0.0 if flag is None else _one_number(f"`{name}`", flag)
    if not math.isfinite(value):
        raise _too_large(f"`{name}` is {value}", value)
    return bool(value)


def _one_number(what: str, value: Any) -> float:
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    shape = _shape_of(value)
    if shape == "ragged" or math.prod(shape) != 1:
        raise ValueError(f"{what} must be one value. Received: shape {shape}, {value!r:.200}.")
    return float(_numeric(np.asarray(value), what).item())


def _is_below(values: np.ndarray, limit: float) -> bool:
    """Whether every value's magnitude is below `limit`. False if any is NaN."""
    if values.size <= _MOST_FOR_LIST and math.hypot(*values.ravel().tolist()) < limit:
        return True
    if values.size <= _MOST_FOR_DOT and float(np.vdot(values, values)) < limit * limit / 2:
        return True
    return float(np.abs(values).max(initial=0)) < limit


def _too_large(found: str, value: Any) -> Exception:
    if not abs(float(value)) < _FLOAT32_MAX:
        return FloatingPointError(f"{found}, which is not finite in float32.")
    return ValueError(
        f"{found}, and its magnitude must be under 1e18, or its square overflows float32 in "
        "training. Scale it down or clip it."
    )


def _numeric(values: np.ndarray, what: str) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    try:
        if values.dtype.kind in "OV":  # Such as Decimal and bfloat16.
            return values.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{what} must be numeric. Received: {values.tolist()!r:.200}.")


def _shape_of(value: Any) -> Any:
    try:
        return np.shape(value)
    except ValueError:
        return "ragged"


def _joined(mask: Any, actions: Actions) -> np.ndarray:
    parts = list(_parts(mask))
    whole = [(actions.size,)]
    by_entry = [(count,) for count in actions.choices]
    if [part.shape for part in parts] not in (whole, by_entry):
        wanted = f"have shape ({actions.size},), with 1 for each legal action"
        if actions.shape:
            wanted += f", or be a tuple of masks of sizes {actions.choices}"
        raise ValueError(
            f"an action mask must {wanted}. Received: shape {_shape_of(mask)}, {mask!r:.200}."
        )
    return np.concatenate(parts)


def _parts(mask: Any) -> Iterator[np.ndarray]:
    shape = _shape_of(mask)
    if shape == "ragged" or len(shape) > 1:
        for part in mask:
            yield from _parts(part)
    else:
        yield np.asarray(mask)
