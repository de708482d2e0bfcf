"""Reads the columns of logged data, and names the column and the row of anything bad."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from keras_noisy._common.checks import LARGEST_VALUE
from keras_noisy.envs import Leaf

# Columns are checked in chunks, so that no temporary array is as large as the data.
_PIECE_VALUES = 1 << 20


def pieces(count: int, row_size: int = 1) -> Iterator[slice]:
    rows = max(1, _PIECE_VALUES // max(1, row_size))
    return (slice(start, min(count, start + rows)) for start in range(0, count, rows))


def in_order_of(first: Any, second: Any) -> Any:
    """Returns `second`, with its columns in the order of `first`'s if those are tables alike."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return {key: in_order_of(first.get(key), part) for key, part in second.items()}
    names, others = (list(getattr(table, "columns", ())) for table in (first, second))
    return second[names] if names != others and set(names) == set(others) else second


def read_leaf(name: str, given: Any, leaf: Leaf) -> np.ndarray:
    """Takes nested columns, or a list of nested rows."""
    label = name + "".join(f"[{key!r}]" for key in leaf.path)
    try:
        part = _pick(given, leaf.path)
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"`{label}` is missing, and the observation's space has it.") from None
    return read_column(label, part, leaf.space)


def read_column(name: str, given: Any, space: Any, bounded: bool = False) -> np.ndarray:
    """Returns a copy in the space's dtype. Only with `bounded` must a `Box`'s bounds hold."""
    values = _numbers(name, given, space.shape)
    column = np.empty(values.shape, space.dtype)
    for rows in pieces(len(values), values[:1].size):
        piece, is_float = values[rows], column.dtype.kind == "f"
        with np.errstate(all="ignore"):
            column[rows] = piece
            if piece.dtype.kind == "f":
                fits = np.isfinite(column[rows]) & (np.abs(piece) < np.float64(LARGEST_VALUE))
                require(name, fits, piece, rows, "a finite number of a magnitude under 1e18")
        if not is_float and piece.dtype != column.dtype:
            wanted = "true or false" if column.dtype.kind == "b" else f"in {space}"
            require(name, column[rows] == piece, piece, rows, wanted)
        if bounded or not isinstance(space, spaces.Box):
            low, high = _bounds(space)
            require(
                name, (column[rows] >= low) & (column[rows] <= high), piece, rows, f"in {space}"
            )
    return column


def require(name: str, is_good: np.ndarray, values: np.ndarray, rows: slice, wanted: str) -> None:
    if not is_good.all():
        row = int(is_good.reshape(len(is_good), -1).all(1).argmin())
        raise ValueError(
            f"Row {rows.start + row} of `{name}` must be {wanted}. Received: {values[row]!s:.200}"
        )


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        rounding = 1e-6 * np.maximum(
            *np.abs(np.nan_to_num([space.low, space.high], posinf=0, neginf=0))
        )
        return space.low - rounding, space.high + rounding
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (count - 1)


def _pick(given: Any, path: tuple[Any, ...]) -> Any:
    for depth, key in enumerate(path):
        has_columns = isinstance(given, Mapping | tuple) or hasattr(given, "columns")
        if not has_columns:  # A sequence of rows.
            return [Leaf(path[depth:], None).pick(row) for row in given]
        is_place = isinstance(key, int) and hasattr(given, "columns")
        given = given[given.columns[key] if is_place else key]
    return given


def _numbers(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `(rows, *shape)` numbers, without a copy where they are an array already."""
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__"):
        raise ValueError(f"`{name}` must have a value for each row. Received: {given!r:.200}")
    if getattr(getattr(given, "dtype", None), "kind", None) in ("m", "M"):
        raise ValueError(f"`{name}` must be numeric, not times. Convert it to seconds, say.")
    values = _as_array(given.astype(float).filled(np.nan) if np.ma.is_masked(given) else given)
    if values is None:  # Rows that are arrays themselves, missing values, or text.
        rows = given.to_numpy() if hasattr(given, "to_numpy") else given
        values = _as_array(rows.tolist()) if isinstance(rows, np.ndarray) else None
        if values is None:
            values = _row_by_row(name, rows, lambda row: _fits(row.shape, shape), shape)
    if len(values) and not _fits(values.shape[1:], shape):
        raise _misshapen(name, 0, shape, values.shape[1:])
    return values.reshape(len(values), *shape)


def _as_array(given: Any) -> np.ndarray | None:
    try:
        values = np.asarray(given)
    except ValueError:
        return None
    return values if values.dtype.kind in "biuf" and values.ndim else None


def _row_by_row(name: str, rows: Any, fits: Callable[[Any], bool], shape: Any) -> np.ndarray:
    values = np.empty((len(rows), *shape))
    for index, given in enumerate(rows):
        try:
            row = np.asarray(given, np.float64)
        except (TypeError, ValueError):
            row = None
        if row is None:
            raise _not_numeric(name, index, given)
        if not fits(row):
            raise _misshapen(name, index, shape, row.shape)
        values[index] = row.reshape(shape)
    for index, given in enumerate(rows):  # Last, since one bad cell makes text of a whole column.
        if isinstance(given, str):
            raise _not_numeric(name, index, given)
    return values


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """A table's column stands for a vector of one entry, and the reverse."""
    return given == shape or {given, shape} == {(), (1,)}


def _not_numeric(name: str, row: int, received: Any) -> ValueError:
    return ValueError(f"Row {row} of `{name}` must be numeric. Received: {received!r:.200}")


def _misshapen(name: str, row: int, shape: Any, received: Any) -> ValueError:
    return ValueError(f"Row {row} of `{name}` must have shape {shape}. Received: shape {received}")
