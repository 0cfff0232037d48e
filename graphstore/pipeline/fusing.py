"""Lets the macro `fusion_candidates` ask the fuser about a model that has no fused variant."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from uuid import uuid4

from duckdb import DuckDBPyConnection as Connection
from duckdb import sqltype

from graphstore.analysis.results import Sizes
from graphstore.db import catalog
from graphstore.db.connection import Database
from graphstore.db.rows import fetch_models
from graphstore.metrics import exact_sum
from graphstore.rewrites import Deriver, Recipe

_ROWS = "STRUCT(node_id INTEGER, kernel_id INTEGER, memory_bytes VARCHAR)[]"


@contextmanager
def fusing_on_demand(database: Database, connection: Connection) -> Iterator[None]:
    """Hides the stored macro `_fused_now`, which can only say what to derive, behind one that calls Python."""

    @cache
    def fused(model: str) -> list[dict[str, Any]]:
        with database.reading(shared=False) as reader:
            model_id = catalog.model_id_of(reader, model)
            graph = fetch_models(reader, [model_id])[model_id].to_graph()
        graph.recipe = None  # a variant is fused as it stands
        analysis = Deriver(graph).variant(Recipe(fuse=True), Sizes()) if graph.nodes else None
        rows = zip(analysis.graph.nodes, analysis.costs.nodes) if analysis else []
        moved = ((node.kernel, exact_sum([cost.bytes_read, cost.bytes_written])) for node, cost in rows)
        return [
            {"node_id": node_id, "kernel_id": kernel, "memory_bytes": None if size is None else str(size)}
            for node_id, (kernel, size) in enumerate(moved)
        ]

    name = f"_fuse_{uuid4().hex}"  # functions belong to the whole process
    connection.create_function(
        name, lambda model: fused(model), [sqltype("VARCHAR")], sqltype(_ROWS), side_effects=True
    )
    connection.execute(f"CREATE OR REPLACE TEMP MACRO _fused_now(_model) AS {name}(_model)")
    try:
        yield
    finally:
        connection.execute("DROP MACRO temp._fused_now")
        connection.remove_function(name)
