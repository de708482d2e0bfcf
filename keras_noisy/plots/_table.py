"""Reads a CSV log, also after a spreadsheet has saved it again."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_noisy._common.paths import PathLike, read_bytes
from keras_noisy._common.text import decode

_SEPARATORS = ",;\t|"
# How an .xlsx file, an .xls file and an SQLite database begin.
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"SQLite format")
_MISSING = ("", "na", "nan", "n/a", "#n/a", "null", "none")
# A sigma log's last columns. A spreadsheet may drop them from a row in which they are empty.
_OPTIONAL_COLUMNS = ("run", "run_id", "fit_id", "unit")

_ZERO_DECIMALS = re.compile(r"[.,]0{1,2}$")
_GROUPED_INTEGER = re.compile(r"\d{1,3}([.,' \xa0\u202f]\d{3})+")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_SURELY_DECIMALS = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class Table:
    """The rows below a header.

    Attributes:
        names: The names of the columns.
    """

    def __init__(self, path: PathLike, names: list[str], rows: list[_Row]) -> None:
        self.names = names
        self._path = path
        self._rows = rows

    def text(self, name: str) -> list[str]:
        if self.names.count(name) != 1:
            raise ValueError(f"'{self._path}' needs one column '{name}'. It has {self.names}.")
        column = self.names.index(name)
        return [row.cells[column] for row in self._rows]

    def optional_text(self, name: str) -> list[str]:
        """As `text`, but a missing column is an empty one."""
        if name not in self.names:
            return [""] * len(self._rows)
        return self.text(name)

    def steps(self) -> np.ndarray:
        """Returns the `step` column."""
        steps = self._parse("step", [_plain_integer(cell) for cell in self.text("step")])
        if np.isnan(steps).any():
            row = self._rows[np.isnan(steps).argmax()]
            raise ValueError(f"'{self._path}', line {row.line}: `step` is empty.")
        return steps

    def numbers(self, name: str) -> np.ndarray:
        """Returns a column whose decimal mark is a point or a comma. Empty cells are NaN."""
        cells = self.text(name)
        with_comma = [cell for cell in cells if "," in cell]
        if not with_comma:
            return self._parse(name, cells)
        if any("." in cell for cell in cells):
            raise ValueError(
                f"'{self._path}': the column '{name}' has both points and commas in its numbers, "
                f"as in {with_comma[0]!r}. Save it with one decimal mark and no thousands "
                "separator."
            )
        if all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)) and not self._has_decimal_commas():
            raise ValueError(
                f"'{self._path}': the comma of {with_comma[0]!r} in the column '{name}' may mark "
                "decimals or thousands. Save it with no thousands separator."
            )
        return self._parse(name, cells)

    def _has_decimal_commas(self) -> bool:
        return any(_SURELY_DECIMALS.fullmatch(cell) for row in self._rows for cell in row.cells)

    def _parse(self, name: str, cells: list[str]) -> np.ndarray:
        values = []
        for row, cell in zip(self._rows, cells, strict=True):
            try:
                values.append(_number(cell))
            except ValueError:
                raise ValueError(
                    f"'{self._path}', line {row.line}: {cell!r} in column '{name}' is not a number."
                ) from None
        return np.array(values)


def read_table(path: PathLike, is_wanted: Callable[[str], bool]) -> Table:
    """Reads from the header on, which is the first line with several cells and a wanted name."""
    text = _text_of(path)
    for separator in _SEPARATORS:
        rows = _rows_of(text, separator)
        for index, header in enumerate(rows):
            # The name of a layer, which has a slash before it, keeps its case.
            names = [cell if "/" in cell else cell.lower() for cell in header.cells]
            if sum(map(bool, names)) > 1 and any(map(is_wanted, names)):
                body = [row for row in rows[index + 1 :] if row.cells != header.cells]
                return Table(path, names, _padded(path, body, names))
    raise ValueError(
        f"'{path}' has no header line with the column that this plot needs. Sigma comes from "
        "`kn.callbacks.SigmaLogger`, and returns from `keras.callbacks.CSVLogger`."
    )


def _text_of(path: PathLike) -> str:
    if not str(path).startswith("sqlite:"):
        data = read_bytes(path)
        if not data.startswith(_BINARY_STARTS):
            return decode(data)
    raise ValueError(f"'{path}' is a workbook or a database, not text. Save it as CSV.")


def _rows_of(text: str, separator: str) -> list[_Row]:
    """Returns the rows that are not empty, or none if the text cannot be split that way."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    return [row for row in rows if any(row.cells)]


def _padded(path: PathLike, rows: list[_Row], names: list[str]) -> list[_Row]:
    """Returns the rows with a cell for each name, or raises if a row does not fit the header."""
    if not rows:
        raise ValueError(f"'{path}' has a header, and no rows below it.")
    width = max(index + 1 for index, name in enumerate(names) if name)
    required = width
    while names[required - 1] in _OPTIONAL_COLUMNS:
        required -= 1
    for line, cells in rows:
        if any(cells[len(names) :]) or len(cells) < required:
            raise ValueError(
                f"'{path}', line {line}: {len(cells)} cells under a header of {width}. Either the "
                "line is cut short, or a comma separates both cells and decimals."
            )
    return [_Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _plain_integer(cell: str) -> str:
    """Turns "2.000" and "2 000,00" into "2000". In an integer, a separator marks thousands."""
    cell = _ZERO_DECIMALS.sub("", cell)
    if _GROUPED_INTEGER.fullmatch(cell):
        return re.sub(r"\D", "", cell)
    return cell


def _number(cell: str) -> float:
    if cell.lower() in _MISSING:
        return math.nan
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
