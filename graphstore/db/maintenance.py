"""Looks after the file: copies it, gives free space back, and checks what keys and foreign keys would enforce."""

import os
import shutil
import threading
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import files, library
from graphstore.db.catalog import MODEL_TABLES
from graphstore.db.connection import STORAGE_VERSION, Database
from graphstore.db.spelling import literal, quoted
from graphstore.errors import DatabaseError

# Threads share the open file, and with it the position in it.
_ONE_COPY = threading.Lock()
_EDGES = "edges e JOIN nodes dst ON dst.model_id = e.model_id AND dst.node_id = e.dst_node_id"
_TABLES = "SELECT schema_name, table_name FROM duckdb_tables() WHERE database_name = current_database()"
_FOREIGN_KEYS = """
SELECT schema_name, table_name, constraint_column_names, referenced_table, referenced_column_names
FROM duckdb_constraints() WHERE database_name = current_database() AND constraint_type = 'FOREIGN KEY'
"""


class _ForeignKey(NamedTuple):
    columns: list[str]
    parent: str
    parent_columns: list[str]


def compact(database: Database) -> tuple[int, int]:
    """Returns the file's bytes before and after. A crash at any point leaves one whole database in place."""
    path = os.path.realpath(database.path)
    with database.locked(create=False) as connection, files.draft_beside(path, ".compacting") as draft:
        # With the log emptied into the file, the new file cannot meet the old one's log.
        connection.execute("CHECKPOINT; PRAGMA disable_checkpoint_on_shutdown")
        before = os.stat(path)
        try:
            _copy(connection, draft)
        except (duckdb.ConstraintException, duckdb.CatalogException, duckdb.BinderException) as error:
            cause = str(error).partition("\n")[0]
            raise DatabaseError(f"something of your own cannot be copied ({cause}), so nothing is changed") from None
        if os.path.getsize(draft) < before.st_size:
            files.copy_access(before, draft)
            os.replace(draft, path)
        return before.st_size, os.path.getsize(path)


def _copy(connection: Connection, draft: str) -> None:
    """The user's own tables and views are copied too."""
    ((name,),) = connection.execute("SELECT current_database()").fetchall()
    old, new = quoted(name), quoted(f"{name} compacted")
    connection.execute(f"ATTACH {literal(draft)} AS {new} (STORAGE_VERSION '{STORAGE_VERSION}')")
    connection.execute(f"COPY FROM DATABASE {old} TO {new} (SCHEMA)")
    keys: dict[tuple[str, str], list[_ForeignKey]] = {table: [] for table in connection.execute(_TABLES).fetchall()}
    for schema, table, *key in connection.execute(_FOREIGN_KEYS).fetchall():
        keys[schema, table].append(_ForeignKey(*key))
    parents = {(schema, t): {(schema, k.parent) for k in own if k.parent != t} for (schema, t), own in keys.items()}
    for schema, table in TopologicalSorter(parents).static_order():
        source, target = (f"{side}.{quoted(schema)}.{quoted(table)}" for side in (old, new))
        _copy_rows(connection, source, target, [key for key in keys[schema, table] if key.parent == table])
        if connection.execute(f"SELECT (SELECT count(*) FROM {source}) <> count(*) FROM {target}").fetchall()[0][0]:
            raise DatabaseError(f"the copy of table {table} is not whole, so the database is left as it is")
    connection.execute(f"CHECKPOINT {new}")


def _copy_rows(connection: Connection, source: str, target: str, keys_to_itself: list[_ForeignKey]) -> None:
    """DuckDB checks a key against the rows from before the statement. So such a table goes a generation at a time."""
    names = [quoted(name) for name in connection.sql(f"FROM {source}").columns]
    stored = ", ".join(name for name in names if _is_insertable(connection, target, name))
    insert = f"INSERT INTO {target} ({stored}) SELECT {stored} FROM {source} s"
    if not keys_to_itself:
        connection.execute(insert)
        return
    has_parents = []
    for key in keys_to_itself:
        pairs = [(f"s.{quoted(own)}", f"t.{quoted(theirs)}") for own, theirs in zip(key.columns, key.parent_columns)]
        is_root = " OR ".join(f"{own} IS NULL" for own, _ in pairs)
        has_parents.append(f"({is_root} OR EXISTS (FROM {target} t WHERE {' AND '.join(map(' = '.join, pairs))}))")
    connection.execute(f"CREATE OR REPLACE TEMP TABLE _waiting AS SELECT rowid AS place FROM {source}")
    while True:
        connection.execute(f"""
            CREATE OR REPLACE TEMP TABLE _ready AS
            SELECT rowid AS place FROM {source} s WHERE rowid IN (FROM _waiting) AND {" AND ".join(has_parents)};
            DELETE FROM _waiting WHERE place IN (FROM _ready)""")
        if connection.execute(f"{insert} WHERE rowid IN (FROM _ready)").fetchall() == [(0,)]:
            return


def _is_insertable(connection: Connection, table: str, column: str) -> bool:
    """A generated column is not, and the catalog does not say which those are."""
    try:
        connection.execute(f"EXPLAIN INSERT INTO {table} ({column}) VALUES (NULL)")
    except duckdb.BinderException:
        return False
    return True


