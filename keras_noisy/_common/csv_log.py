"""Reads a CSV log, also after a spreadsheet has saved it again."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable

import numpy as np

from keras_noisy._common.paths import PathLike, read_bytes

# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. If it
# assumes another separator than the comma, it ignores our quotes and starts a cell after each one.
_CELL_START = r"(?:^|(?<=[,;|\t\r\n]))"
_FORMULA_START = r"""(?=[=+\-@'"\t\r])"""
# After a space only `=` is guarded, so that a name such as "seed -1" stays as it is.
_EQUALS = r"""(?=['"]*=)"""
_NEEDS_GUARD = re.compile(rf"{_CELL_START}{_FORMULA_START}|(?<= ){_EQUALS}")
_GUARD = re.compile(rf"{_CELL_START}'{_FORMULA_START}|(?<= )'{_EQUALS}")
_MISSING = ("", "na", "nan", "n/a", "#n/a", "null", "none")
# A sigma log's last columns, which are empty in some rows.
_OPTIONAL_COLUMNS = ("run", "run_id", "fit_id", "unit")
_Rows = list[tuple[int, list[str]]]


def with_guard(text: str) -> str:
    """Puts an apostrophe wherever a spreadsheet could see the start of a formula."""
    return _NEEDS_GUARD.sub("'", text)


def without_guard(cell: str) -> str:
    return _GUARD.sub("", cell)


class Log:
    """The rows below a header, each with its line number."""

    def __init__(self, path: PathLike, names: list[str], rows: _Rows) -> None:
        self._path, self.names, self._rows = path, names, rows

    def text(self, name: str) -> list[str]:
        if self.names.count(name) != 1:
            raise ValueError(f"'{self._path}' needs one column '{name}'. It has {self.names}.")
        return [row[self.names.index(name)] for _, row in self._rows]

    def optional_text(self, name: str) -> list[str]:
        """As `text`, but a missing column is an empty one."""
        return self.text(name) if name in self.names else [""] * len(self._rows)

    def steps(self) -> np.ndarray:
        """Returns the `step` column. Steps are integers, so separators mark thousands."""
        cells = [re.sub(r"[.,]0{1,2}$", "", cell) for cell in self.text("step")]
        grouped = r"\d{1,3}([.,' \xa0\u202f]\d{3})+"
        cells = [re.sub(r"\D", "", cell) if re.fullmatch(grouped, cell) else cell for cell in cells]
        steps = self._parse("step", cells)
        if np.isnan(steps).any():
            line, _ = self._rows[np.isnan(steps).argmax()]
            raise ValueError(f"'{self._path}', line {line}: `step` is empty.")
        return steps

    def numbers(self, name: str) -> np.ndarray:
        cells = self.text(name)
        commas = [cell for cell in cells if "," in cell]
        if commas and any("." in cell for cell in cells):
            raise ValueError(
                f"'{self._path}': the column '{name}' has both points and commas in its numbers, "
                f"as in {commas[0]!r}. Save it with one decimal mark and no thousands separator."
            )
        if commas and all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", cell) for cell in commas):
            others = [cell for _, row in self._rows for cell in row]
            if not any(re.fullmatch(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))", cell) for cell in others):
                raise ValueError(
                    f"'{self._path}': the comma of {commas[0]!r} in the column '{name}' may mark "
                    "decimals or thousands. Save it with no thousands separator."
                )
        return self._parse(name, cells)

    def _parse(self, name: str, cells: list[str]) -> np.ndarray:
        values = []
        for (line, _), cell in zip(self._rows, cells, strict=True):
            try:
                plain = cell.replace(",", ".").replace("\u2212", "-")
                values.append(math.nan if cell.lower() in _MISSING else float(plain))
            except ValueError:
                raise ValueError(
                    f"'{self._path}', line {line}: {cell!r} in column '{name}' is not a number."
                ) from None
        return np.array(values)


def read_log(path: PathLike, is_wanted: Callable[[str], bool]) -> Log:
    """Finds the header, which is the first line with several cells and a wanted column's name."""
    text = _decode(path)
    for delimiter in ",;\t|":
        stream = io.StringIO(text, newline=None)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error:
            continue
        rows = [(line, row) for line, row in rows if any(row)]
        for index, (_, header) in enumerate(rows):
            names = [name if "/" in name else name.lower() for name in header]
            if sum(map(bool, names)) > 1 and any(map(is_wanted, names)):
                body = [(line, row) for line, row in rows[index + 1 :] if row != header]
                return Log(path, names, _fitted(path, body, names))
    raise ValueError(
        f"'{path}' has no header line with the column that this plot needs. Sigma comes from "
        "`kn.callbacks.SigmaLogger`, and returns from `keras.callbacks.CSVLogger`."
    )


def _fitted(path: PathLike, rows: _Rows, names: list[str]) -> _Rows:
    if not rows:
        raise ValueError(f"'{path}' has a header, and no rows below it.")
    width = max(index + 1 for index, name in enumerate(names) if name)
    # A spreadsheet may drop empty cells at the end of a row.
    least = width
    while names[least - 1] in _OPTIONAL_COLUMNS:
        least -= 1
    for line, row in rows:
        if any(row[len(names) :]) or len(row) < least:
            raise ValueError(
                f"'{path}', line {line}: {len(row)} cells under a header of {width}. Either the "
                "line is cut short, or a comma separates both cells and decimals."
            )
    return [(line, row + [""] * (width - len(row))) for line, row in rows]


def _decode(path: PathLike) -> str:
    data = b"SQLite format" if str(path).startswith("sqlite:") else read_bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"SQLite format")):
        raise ValueError(f"'{path}' is a workbook or a database, not text. Save it as CSV.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
