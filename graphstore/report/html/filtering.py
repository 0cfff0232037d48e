"""What filter.js needs to know: the names that a filter may use, and for a report each model's values."""

from collections.abc import Iterable, Sequence

from graphstore.metrics import TOTALS
from graphstore.report.compare import Comparison
from graphstore.report.selection import Record, Selection, records
from graphstore.store import Store

# The SQL behind each `is:`.
KINDS = {
    "partial": "(unknown_nodes > 0 OR footprint_bytes IS NULL OR memory_bytes IS NULL)",
    "assumed": "len(assumptions) > 0",
    "variant": "recipe IS NOT NULL",
    "base": "recipe IS NULL",
}
NUMERIC_TOTALS = {name: total for name, total in TOTALS.items() if total.unit in ("count", "bytes", "number")}
_DIMS = "map_concat(dims, standard_dims)"
_NAMES = f"""\
SELECT coalesce(list(DISTINCT name ORDER BY name) FILTER (kind = 'tag'), []) AS tags,
       coalesce(list(DISTINCT name ORDER BY name) FILTER (kind = 'dim'), []) AS dims
FROM (SELECT 'tag' AS kind, unnest(tags) AS name FROM models{{0}}
      UNION SELECT 'dim', unnest(map_keys({_DIMS})) FROM models{{0}})"""
_EXACT_IN_JSON = 2**53


def vocabulary_of(store: Store, metrics: Iterable[str], where: str = "") -> Record:
    (names,) = records(store, _NAMES.format(where))
    totals = [
        {"kind": "total", "name": name, "alias": total.label.replace(" ", "_"), "is_bytes": total.unit == "bytes"}
        | {"bound": total.lower_bound}
        for name, total in NUMERIC_TOTALS.items()
    ]
    others = [("metric", name) for name in metrics] + [("dim", name) for name in names["dims"]]
    fields = totals + [{"kind": kind, "name": name} for kind, name in others]
    return {"kinds": list(KINDS), "tags": names["tags"], "fields": fields}


def searched(store: Store, selection: Selection, comparison: Comparison) -> Record:
    """The models are in the order of the table, and their `values` in that of the vocabulary's fields."""
    vocabulary = vocabulary_of(store, comparison.metrics, selection.where())
    kinds = ", ".join(f"if({condition}, '{kind}', NULL)" for kind, condition in KINDS.items())
    columns = f"model, tags, [{kinds}] AS kinds, {_DIMS} AS dims, {', '.join(NUMERIC_TOTALS)}"
    stored = {row["model"]: row for row in records(store, f"SELECT {columns} FROM model_summary{selection.where()}")}
    models = [_entry(stored[row["model"]], row, vocabulary["fields"]) for row in comparison.rows]
    return {"vocabulary": vocabulary, "models": models}


def _entry(totals: Record, metrics: Record, fields: Sequence[Record]) -> Record:
    sources = {"total": totals, "metric": metrics, "dim": totals["dims"]}
    values = [sources[field["kind"]].get(field["name"]) for field in fields]
    return {
        "model": totals["model"],
        "tags": totals["tags"],
        "kinds": list(filter(None, totals["kinds"])),
        "values": [str(value) if isinstance(value, int) and value >= _EXACT_IN_JSON else value for value in values],
    }
