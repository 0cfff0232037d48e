"""What the user has made in the database beside our own objects, and how it outlives our writes."""

import tomllib
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.spelling import literal, quoted

_HERE = "database_name = current_database()"
_OBJECTS = f"""
SELECT 'TABLE', schema_name, table_name FROM duckdb_tables() WHERE {_HERE}
UNION SELECT 'VIEW', schema_name, view_name FROM duckdb_views() WHERE {_HERE} AND NOT internal
UNION SELECT if(function_type = 'macro', 'MACRO', 'MACRO TABLE'), schema_name, function_name
      FROM duckdb_functions() WHERE {_HERE} AND NOT internal
ORDER BY ALL
"""
_COMMENTS = f"""
FROM (
    SELECT 'TABLE' AS kind, table_name AS name, NULL AS part, comment, database_name, schema_name FROM duckdb_tables()
    UNION ALL SELECT 'VIEW', view_name, NULL, comment, database_name, schema_name FROM duckdb_views()
    UNION ALL SELECT 'COLUMN', table_name, column_name, comment, database_name, schema_name FROM duckdb_columns()
    UNION ALL SELECT if(function_type = 'macro', 'MACRO', 'MACRO TABLE'), function_name, NULL, comment, database_name,
                     schema_name FROM duckdb_functions())
SELECT kind, name, part, comment WHERE {_HERE} AND schema_name = 'main' AND comment IS NOT NULL
"""
# What tells a row from the others of its model, in the tables whose rows are written again.
_ROW_KEYS = {
    "models": ("model_id",),
    "nodes": ("model_id", "node_id", "name"),
    "tensors": ("model_id", "tensor_id", "name"),
    "edges": ("model_id", "tensor_id", "dst_node_id", "dst_slot"),
    "op_totals": ("model_id", "op_type", "domain", "opset", "op", "dtype"),
    "sweeps": ("model_id", "dims"),
    "measurements": ("model_id", "device", "runtime", "dims", "settings", "metric", "graph_hash"),
    "devices": ("device", "dtype"),
}


class Object(NamedTuple):
    # TABLE, VIEW, MACRO TABLE or MACRO, as DROP spells them.
    kind: str
    schema: str
    name: str


class Clash(NamedTuple):
    """Something of the user's that has a name which this release needs."""

    kind: str
    name: str
    # For a column.
    table: str | None = None

    @property
    def remedy(self) -> str:
        new = quoted(f"my_{self.name}")
        if self.table:
            return f"ALTER TABLE {self.table} RENAME COLUMN {quoted(self.name)} TO {new}"
        if self.kind in ("TABLE", "VIEW"):
            return f"ALTER {self.kind} {quoted(self.name)} RENAME TO {new}"
        return f"create the macro as {new}, then DROP {self.kind} {quoted(self.name)}"


def clash_text(clashes: Collection[Clash]) -> str:
    named = (f"column {c.table}.{c.name}" if c.table else f"{c.kind.split()[0].lower()} {c.name}" for c in clashes)
    return (
        f"this release of graphstore needs the name of your {' and of your '.join(named)}. "
        f"Rename yours in a DuckDB client: {'; '.join(clash.remedy for clash in clashes)}"
    )


@cache
def released(key: str) -> frozenset[str]:
    return frozenset(tomllib.loads(Path(__file__).with_name("released.toml").read_text("utf-8"))[key].split())


def objects(connection: Connection) -> list[Object]:
    return [Object(*row) for row in connection.execute(_OBJECTS).fetchall()]


def columns(connection: Connection, tables: Collection[str]) -> dict[str, dict[str, str]]:
    """The type of each column that these tables have in the file."""
    found: dict[str, dict[str, str]] = {table: {} for table in tables}
    query = f"SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE {_HERE} AND schema_name = 'main'"
    for table, column, kind in connection.execute(query).fetchall():
        if table in found:
            found[table][column] = kind
    return found


def checksum(comment: str) -> str:
    return f"{zlib.crc32(comment.encode()):08x}"


def users_comments(connection: Connection, our_checksums: Collection[str]) -> dict[str, str]:
    """By what each is on, as COMMENT ON spells it."""
    return {
        comment_target(kind, name, part): comment
        for kind, name, part, comment in connection.execute(_COMMENTS).fetchall()
        if checksum(comment) not in our_checksums
    }


def comment_target(kind: str, name: str, column: str | None = None) -> str:
    return f"{kind} {quoted(name)}" if column is None else f"{kind} {quoted(name)}.{quoted(column)}"


@contextmanager
def indexes_set_aside(connection: Connection, tables: Collection[str]) -> Iterator[None]:
    """DuckDB cannot alter a table that has an index."""
    query = f"""SELECT index_name, sql, comment FROM duckdb_indexes()
                WHERE {_HERE} AND schema_name = 'main' AND list_contains(?::VARCHAR[], table_name)"""
    indexes = connection.execute(query, [list(tables)]).fetchall()
    for name, _, _ in indexes:
        connection.execute(f"DROP INDEX {quoted(name)}")
    yield
    for name, sql, comment in indexes:
        connection.execute(sql)
        if comment is not None:
            connection.execute(f"COMMENT ON INDEX {quoted(name)} IS {literal(comment)}")


@contextmanager
def keeping_columns(connection: Connection, ours: Mapping[str, Collection[str]], condition: str) -> Iterator[None]:
    """Around writing the rows that meet `condition` again. `ours` has our own columns of the tables in question."""
    added = {}
    for table in sorted(ours.keys() & _ROW_KEYS.keys()):
        if names := [quoted(name) for name in connection.table(table).columns if name not in ours[table]]:
            added[table] = names
            kept = ", ".join([*_ROW_KEYS[table], *names])
            connection.execute(f"CREATE TEMP TABLE _kept_{table} AS SELECT {kept} FROM {table} WHERE {condition}")
    yield
    for table, names in added.items():
        first, *others = _ROW_KEYS[table]
        same = [f"t.{first} = k.{first}", *(f"t.{key} IS NOT DISTINCT FROM k.{key}" for key in others)]
        values = ", ".join(f"{name} = k.{name}" for name in names)
        connection.execute(f"UPDATE {table} t SET {values} FROM _kept_{table} k WHERE {' AND '.join(same)}")
        connection.execute(f"DROP TABLE _kept_{table}")
