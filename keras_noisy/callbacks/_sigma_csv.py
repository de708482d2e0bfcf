"""A sigma log in a CSV file, which several runs may append to at once."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from keras_noisy._common import locks, paths
from keras_noisy._common.csv_log import with_guard, without_guard
from keras_noisy.callbacks._runs import CurveEnd
from keras_noisy.callbacks._sigma_rows import COLUMNS, Row, curve_end
from keras_noisy.saving import atomic_path, missing_sigma_columns

_NAMES = ("layer", "run")
# If this many bytes before the last known end are unchanged, the file has only grown.
_OVERLAP = 256


class CsvTable:
    """A `Table` in a UTF-8 file with a header line."""

    def __init__(self, path: paths.PathLike, run: str | None) -> None:
        self._path = paths.resolve(path)
        self._run = with_guard(run or "")
        # What has been read so far, so that an epoch reads only the rows that are new.
        self._length = 0
        self._tail = b""
        self._last_rows: dict[str, list[Row]] = {}

    def prepare(self) -> None:
        with self.transaction(None):
            self._write(b"")  # Even an empty write shows that the file can be written.

    @contextlib.contextmanager
    def transaction(self, taken_over: str | None) -> Iterator[None]:
        with paths.os_errors():
            tf.io.gfile.makedirs(os.path.dirname(self._path) or ".")
        with locks.exclusive(self._path):
            self._catch_up()
            yield

    def ends(self, run_id: str | None) -> dict[str, CurveEnd]:
        wanted = [key for key in self._last_rows if run_id in (None, key)]
        return {key: curve_end(self._last_rows[key]) for key in wanted}

    def append(self, rows: list[Row]) -> None:
        lines = []
        for row in rows:
            text = {
                "layer": with_guard(row["layer"]),
                "run": self._run,
                "timestamp": row["timestamp"].isoformat(),
            }
            cells = row | text
            lines.append([cells[column] for column in COLUMNS])
        self._write(_encoded(lines))

    def close(self) -> None:
        """Nothing stays open between epochs."""

    def _catch_up(self) -> None:
        """Reads the rows that are new. Afterwards the file has all columns and whole rows."""
        data = self._read(self._length - len(self._tail))
        has_only_grown = self._tail and data.startswith(self._tail) and data.endswith(b"\n")
        if has_only_grown:
            added = data[len(self._tail) :]
            rows = _decoded(added)
            self._length += len(added)
        else:
            if self._length:
                data = self._read(0)
            data = self._repaired(data)
            rows = _decoded(data)[1:]
            self._length = len(data)
            self._last_rows = {}
        self._tail = data[-_OVERLAP:]
        for cells in rows:
            self._remember(dict(zip(COLUMNS, cells, strict=False)))

    def _remember(self, row: Row) -> None:
        if row.get("run") != self._run or not row.get("run_id") or not row.get("unit"):
            return
        try:
            row |= {"step": int(row["step"]), "mean_abs": float(row["mean_abs"])}
        except ValueError:  # A row that was edited by hand is no place to go on from.
            return
        last = self._last_rows.get(row["run_id"])
        if last is None or row["step"] > last[0]["step"]:
            self._last_rows[row["run_id"]] = [row]
        elif row["step"] == last[0]["step"]:
            last.append(row)

    def _repaired(self, data: bytes) -> bytes:
        """Brings a new, an old or a damaged file into shape, and returns its contents."""
        header, *rows = _decoded(data) or [list(COLUMNS)]
        missing = missing_sigma_columns(header)
        if missing is None or (*header, *missing) != COLUMNS:
            raise ValueError(
                f"Cannot append to '{self._path}': its first line is not {','.join(COLUMNS)}. If "
                "a spreadsheet saved it, or it is another log, choose a new file."
            )
        is_terminated = data.endswith(b"\n")
        if is_terminated and not missing and data.strip():
            return data
        if rows and not is_terminated and _is_cut_short(rows[-1], header):
            rows.pop()
        whole = _encoded([COLUMNS, *map(_with_all_columns, rows)])
        if data:
            self._replace(whole)
        else:
            self._write(whole)
        return whole

    def _read(self, offset: int) -> bytes:
        with paths.os_errors():
            if not tf.io.gfile.exists(self._path):
                return b""
        with paths.local_copy(self._path) as local, local.open("rb") as file:
            file.seek(offset)
            return file.read()

    def _replace(self, data: bytes) -> None:
        with atomic_path(self._path) as partial:
            partial.write_bytes(data)

    def _write(self, data: bytes) -> None:
        if paths.is_url(self._path):  # Object stores cannot append, so rewrite the whole file.
            self._replace(self._read(0) + data)
            return
        # A single write, so that a crash does not split an epoch's rows.
        with open(self._path, "ab", buffering=0) as file:
            written = file.write(data)
            if written < len(data):
                file.truncate(file.tell() - written)
                raise OSError(f"There is no room for more rows in '{self._path}'.")


def _is_cut_short(cells: list[str], header: list[str]) -> bool:
    """Whether a last row with no line ending was cut by a crash, and not by an editor."""
    if tuple(header) != COLUMNS:
        return missing_sigma_columns(header[: len(cells)]) is None
    if len(cells) < len(COLUMNS):
        return True
    row = dict(zip(COLUMNS, cells, strict=False))
    return bool(row["run_id"]) and row["unit"] not in ("steps", "updates")


def _with_all_columns(cells: list[str]) -> list[str]:
    cells = cells + [""] * (len(COLUMNS) - len(cells))
    for index in map(COLUMNS.index, _NAMES):
        cells[index] = with_guard(without_guard(cells[index]))
    return cells


def _decoded(data: bytes) -> list[list[str]]:
    text = data.decode("utf-8-sig", "surrogateescape")
    return [row for row in csv.reader(io.StringIO(text, newline="")) if row]


def _encoded(lines: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    plain = csv.writer(text)
    # Quotes keep a name in one cell where a spreadsheet splits at commas and at other marks.
    quoting = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for line in lines:
        names = "".join(str(line[COLUMNS.index(name)]) for name in _NAMES)
        writer = quoting if any(mark in names for mark in ";|\t") else plain
        writer.writerow(line)
    return text.getvalue().encode("utf-8", "surrogateescape")
