"""Reads a user's batch, whether it comes as arrays, a table or a list of rows.

A data set, a `Transition` and a batch to act on all pass through here, so each takes what the
others take. A mapping, a tuple or a table holds columns. Any other sequence holds rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

Key = str | int


def is_table(given: object) -> bool:
    """Whether it has named columns, as a pandas `DataFrame` does."""
    return hasattr(given, "columns")


def in_order_of(first: Any, second: Any) -> Any:
    """Returns `second`, with its columns in the order of `first`'s if those are tables alike."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return {key: in_order_of(first.get(key), part) for key, part in second.items()}
    if not (is_table(first) and is_table(second)):
        return second
    names = list(first.columns)
    others = list(second.columns)
    if names != others and set(names) == set(others):
        return second[names]
    return second


def pick_column(given: Any, space: spaces.Space, path: tuple[Key, ...]) -> Any:
    """Returns one part of a batch of observations of `space`, with a value for each row.

    Raises:
        LookupError, TypeError: If the batch lacks that part.
    """
    for key in path:
        assert isinstance(space, spaces.Dict | spaces.Tuple)
        is_position = isinstance(space, spaces.Tuple)
        if is_table(given):
            given = given[given.columns[key] if is_position else key]
        elif isinstance(given, Mapping | tuple):
            given = given[key]  # type: ignore[index]
        elif is_position:
            given = [_entry_at(row, int(key), len(space)) for row in given]
        else:
            given = [row[key] for row in given]
        space = space[key]  # type: ignore[index]
    return given


def decode_categories(name: str, given: Any, space: spaces.Space) -> Any:
    """Numbers the labels of a pandas categorical column, for a `Discrete` space.

    Labels that are members of the space themselves stay as they are.
    """
    categorical = getattr(given, "cat", given)
    labels = getattr(categorical, "categories", None)
    if labels is None or not isinstance(space, spaces.Discrete):
        return given
    if set(labels) <= set(range(space.start, space.start + space.n)):
        return given
    if len(labels) != space.n:
        raise ValueError(
            f"`{name}` has the {len(labels)} categories {list(labels)!s:.200}, and {space} has "
            f"{space.n}, so it is not known which is which. Give the column all its categories, "
            "always in one order, with `astype(pandas.CategoricalDtype([...]))`."
        )
    return np.where(np.asarray(categorical.codes) < 0, np.nan, categorical.codes + space.start)


def read_numbers(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `(rows, *shape)` numbers, without a copy where they are an array already.

    Raises:
        ValueError: It names the first row that is not numeric or has another shape.
    """
    if type(given) is np.ndarray and given.ndim and given.dtype.kind in "biuf":
        values = given
    else:
        values = _converted(name, given, shape)
    if len(values) and not _fits(values.shape[1:], shape):
        raise _misshapen(name, 0, shape, values.shape[1:])
    return values.reshape(len(values), *shape)


def row_of(batch: Any, row: int) -> Any:
    """Returns one row of a batch, which may be nested, a table or a list of rows."""
    if isinstance(batch, Mapping):
        return {key: row_of(part, row) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(part, row) for part in batch)
    if batch is None:
        return None
    return batch.iloc[row] if hasattr(batch, "iloc") else batch[row]


def as_rows(given: Any) -> Any:
    """Returns something to iterate over by row. A table itself would give its names."""
    return given.to_numpy() if hasattr(given, "to_numpy") else given


def _entry_at(row: Any, position: int, size: int) -> Any:
    # Without this test, a list of columns would pass for a few rows.
    if len(row) != size:
        raise IndexError(f"A row has {len(row)} parts, not {size}.")
    return row.iloc[position] if hasattr(row, "iloc") else row[position]


def _converted(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    has_rows = hasattr(given, "__len__") and getattr(given, "ndim", 1) != 0
    if isinstance(given, str | Mapping) or not has_rows:
        raise ValueError(f"`{name}` must have a value for each row. Received: {given!r:.200}")
    if getattr(getattr(given, "dtype", None), "kind", None) in ("m", "M"):
        raise ValueError(f"`{name}` must be numeric, not times. Convert it to seconds, say.")
    if np.ma.is_masked(given):
        given = given.astype(float).filled(np.nan)
    values = _as_array(given)
    if values is not None:
        return values
    # The rows are arrays themselves, or there are missing values or text.
    rows = as_rows(given)
    if isinstance(rows, np.ndarray):
        values = _as_array(rows.tolist())
    return _row_by_row(name, rows, shape) if values is None else values


def _as_array(given: Any) -> np.ndarray | None:
    try:
        values = np.asarray(given)
    except ValueError:
        return None
    return values if values.dtype.kind in "biuf" and values.ndim else None


def _row_by_row(name: str, rows: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = np.empty((len(rows), *shape))
    for index, given in enumerate(rows):
        try:
            row = np.asarray(given, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise _not_numeric(name, index, given) from None
        if not _fits(row.shape, shape):
            raise _misshapen(name, index, shape, row.shape)
        values[index] = row.reshape(shape)
    for index, given in enumerate(rows):  # Last, since one bad cell makes text of a whole column.
        if np.asarray(given).dtype.kind in "USmM":
            raise _not_numeric(name, index, given)
    return values


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """A table's column stands for a vector of one entry, and the reverse."""
    return given == shape or {given, shape} == {(), (1,)}


def _not_numeric(name: str, row: int, received: object) -> ValueError:
    hint = ""
    if isinstance(received, str):
        hint = (
            ". If these are the labels of a `Discrete` space, list them in that space's order, "
            "with `astype(pandas.CategoricalDtype([...]))`."
        )
    return ValueError(f"Row {row} of `{name}` must be numeric. Received: {received!r:.200}{hint}")


def _misshapen(name: str, row: int, shape: tuple[int, ...], received: object) -> ValueError:
    return ValueError(f"Row {row} of `{name}` must have shape {shape}. Received: shape {received}")
