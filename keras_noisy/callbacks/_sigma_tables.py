"""The two kinds of table that SigmaLogger appends to."""

import contextlib
import csv
import io
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from keras_noisy._common import checks
from keras_noisy._common.csv_log import with_guard

STATISTICS = ("mean_abs", "mean", "std", "min", "max")
COLUMNS = ("step", "timestamp", "network", "layer", "variable", *STATISTICS)


class CsvTable:
    """A UTF-8 file with a header line."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def open(self) -> tuple[int, datetime] | None:
        """Makes the file ready for more rows, and returns the step and time of its last one."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        text = self._path.read_text("utf-8-sig", "replace") if self._path.exists() else ""
        rows = [row for row in csv.reader(io.StringIO(text)) if row]
        if not rows:
            self._write([COLUMNS])
        elif tuple(rows[0]) != COLUMNS:
            raise ValueError(
                f"Cannot append to '{self._path}': its first line is not {','.join(COLUMNS)}. If "
                "a spreadsheet saved it, or it is another log, choose a new file."
            )
        elif not text.endswith("\n"):  # A kill or an editor left the last line open.
            self._write([()])
        for row in reversed(rows):
            with contextlib.suppress(ValueError, IndexError):
                return int(row[0]), datetime.fromisoformat(row[1])
        return None

    def append(self, rows: list[dict[str, Any]]) -> None:
        lines = []
        for row in rows:
            layer = with_guard(row["layer"])
            cells = row | {"timestamp": row["timestamp"].isoformat(), "layer": layer}
            lines.append([cells[column] for column in COLUMNS])
        self._write(lines)

    def close(self) -> None:
        """Nothing stays open between epochs."""

    def _write(self, lines: list[Any]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(lines)
        with self._path.open("ab") as file:  # In one piece, so that a kill splits no epoch.
            file.write(text.getvalue().encode())


class SqlTable:
    """The table `sigma` of a database."""

    def __init__(self, destination: Any) -> None:
        self._sql = sql = checks.import_extra("sqlalchemy", "sql")
        self._owned = isinstance(destination, str | sql.URL)
        if not (self._owned or isinstance(destination, sql.Engine)):
            raise TypeError(
                "`destination` must be None, a .csv path, or an SQLAlchemy URL or engine. "
                f"Received: {destination!r}"
            )
        self._engine = sql.create_engine(destination) if self._owned else destination
        types = [sql.BigInteger, sql.DateTime(timezone=True), *[sql.Text] * 3, *[sql.Double] * 5]
        self._table = sql.Table("sigma", sql.MetaData(), *map(sql.Column, COLUMNS, types))

    def open(self) -> tuple[int, datetime] | None:
        """Makes the table if need be, and returns the step and time of its latest row."""
        self._table.create(self._engine, checkfirst=True)
        found = [column["name"] for column in self._sql.inspect(self._engine).get_columns("sigma")]
        if not set(COLUMNS) <= set(found):
            raise ValueError(f"The table `sigma` has the columns {found}, not {list(COLUMNS)}.")
        columns = self._table.c
        latest = self._sql.select(columns.step, columns.timestamp).order_by(
            columns.timestamp.desc()
        )
        with self._engine.connect() as connection:
            return connection.execute(latest.limit(1)).first()

    def append(self, rows: list[dict[str, Any]]) -> None:
        with self._engine.begin() as connection:
            connection.execute(self._table.insert(), rows)

    def close(self) -> None:
        if self._owned:
            self._engine.dispose()
