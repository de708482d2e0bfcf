"""The two kinds of table that SigmaLogger appends to."""

import contextlib
import csv
import io
import math
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import tensorflow as tf

from keras_noisy._common import checks, paths
from keras_noisy._common.csv_log import with_guard
from keras_noisy.runtime import atomic_path

STATISTICS = ("mean_abs", "mean", "std", "min", "max")
# A table from 0.1.0 has only these columns. `run` is added when a named run first writes to it.
OLD_COLUMNS = ("step", "timestamp", "network", "layer", "variable", *STATISTICS)
COLUMNS = (*OLD_COLUMNS, "run")


class Logged(NamedTuple):
    """The fields of a logged row that show how far a run has got."""

    step: int
    time: datetime
    mean_abs: float


class CsvTable:
    """One run's rows in a UTF-8 file with a header line."""

    def __init__(self, path: paths.PathLike, run: str | None) -> None:
        self._path, self._run = paths.resolve(path), with_guard(run or "")
        self._columns: tuple[str, ...] = COLUMNS

    def open(self) -> list[Logged]:
        """Makes the file ready for more rows, and returns those of this run, oldest first."""
        with paths.os_errors():
            tf.io.gfile.makedirs(os.path.dirname(self._path) or ".")
            data = paths.read_bytes(self._path) if tf.io.gfile.exists(self._path) else b""
        text = data.decode("utf-8-sig", "surrogateescape")
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if row]
        self._columns = tuple(rows[0]) if rows else COLUMNS
        is_open = not text.endswith("\n")
        if not rows:
            self._write([COLUMNS])
        elif self._columns not in (COLUMNS, OLD_COLUMNS):
            raise ValueError(
                f"Cannot append to '{self._path}': its first line is not {','.join(COLUMNS)}. If "
                "a spreadsheet saved it, or it is another log, choose a new file."
            )
        elif is_open and len(rows[-1]) < len(OLD_COLUMNS):  # A crash truncated the last row.
            self._replace(data[: data.rfind(b"\n") + 1])
            return self.open()
        elif self._columns == OLD_COLUMNS and self._run:
            self._replace(_encoded([COLUMNS, *([*row, ""] for row in rows[1:])]))
            self._columns = COLUMNS
        else:
            self._write([()] * is_open)  # Even an empty write shows that the file can be written.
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
        # A spreadsheet may split an unquoted cell at `;` or a tab, and run the rest as a formula.
        self._write(lines, quoted=";" in self._run or "\t" in self._run)

    def close(self) -> None:
        """Nothing stays open between epochs."""

    def _replace(self, data: bytes) -> None:
        with atomic_path(self._path) as partial:
            partial.write_bytes(data)

    def _write(self, lines: list[Any], quoted: bool = False) -> None:
        data = _encoded(lines, quoted)
        if paths.is_url(self._path):  # Object stores cannot append, so rewrite the whole file.
            exists = tf.io.gfile.exists(self._path)
            return self._replace((paths.read_bytes(self._path) if exists else b"") + data)
        # A single write, so that neither a crash nor another run's rows split an epoch's rows.
        with open(self._path, "ab", buffering=0) as file:
            written = file.write(data)
            if written < len(data):
                file.truncate(file.tell() - written)
                raise OSError(f"There is no room for more rows in '{self._path}'.")


