"""Puts models into the tables. Every function runs inside the caller's transaction."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import GRAPH_TABLES, among, remove_models
from graphstore.db.history import keeping_history
from graphstore.db.lineage import keeping_true_variants
from graphstore.db.ownership import keeping_columns
from graphstore.db.packing import ids_array, repeated
from graphstore.db.records import insert_records, insert_rows, table_of
from graphstore.db.result import ID, TEXT
from graphstore.db.rows import LAYOUTS, ModelRows
from graphstore.db.settings import column_types

_ROWS_PER_INSERT = 3 * 122_880  # DuckDB's row groups
_OP_TOTALS = """
INSERT INTO op_totals BY NAME
SELECT model_id, model, op_type, domain, opset, op, family, dtype, count(*) AS node_count,
       exact_sum(params) AS params,
       exact_sum(macs) AS macs,
       exact_sum(flops) AS flops,
       exact_sum(memory_bytes) AS memory_bytes,
       coalesce(sum(macs), 0) AS known_macs, coalesce(sum(flops), 0) AS known_flops,
       count(*) FILTER (macs IS NULL OR flops IS NULL) AS unknown_nodes, count(*) FILTER (is_folded) AS folded_nodes
FROM nodes WHERE {models} GROUP BY ALL ORDER BY ALL
"""


@dataclass
class Entry:
    """A model's rows, and their place in the database."""

    model_id: int
    name: str
    rows: ModelRows
    source: str | None
    tags: list[str]
    ingested_at: datetime
    checksum: str | None
    fingerprint: str | None
    is_named_by_user: bool


def store_models(connection: Connection, entries: Sequence[Entry], is_same_graph: bool = False) -> None:
    """Replaces any model with the same id. Its timings and sweeps stay if its graph does."""
    query = f"SELECT model_id FROM models WHERE {among([entry.model_id for entry in entries])}"
    replaced = [model_id for (model_id,) in connection.execute(query).fetchall()]
    with replacing_models(connection, replaced, is_same_graph):
        if entries:
            _insert_models(connection, entries)


@contextmanager
def replacing_models(connection: Connection, model_ids: Collection[int], is_same_graph: bool = False) -> Iterator[None]:
    """Removes these models' rows, for the block to insert new ones. What is the user's passes on to those."""
    types = column_types(connection) if model_ids else {}
    ours = {table: types[table] for table in GRAPH_TABLES if table in types}
    with (
        keeping_true_variants(connection, () if is_same_graph else model_ids),
        keeping_history(connection, model_ids, is_same_graph),
        keeping_columns(connection, ours, among(model_ids)),
    ):
        remove_models(connection, model_ids, GRAPH_TABLES)
        yield


def _insert_models(connection: Connection, entries: Sequence[Entry]) -> None:
    # Each table picks its own columns.
    records = [vars(e) | _owner(e) | e.rows.model | e.rows.totals | {"details": e.rows.details} for e in entries]
    for table in ("models", "_totals", "_sources"):
        insert_records(connection, table, records)
    for table in LAYOUTS:
        for rows in _unpacked(entries, table):
            insert_rows(connection, table, rows)
    connection.execute(_OP_TOTALS.format(models=among([entry.model_id for entry in entries])))


def store_sweeps(connection: Connection, records: list[dict[str, Any]]) -> None:
    """Replaces any row for the same model and dims."""
    if records:
        models = among({record["model_id"] for record in records})
        connection.register("incoming", table_of(connection, "sweeps", records))
        with keeping_columns(connection, {"sweeps": column_types(connection)["sweeps"]}, models):
            connection.execute(f"""
                DELETE FROM sweeps s WHERE {models}
                AND EXISTS (FROM incoming i WHERE i.model_id = s.model_id AND i.dims = s.dims)""")
            insert_records(connection, "sweeps", records)


def _owner(entry: Entry) -> dict[str, Any]:
    return {"model_id": entry.model_id, "model": entry.name}


def _unpacked(entries: Sequence[Entry], table: str) -> Iterator[pa.Table]:
    owned = [(entry, part) for entry in entries for part in entry.rows.tables[table]]
    ends = accumulate(part.row_count for _, part in owned)
    for _, group in groupby(zip(owned, ends), lambda pair: (pair[1] - 1) // _ROWS_PER_INSERT):
        owners, parts = zip(*(pair for pair, _ in group))
        places = ids_array(np.arange(len(parts), dtype=np.int32).repeat([part.row_count for part in parts]))
        ids, names = pa.array([e.model_id for e in owners], ID), pa.array([e.name for e in owners], TEXT)
        rows = pa.table(LAYOUTS[table].unpack(parts)).append_column("model_id", repeated(ids, places))
        yield rows.append_column("model", repeated(names, places))
