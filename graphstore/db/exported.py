"""What an exported graph carries in its metadata for the database that reads it: its base, and its measurements."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import among, fetch_dicts
from graphstore.db.lineage import bind_variants, graph_hashes
from graphstore.db.measurements import Measurement, add_measurements
from graphstore.errors import ModelError
from graphstore.ir.graph import Graph
from graphstore.limits import MAX_DIMENSION

_KEY = "graphstore"
_TEXT = (str, type(None))
_FIELDS: dict[str, Any] = {
    "device": _TEXT, "runtime": _TEXT, "dims": dict, "settings": dict, "metric": str, "value": (int, float),
    "spread": (int, float, type(None)), "note": _TEXT, "source": _TEXT, "graph_hash": _TEXT,
}  # fmt: skip


@dataclass(slots=True)
class Exported:
    # A name, and the hash of that model's graph.
    base: tuple[str, str] | None = None
    measurements: list[Measurement] = field(default_factory=list)


def metadata_of(connection: Connection, bases: Mapping[int, str | None]) -> dict[int, dict[str, Any]]:
    """What to add to each model's metadata. `bases` is by model id."""
    hashes, carried = graph_hashes(connection, set(bases.values())), defaultdict[int, dict[str, Any]](dict)
    for model_id, base in bases.items():
        if base in hashes:
            carried[model_id]["base_graph_hash"] = hashes[base]
    query = f"SELECT model_id, {', '.join(_FIELDS)} FROM measurements WHERE {among(bases)} ORDER BY ALL"
    for row in fetch_dicts(connection, query):
        carried[row.pop("model_id")].setdefault("measurements", []).append(row)
    return {model_id: {_KEY: entry} for model_id, entry in carried.items()}


def take_from(graph: Graph) -> Exported:
    """Afterwards the graph has no base, until `restore` has found the one that it came from."""
    base, graph.base_model = graph.base_model, None
    if not isinstance(graph.metadata.get(_KEY), dict):
        return Exported()
    carried = graph.metadata.pop(_KEY)
    rows, graph_hash = carried.get("measurements", []), carried.get("base_graph_hash")
    if not isinstance(rows, list) or not all(map(_is_measurement, rows)):
        raise ModelError(f"metadata.{_KEY}.measurements is not as `graphstore export` writes it")
    return Exported((base, str(graph_hash)) if base else None, [Measurement(**row) for row in rows])


def _is_measurement(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and row.keys() == _FIELDS.keys()
        and all(isinstance(row[name], kind) for name, kind in _FIELDS.items())
        and all(type(size) is int and 0 <= size <= MAX_DIMENSION for size in row["dims"].values())
        and all(isinstance(value, str) for value in row["settings"].values())
        and math.isfinite(row["value"])
    )


def restore(connection: Connection, exported: Mapping[tuple[int, str], Exported]) -> None:
    """By the id and the name that each model is stored under. A measurement that is here already stays."""
    bind_variants(connection, {model_id: item.base for (model_id, _), item in exported.items() if item.base})
    add_measurements(connection, {model: item.measurements for model, item in exported.items()}, replace=False)