class SqlTable:
    """One run's rows in the table `sigma` of a database."""

    def __init__(self, destination: Any, run: str | None) -> None:
        self._sql = sql = checks.import_extra("sqlalchemy", "sql")
        self._owned = isinstance(destination, str | sql.URL)
        if not (self._owned or isinstance(destination, sql.Engine)):
            raise TypeError(
                "`destination` must be None, a .csv path, or an SQLAlchemy URL or engine. "
                f"Received: a {type(destination).__name__}"
            )
        self._engine = _new_engine(sql, destination) if self._owned else destination
        types = [sql.BigInteger, sql.DateTime(timezone=True), *[sql.Text] * 3, *[sql.Double] * 5]
        columns = map(sql.Column, COLUMNS, [*types, sql.Text])
        self._table, self._run = sql.Table("sigma", sql.MetaData(), *columns), run

    def __deepcopy__(self, memo: Any) -> "SqlTable":
        """Returns `self`: KerasTuner copies callbacks, but an engine can only be shared."""
        return self

    def open(self) -> list[Logged]:
        """Makes the table ready for more rows, and returns those of this run, oldest first."""
        sql, columns = self._sql, self._table.c
        found = self._ensure(bool, sql.schema.CreateTable(self._table))
        if not set(OLD_COLUMNS) <= set(found):
            raise ValueError(f"The table `sigma` has the columns {found}, not {list(COLUMNS)}.")
        if self._run:
            column = sql.schema.CreateColumn(columns.run).compile(self._engine)
            found = self._ensure(lambda x: "run" in x, sql.text(f"ALTER TABLE sigma ADD {column}"))
        rows = sql.select(columns.step, columns.timestamp, columns.mean_abs)
        if "run" in found:
            rows = rows.where(columns.run == self._run)
        nothing = sql.select(columns.step).where(sql.false())
        with self._engine.begin() as connection:
            # Insert zero rows, so that a read-only table fails before training starts.
            connection.execute(self._table.insert().from_select(["step"], nothing))
            return [_logged(*row) for row in connection.execute(rows.order_by(columns.timestamp))]

    def append(self, rows: list[dict[str, Any]]) -> None:
        name = {"run": self._run} if self._run else {}
        # MySQL has no NaN and no infinity.
        rows = [x | name | {k: None for k in STATISTICS if not math.isfinite(x[k])} for x in rows]
        with self._engine.begin() as connection:
            connection.execute(self._table.insert(), rows)

    def close(self) -> None:
        if self._owned:
            self._engine.dispose()

    def _ensure(self, holds: Callable[[list[str]], bool], statement: Any) -> list[str]:
        """Runs `statement` unless `holds(columns)`. Tolerates another run doing so first."""
        if not holds(self._column_names()):
            try:
                with self._engine.begin() as connection:
                    connection.execute(statement)
            except self._sql.exc.DBAPIError:
                if not holds(self._column_names()):
                    raise
        return self._column_names()

    def _column_names(self) -> list[str]:
        inspector = self._sql.inspect(self._engine)
        columns = inspector.get_columns("sigma") if inspector.has_table("sigma") else []
        return [column["name"] for column in columns]


def _new_engine(sql: Any, text: Any) -> Any:
    """Creates an engine. Errors omit the URL: a malformed one may have the password anywhere."""
    try:
        url = sql.make_url(text)
    except (sql.exc.ArgumentError, ValueError):
        url = None
    if url is None or any("@" in (part or "") for part in (url.host, url.host and url.database)):
        raise ValueError(
            "`destination` must be a path that ends in `.csv`, or an SQLAlchemy URL such as "
            "'sqlite:///sigma.db' or 'postgresql://USER:PASSWORD@HOST/NAME'. In a password, write "
            "@ as %40 and / as %2F."
        )
    if url.get_backend_name() == "sqlite" and url.database:
        url = url.set(database=os.path.expanduser(url.database))
    try:
        return sql.create_engine(url, pool_pre_ping=True)
    except sql.exc.NoSuchModuleError:
        raise ValueError(f"SQLAlchemy knows no database '{url.drivername}'.") from None


def _logged(step: int, time: datetime, mean_abs: float) -> Logged:
    return Logged(step, time.replace(tzinfo=time.tzinfo or UTC), mean_abs)


def _encoded(lines: list[Any], quoted: bool = False) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC if quoted else csv.QUOTE_MINIMAL).writerows(lines)
    return text.getvalue().encode("utf-8", "surrogateescape")
