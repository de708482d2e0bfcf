"""The two kinds of table that SigmaLogger appends to."""

import contextlib
import csv
import io
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from keras_noisy._common import checks
from keras_noisy._common.csv_log import with_guard
from keras_noisy.runtime import atomic_path

STATISTICS = ("mean_abs", "mean", "std", "min", "max")
# A table from 0.1.0 has only these. It gets `run` when a named run first comes to it.
OLD_COLUMNS = ("step", "timestamp", "network", "layer", "variable", *STATISTICS)
COLUMNS = (*OLD_COLUMNS, "run")


class Logged(NamedTuple):
    """What a row says about how far a run has got."""

    step: int
    time: datetime
    mean_abs: float


class CsvTable:
    """One run's rows in a UTF-8 file with a header line."""

    def __init__(self, path: str | os.PathLike[str], run: str | None) -> None:
        self._path, self._run = Path(path), with_guard(run or "")
        self._columns: tuple[str, ...] = COLUMNS

    def open(self) -> list[Logged]:
        """Makes the file ready for more rows, and returns those of this run, oldest first."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        data = self._path.read_bytes() if self._path.exists() else b""
        text = data.decode("utf-8-sig", "surrogateescape")
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if row]
        self._columns = tuple(rows[0]) if rows else COLUMNS
        if not rows:
            self._write([COLUMNS])
        elif self._columns not in (COLUMNS, OLD_COLUMNS):
            raise ValueError(
                f"Cannot append to '{self._path}': its first line is not {','.join(COLUMNS)}. If "
                "a spreadsheet saved it, or it is another log, choose a new file."
            )
        elif self._columns == OLD_COLUMNS and self._run:
            self._add_run_column(rows[1:])
        elif not text.endswith("\n"):  # A kill or an editor left the last line open.
            self._write([()])
        found = []
        for row in (dict(zip(COLUMNS, cells, strict=False)) for cells in rows[1:]):
            if row.get("run", "") == self._run:
                with contextlib.suppress(ValueError, KeyError):
                    time = datetime.fromisoformat(row["timestamp"])
                    found.append(_logged(int(row["step"]), time, float(row["mean_abs"])))
        return found

    def append(self, rows: list[dict[str, Any]]) -> None:
        lines = []
        for row in rows:
            names = {"layer": with_guard(row["layer"]), "run": self._run}
            cells = row | names | {"timestamp": row["timestamp"].isoformat()}
            lines.append([cells[column] for column in self._columns])
        # A spreadsheet may also split a bare cell at these, and run what follows.
        self._write(lines, quoted=";" in self._run or "\t" in self._run)

    def close(self) -> None:
        """Nothing stays open between epochs."""

    def _add_run_column(self, rows: list[list[str]]) -> None:
        with atomic_path(self._path) as partial:
            partial.write_bytes(_encoded([COLUMNS, *([*row, ""] for row in rows)]))
            shutil.copymode(self._path, partial)
        self._columns = COLUMNS

    def _write(self, lines: list[Any], quoted: bool = False) -> None:
        with self._path.open("ab") as file:  # In one piece, so that a kill splits no epoch.
            file.write(_encoded(lines, quoted))


class SqlTable:
    """One run's rows in the table `sigma` of a database."""

    def __init__(self, destination: Any, run: str | None) -> None:
        self._sql = sql = checks.import_extra("sqlalchemy", "sql")
        self._owned = isinstance(destination, str | sql.URL)
        if not (self._owned or isinstance(destination, sql.Engine)):
            raise TypeError(
                "`destination` must be None, a .csv path, or an SQLAlchemy URL or engine. "
                f"Received: {destination!r}"
            )
        self._engine = sql.create_engine(destination) if self._owned else destination
        types = [sql.BigInteger, sql.DateTime(timezone=True), *[sql.Text] * 3, *[sql.Double] * 5]
        columns = map(sql.Column, COLUMNS, [*types, sql.Text])
        self._table, self._run = sql.Table("sigma", sql.MetaData(), *columns), run

    def open(self) -> list[Logged]:
        """Makes the table ready for more rows, and returns those of this run, oldest first."""
        sql, columns = self._sql, self._table.c
        self._table.create(self._engine, checkfirst=True)
        found = [column["name"] for column in sql.inspect(self._engine).get_columns("sigma")]
        if not set(OLD_COLUMNS) <= set(found):
            raise ValueError(f"The table `sigma` has the columns {found}, not {list(COLUMNS)}.")
        rows = sql.select(columns.step, columns.timestamp, columns.mean_abs)
        if "run" in found or self._run:
            rows = rows.where(columns.run == self._run)
        with self._engine.begin() as connection:
            if "run" not in found and self._run:
                column = sql.schema.CreateColumn(columns.run).compile(self._engine)
                connection.execute(sql.text(f"ALTER TABLE sigma ADD {column}"))
            return [_logged(*row) for row in connection.execute(rows.order_by(columns.timestamp))]

    def append(self, rows: list[dict[str, Any]]) -> None:
        name = {"run": self._run} if self._run else {}
        with self._engine.begin() as connection:
            connection.execute(self._table.insert(), [row | name for row in rows])

    def close(self) -> None:
        if self._owned:
            self._engine.dispose()


def _logged(step: int, time: datetime, mean_abs: float) -> Logged:
    return Logged(step, time.replace(tzinfo=time.tzinfo or UTC), mean_abs)


def _encoded(lines: list[Any], quoted: bool = False) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC if quoted else csv.QUOTE_MINIMAL).writerows(lines)
    return text.getvalue().encode("utf-8", "surrogateescape")
