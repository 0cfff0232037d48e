"""Table `measurements`: the user's own results, which nothing but `rm` or a newer result removes."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.ownership import keeping_columns
from graphstore.db.records import table_of
from graphstore.db.settings import column_types

_SAME_RUN = " AND ".join(
    ["m.model_id = i.model_id", "m.metric = i.metric"]
    + [f"m.{key} IS NOT DISTINCT FROM i.{key}" for key in ("device", "runtime", "dims", "settings")]
)
_SAME_GRAPH = "m.graph_hash IS NOT DISTINCT FROM i.graph_hash"


class Measurement(NamedTuple):
    device: str | None
    runtime: str | None
    dims: dict[str, int]
    settings: dict[str, str]
    metric: str
    value: float
    spread: float | None = None
    note: str | None = None
    source: str | None = None
    # Only for one that is stale.
    graph_hash: str | None = None


class Added(NamedTuple):
    added: int
    replaced: int
    unchanged: int


def add_measurements(
    connection: Connection, by_model: Mapping[tuple[int, str], Sequence[Measurement]], replace: bool = True
) -> Added:
    """By each model's id and name. A value that is there already is left alone, so a stale one stays stale."""
    now = datetime.now(UTC).replace(tzinfo=None)
    records = [
        row._asdict()
        | {"model_id": model_id, "model": name, "measured_at": now, "is_stale": row.graph_hash is not None}
        # Maps are equal only if their keys are in the same order.
        | {"dims": sorted(row.dims.items()), "settings": sorted(row.settings.items())}
        for (model_id, name), rows in by_model.items()
        for row in rows
    ]
    if not records:
        return Added(0, 0, 0)
    connection.register("incoming", table_of(connection, "measurements", records))
    is_kept = "m.value = i.value" if replace else f"(m.value = i.value OR {_SAME_GRAPH})"
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE _new AS FROM incoming i ANTI JOIN measurements m ON {_SAME_RUN} AND {is_kept}""")
    with keeping_columns(connection, {"measurements": column_types(connection)["measurements"]}, "NOT is_stale"):
        removal = f"DELETE FROM measurements m WHERE EXISTS (FROM _new i WHERE {_SAME_RUN} AND {_SAME_GRAPH})"
        ((replaced,),) = connection.execute(removal).fetchall()
        ((written,),) = connection.execute("INSERT INTO measurements BY NAME FROM _new").fetchall()
    return Added(written - replaced, replaced, len(records) - written)
