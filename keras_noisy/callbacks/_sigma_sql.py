"""A sigma log in a database, which several runs may append to at once."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Self

from keras_noisy._common import checks
from keras_noisy.callbacks._runs import CurveEnd
from keras_noisy.callbacks._sigma_rows import COLUMNS, STATISTICS, Row, curve_end
from keras_noisy.saving import missing_sigma_columns

if TYPE_CHECKING:
    import sqlalchemy


class SqlTable:
    """A `Table` in the table `sigma` of a database."""

    def __init__(
        self, destination: str | sqlalchemy.URL | sqlalchemy.Engine, run: str | None
    ) -> None:
        sql = checks.import_extra("sqlalchemy", "sql")
        self._sql = sql
        self._owns_engine = isinstance(destination, str | sql.URL)
        if not (self._owns_engine or isinstance(destination, sql.Engine)):
            raise TypeError(
                "`destination` must be None, a .csv path, or an SQLAlchemy URL or engine. "
                f"Received: a {type(destination).__name__}"
            )
        self._engine: sqlalchemy.Engine = destination
        if self._owns_engine:
            self._engine = _new_engine(sql, destination)
        types = dict.fromkeys(STATISTICS, sql.Double)
        types["step"] = sql.BigInteger
        types["timestamp"] = sql.DateTime(timezone=True)
        columns = [sql.Column(name, types.get(name, sql.Text)) for name in COLUMNS]
        self._table = sql.Table("sigma", sql.MetaData(), *columns)
        self._run = run
        # Copies of a callback share this table, and may run in different threads.
        self._thread = threading.local()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Returns `self`: KerasTuner copies callbacks, but an engine can only be shared."""
        return self

    def prepare(self) -> None:
        found = self._ensure(
            lambda names: len(names) > 0, self._sql.schema.CreateTable(self._table)
        )
        missing = missing_sigma_columns(found)
        if missing is None:
            raise ValueError(f"The table `sigma` has the columns {found}, not {list(COLUMNS)}.")
        for name in missing:
            self._add_column(name)
        with self.transaction(None):  # So that a read-only table fails before training starts.
            pass

    @contextlib.contextmanager
    def transaction(self, taken_over: str | None) -> Iterator[None]:
        sql = self._sql
        columns = self._table.c
        with self._engine.begin() as connection:
            # Inserting zero rows takes SQLite's write lock.
            nothing = sql.select(columns.step).where(sql.false())
            connection.execute(self._table.insert().from_select(["step"], nothing))
            if taken_over is not None:  # Other databases lock rows.
                rows = sql.select(columns.step).where(columns.run_id == taken_over)
                connection.execute(rows.with_for_update()).all()
            self._thread.connection = connection
            yield

    def ends(self, run_id: str | None) -> dict[str, CurveEnd]:
        sql = self._sql
        columns = self._table.c
        has_id = columns.run_id.is_not(None) if run_id is None else columns.run_id == run_id
        last = sql.select(columns.run_id, sql.func.max(columns.step).label("step"))
        last = last.where(columns.run == self._run, has_id).group_by(columns.run_id).subquery()
        is_last = (columns.run_id == last.c.run_id) & (columns.step == last.c.step)
        wanted = [columns[name] for name in ("run_id", "fit_id", "unit", "step", "mean_abs")]
        query = sql.select(*wanted).join(last, is_last).where(columns.run == self._run)
        last_rows: dict[str, list[Row]] = {}
        for row in self._thread.connection.execute(query).mappings():
            last_rows.setdefault(row["run_id"], []).append(dict(row))
        return {key: curve_end(rows) for key, rows in last_rows.items()}

    def append(self, rows: list[Row]) -> None:
        values = []
        for row in rows:
            # MySQL has no NaN and no infinity.
            missing = {name: None for name in STATISTICS if not math.isfinite(row[name])}
            values.append(row | missing | {"run": self._run})
        self._thread.connection.execute(self._table.insert(), values)

    def close(self) -> None:
        if self._owns_engine:
            self._engine.dispose()

    def _add_column(self, name: str) -> None:
        column = self._sql.schema.CreateColumn(self._table.c[name]).compile(self._engine)
        self._ensure(lambda found: name in found, self._sql.text(f"ALTER TABLE sigma ADD {column}"))

    def _ensure(
        self, holds: Callable[[list[str]], bool], statement: sqlalchemy.Executable
    ) -> list[str]:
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
        if not inspector.has_table("sigma"):
            return []
        return [column["name"] for column in inspector.get_columns("sigma")]


def _new_engine(sql: ModuleType, text: str | sqlalchemy.URL) -> sqlalchemy.Engine:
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
