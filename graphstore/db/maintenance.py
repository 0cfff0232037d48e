"""Looks after the file: copies it, gives free space back, and checks what keys and foreign keys would enforce."""

import os
import shutil
import stat
import threading
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import MODEL_TABLES
from graphstore.db.connection import STORAGE_VERSION, Database, discard
from graphstore.db.library import literal, quoted
from graphstore.errors import DatabaseError

# Threads share the open file, and with it the position in it.
_ONE_COPY = threading.Lock()
_EDGES = "edges e JOIN nodes dst ON dst.model_id = e.model_id AND dst.node_id = e.dst_node_id"


def compact(database: Database) -> tuple[int, int]:
    """Returns the file's bytes before and after. A crash at any point leaves one whole database in place."""
    path = os.path.realpath(database.path)
    draft = f"{path}.compacting"
    with database.locked(create=False) as connection:
        # With the log emptied into the file, the new file cannot meet the old one's log.
        connection.execute("CHECKPOINT; PRAGMA disable_checkpoint_on_shutdown")
        before = os.path.getsize(path)
        try:
            discard(draft)
            _copy(connection, draft)
            if os.path.getsize(draft) < before:
                shutil.copymode(path, draft)
                os.replace(draft, path)
        finally:
            discard(draft)
        return before, os.path.getsize(path)


def _copy(connection: Connection, draft: str) -> None:
    """The user's own tables and views are copied too."""
    ((name,),) = connection.execute("SELECT current_database()").fetchall()
    old, new = quoted(name), quoted(f"{name} compacted")
    connection.execute(f"ATTACH {literal(draft)} AS {new} (STORAGE_VERSION '{STORAGE_VERSION}')")
    connection.execute(f"COPY FROM DATABASE {old} TO {new}; CHECKPOINT {new}")
    listing = "SELECT schema_name, table_name FROM duckdb_tables() WHERE database_name = current_database()"
    for schema, table in connection.execute(listing).fetchall():
        counts = (f"(SELECT count(*) FROM {side}.{quoted(schema)}.{quoted(table)})" for side in (old, new))
        if connection.execute("SELECT " + " = ".join(counts)).fetchall() != [(True,)]:
            raise DatabaseError(f"the copy of table {table} is not whole, so the database is left as it is")


def backup(database: Database, path: Path, replace: bool) -> None:
    """A copy of the bytes, in whatever format they are, with the log of a crashed writer folded in."""
    target, source = database.like(path), os.path.realpath(database.path)
    if os.path.realpath(path) in (source, f"{source}.wal"):
        raise DatabaseError(f"{path} is the database itself. Choose another path")
    if target.exists() and not (replace and path.is_file()):
        raise DatabaseError(f"{path} exists already. Choose another path, or overwrite a file with --replace")
    with database.content() as content, target.drafting(replace) as draft:
        with _ONE_COPY, open(draft, "wb") as copy:
            content.seek(0)
            shutil.copyfileobj(content, copy)
            copy.flush()
            os.fsync(copy.fileno())
        if os.path.exists(f"{source}.wal"):
            shutil.copyfile(f"{source}.wal", f"{draft}.wal")
            with duckdb.connect(f"duckdb:{draft}") as connection:
                connection.execute("CHECKPOINT")
        os.chmod(draft, os.stat(source).st_mode | stat.S_IWUSR)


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
