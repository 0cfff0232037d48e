"""A read-only SQLAlchemy engine that takes its turn at the file like any other reader."""

from contextlib import ExitStack
from typing import Any

import duckdb_engine
import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultDialect

from graphstore.db.connection import Database
from graphstore.db.schema import metadata


class Dialect(duckdb_engine.Dialect):
    """duckdb-engine reflects through PostgreSQL's catalog, which DuckDB imitates too loosely for that to work."""

    supports_statement_cache = False

    def get_columns(self, connection: Any, table_name: str, schema: str | None = None, **options: Any) -> Any:
        table = self.identifier_preparer.format_table(sa.table(table_name, schema=schema))
        if not self.has_table(connection, table_name, schema):
            raise sa.exc.NoSuchTableError(table_name)
        return [
            {"name": name, "type": self._type_of(kind), "nullable": nullable == "YES", "default": None}
            for name, kind, nullable, *_ in connection.exec_driver_sql(f"DESCRIBE {table}")
        ]

    def _type_of(self, name: str) -> Any:
        ours = {c.type.compile(self).upper(): c.type for table in metadata.tables.values() for c in table.columns}
        known = ours | {"DOUBLE": sa.Double(), "TIMESTAMP": sa.DateTime(), "BLOB": sa.LargeBinary()}
        del known["HUGEINT"]  # pandas would force an integer type into 64 bits
        return known.get(name, sa.types.NullType())

    def get_multi_columns(self, *arguments: Any, **options: Any) -> Any:
        return DefaultDialect.get_multi_columns(self, *arguments, **options)

    def _nothing(self, *arguments: Any, **options: Any) -> Any:
        return ()

    # We declare no keys, and a reader needs none of the user's.
    get_multi_pk_constraint = get_multi_foreign_keys = get_multi_indexes = get_multi_table_options = _nothing
    get_multi_unique_constraints = get_multi_check_constraints = get_multi_table_comment = _nothing


sa.dialects.registry.register("duckdb.graphstore", __name__, "Dialect")


class _Lent(duckdb_engine.ConnectionWrapper):
    def __init__(self, database: Database) -> None:
        self._closing = ExitStack()
        super().__init__(self._closing.enter_context(database.lending()))

    def close(self) -> None:
        self.closed = True
        self._closing.close()


def engine_of(database: Database) -> sa.Engine:
    """With no pool, so that the file is free as soon as a connection is closed."""
    return sa.create_engine("duckdb+graphstore://", creator=lambda: _Lent(database), poolclass=sa.NullPool)
