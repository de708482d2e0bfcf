"""Named tuples whose fields are columns of one length."""

from typing import Any, TypeVar

import numpy as np

Table = TypeVar("Table", bound=tuple[Any, ...])


def join_rows(tables: list[Table]) -> Table:
    """Returns one table of the same class, with the rows of them all."""
    return type(tables[0])(*map(np.concatenate, zip(*tables, strict=True)))
