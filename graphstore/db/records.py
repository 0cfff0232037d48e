"""Inserts rows into any of our tables, through Arrow."""

from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.db.result import ARROW_TYPES
from graphstore.db.settings import column_types


def insert_records(connection: Connection, table: str, records: list[dict[str, Any]]) -> None:
    if records:
        insert_rows(connection, table, table_of(connection, table, records))


def table_of(connection: Connection, table: str, records: list[dict[str, Any]]) -> pa.Table:
    """With each column of `table`, in its own type. What a record lacks is NULL."""
    kinds = {name: ARROW_TYPES[kind] for name, kind in column_types(connection)[table].items()}
    return pa.table({name: pa.array([r.get(name) for r in records], kind) for name, kind in kinds.items()})


def insert_rows(connection: Connection, table: str, rows: pa.Table) -> None:
    connection.register("incoming", rows)
    connection.execute(f"INSERT INTO {table} BY NAME FROM incoming")
    connection.unregister("incoming")
