"""Reads the columns of logged data, and names the column and the row of anything bad."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy._common.checks import LARGEST_VALUE
from keras_noisy.actions import Actions
from keras_noisy.envs import Leaf, as_rows, decode_categories, pick_column, read_masks, read_numbers

# Columns are checked in chunks, so that no temporary array is as large as the data.
_PIECE_VALUES = 1 << 20


def pieces(count: int, row_size: int = 1) -> Iterator[slice]:
    """Splits `count` rows of `row_size` values each into slices of a bounded size."""
    rows = max(1, _PIECE_VALUES // max(1, row_size))
    return (slice(start, min(count, start + rows)) for start in range(0, count, rows))


def read_leaf(name: str, given: Any, space: spaces.Space, leaf: Leaf) -> np.ndarray:
    """Takes nested columns, or a list of nested rows, of observations of `space`."""
    label = name + "".join(f"[{key!r}]" for key in leaf.path)
    try:
        part = pick_column(given, space, leaf.path)
    except (LookupError, TypeError):
        raise ValueError(f"`{label}` is missing, and the observation's space has it.") from None
    return read_column(label, part, leaf.space)


def read_actions(given: Any, actions: Actions, clip: bool = False) -> Any:
    """Returns a copy in the space's form. With `clip`, a `Box`'s are moved into its bounds."""
    columns = []
    for (path, kind), column in zip(actions.parts, actions.split(given), strict=True):
        name = "actions" + "".join(f"[{key!r}]" for key in path)
        columns.append(_read_action_part(name, column, kind.space, clip))
    return actions.nest(columns)


def _read_action_part(name: str, given: Any, space: spaces.Space, clip: bool) -> np.ndarray:
    column = read_column(name, given, space)
    if not isinstance(space, spaces.Box):
        return column
    if clip:
        return np.clip(column, space.low, space.high)
    low, high = _bounds(space)
    advice = (
        " If the environment clipped such actions, clip them too, with `np.clip` or "
        "`from_minari(..., clip_actions=True)`. If it executed them, widen the action space."
    )
    for rows in pieces(len(column), column[:1].size):
        piece = column[rows]
        require(name, (piece >= low) & (piece <= high), piece, rows, f"in {space}", advice)
    return column


def read_mask_column(name: str, given: Any, actions: Actions) -> np.ndarray:
    """Returns booleans `(rows, A)`. A row of a `MultiDiscrete` may be a tuple of masks."""
    if not actions.takes_masks:
        raise ValueError(f"`{name}` needs discrete actions, not {actions.space}.")
    if actions.is_nested and isinstance(given, Mapping | tuple):
        return read_masks(given, actions)
    try:
        return read_column(name, given, spaces.MultiBinary(actions.size)).view(bool)
    except ValueError:
        if not actions.shape or not np.iterable(given):
            raise
    rows = as_rows(given)
    masks = np.empty((len(rows), actions.size), np.bool_)
    for row, mask in enumerate(rows):
        try:
            masks[row] = read_masks([mask], actions)[0]
        except ValueError as error:
            raise ValueError(f"Row {row} of `{name}`: {error}") from None
    return masks


def read_column(name: str, given: Any, space: Any) -> np.ndarray:
    """Returns a copy in the space's dtype. A `Box`'s bounds need not hold."""
    values = read_numbers(name, decode_categories(name, given, space), space.shape)
    column = np.empty(values.shape, space.dtype)
    for rows in pieces(len(values), values[:1].size):
        piece = values[rows]
        with np.errstate(all="ignore"):
            column[rows] = piece
            if piece.dtype.kind == "f":
                fits = np.isfinite(column[rows]) & (np.abs(piece) < np.float64(LARGEST_VALUE))
                require(name, fits, piece, rows, "a finite number of a magnitude under 1e18")
        if column.dtype.kind != "f" and piece.dtype != column.dtype:
            wanted = "true or false" if column.dtype.kind == "b" else f"in {space}"
            require(name, column[rows] == piece, piece, rows, wanted)
        if not isinstance(space, spaces.Box):
            low, high = _bounds(space)
            is_inside = (column[rows] >= low) & (column[rows] <= high)
            require(name, is_inside, piece, rows, f"in {space}")
    return column


def require(
    name: str, is_good: np.ndarray, values: np.ndarray, rows: slice, wanted: str, advice: str = ""
) -> None:
    """Raises for the first of some `rows` of a column in which `is_good` is not all true."""
    if not is_good.all():
        row = int(is_good.reshape(len(is_good), -1).all(1).argmin())
        raise ValueError(
            f"Row {rows.start + row} of `{name}` must be {wanted}. "
            f"Received: {values[row]!s:.200}.{advice}"
        )


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        finite_bounds = np.nan_to_num([space.low, space.high], posinf=0, neginf=0)
        rounding = 1e-6 * np.abs(finite_bounds).max(axis=0)
        return space.low - rounding, space.high + rounding
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (count - 1)