def backup(database: Database, path: Path, replace: bool) -> None:
    """A copy of the file, in whatever format it is, with the log of a crashed writer folded in."""
    target, source = database.like(path), os.path.realpath(database.path)
    if os.path.realpath(path) in (source, f"{source}.wal"):
        raise DatabaseError(f"{path} is the database itself. Choose another path")
    if target.exists() and not (replace and path.is_file()):
        raise DatabaseError(f"{path} exists already. Choose another path, or overwrite a file with --replace")
    with database.content() as content, target.drafting(replace) as draft:
        with _ONE_COPY:
            files.write_copy(content, draft)
        if os.path.exists(f"{source}.wal"):
            shutil.copyfile(f"{source}.wal", f"{draft}.wal")
        with duckdb.connect(f"duckdb:{draft}") as connection:
            if library.is_installed(connection):
                library.install(connection, is_copy=True)
            connection.execute("CHECKPOINT")
        files.copy_access(os.stat(source), draft)


def _numbered(table: str, key: str, total: str) -> str:
    return f"""
        _totals LEFT JOIN (
            SELECT model_id, count(*) AS held, count(DISTINCT {key}) AS ids, min({key}) AS low, max({key}) AS high
            FROM {table} GROUP BY model_id) USING (model_id)
        WHERE coalesce(held, 0) != {total} OR ids != held OR low != 0 OR high != held - 1"""


def _dangling(table: str, column: str, target: str, key: str) -> str:
    return f"""{table} r WHERE {column} IS NOT NULL
        AND NOT EXISTS (FROM {target} t WHERE t.model_id = r.model_id AND t.{key} = r.{column})"""


# Problem -> the rows that have it, as the text after FROM.
_CHECKS = {
    "two models share a name or an id": """(FROM models
        QUALIFY count(*) OVER (PARTITION BY model) > 1 OR count(*) OVER (PARTITION BY model_id) > 1)""",
    **{
        f"rows of {table} belong to no model": f"{table} ANTI JOIN models USING (model_id, model)"
        for table in MODEL_TABLES[1:]
    },
    **{
        f"it has not exactly one row in {table}": f"""models m
            WHERE (SELECT count(*) FROM {table} t WHERE t.model_id = m.model_id) != 1"""
        for table in ("_totals", "_sources")
    },
    "nodes are missing or repeated": _numbered("nodes", "node_id", "node_count"),
    "topo_order does not number the nodes": _numbered("nodes", "topo_order", "node_count"),
    "tensors are missing or repeated": _numbered("tensors", "tensor_id", "tensor_count"),
    "edges come from a missing node": _dangling("edges", "src_node_id", "nodes", "node_id"),
    "edges lead to a missing node": _dangling("edges", "dst_node_id", "nodes", "node_id"),
    "edges carry a missing tensor": _dangling("edges", "tensor_id", "tensors", "tensor_id"),
    "tensors have a missing producer": _dangling("tensors", "producer_node_id", "nodes", "node_id"),
    "tensors have a missing buffer": _dangling("tensors", "buffer_id", "tensors", "tensor_id"),
    "lifetimes are of a missing tensor": _dangling("_lifetimes", "tensor_id", "tensors", "tensor_id"),
    "nodes have a missing parent": _dangling("nodes", "parent_node_id", "nodes", "node_id"),
    "edges are missing or repeated": """(SELECT model_id, model, sum(list_count(input_tensor_ids)) AS slots
        FROM nodes GROUP BY ALL)
        LEFT JOIN (SELECT model_id, count(dst_slot) AS held FROM edges GROUP BY ALL) USING (model_id)
        WHERE coalesce(slots, 0) != coalesce(held, 0)""",
    "edges do not come from their tensor's producer": """edges JOIN tensors USING (model_id, model, tensor_id)
        WHERE src_node_id IS DISTINCT FROM producer_node_id""",
    "edges run against topo_order or depth": f"""(SELECT e.model FROM {_EDGES}
        JOIN nodes src ON src.model_id = e.model_id AND src.node_id = e.src_node_id
        WHERE src.topo_order >= dst.topo_order OR src.depth >= dst.depth)""",
    "costs are NULL with no reason": """nodes
        WHERE unknown_reason IS NULL AND (macs IS NULL OR flops IS NULL OR memory_bytes IS NULL)""",
    **{
        f"its totals differ from the sums over {table}": f"""_totals t LEFT JOIN (
            SELECT model_id, sum({macs}) AS summed_macs, sum({flops}) AS summed_flops FROM {table} GROUP BY ALL)
            USING (model_id)
            WHERE t.known_macs != coalesce(summed_macs, 0) OR t.known_flops != coalesce(summed_flops, 0)"""
        for table, macs, flops in (("nodes", "macs", "flops"), ("op_totals", "known_macs", "known_flops"))
    },
}


def violations_query() -> str:
    selects = (
        "SELECT model, '{}' AS problem, count(*) AS row_count FROM {} GROUP BY model".format(
            problem.replace("'", "''"), rows
        )
        for problem, rows in _CHECKS.items()
    )
    return f"FROM ({' UNION ALL '.join(selects)}) ORDER BY ALL"
