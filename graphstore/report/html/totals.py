"""Tables of totals: of one model, of several side by side, and of what changed between two."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphstore.db.spelling import sql_text
from graphstore.metrics import TOTALS
from graphstore.report.compare import (
    HEADINGS,
    MEASURES,
    Comparison,
    measure_text,
    node_cells,
    ratio_text,
    size_warning,
)
from graphstore.report.format import dims_text, total_or_bound
from graphstore.report.html.blocks import Block, Cell, Table, cell_of, table_of, text_table
from graphstore.report.selection import Record, records
from graphstore.store import Store

_MAX_CHANGED_NODES = 200
_FACTS = ("params", "weight_bytes", "flops", "memory_bytes", "peak_activation_bytes", "footprint_bytes")
_OPS = """\
WITH sums AS (
  SELECT model, op_type, sum(node_count) AS nodes, exact_sum(flops) AS flops, sum(known_flops) AS known_flops,
         exact_sum(memory_bytes) AS traffic
  FROM op_totals WHERE model IN ({0}, {1}) GROUP BY ALL)
SELECT op_type, coalesce(b.nodes, 0) AS before_nodes, coalesce(a.nodes, 0) AS after_nodes,
       if(b.nodes IS NULL, 0, b.flops) AS before_flops, if(a.nodes IS NULL, 0, a.flops) AS after_flops,
       if(b.nodes IS NULL, 0, b.traffic) AS before_bytes, if(a.nodes IS NULL, 0, a.traffic) AS after_bytes
FROM (FROM sums WHERE model = {0}) b FULL JOIN (FROM sums WHERE model = {1}) a USING (op_type)
WHERE before_nodes <> after_nodes OR before_flops IS DISTINCT FROM after_flops
   OR before_bytes IS DISTINCT FROM after_bytes
ORDER BY abs(coalesce(a.known_flops, 0) - coalesce(b.known_flops, 0)) DESC, abs(after_bytes - before_bytes) DESC,
         op_type"""
_PORTS = """\
FROM (VALUES -- from graphstore diff, since SQL cannot match two graphs
{}) changes(part, before, after)"""
_NODES = """\
SELECT change, name, op_type, detail, model, node_id, flops, memory_bytes
FROM (VALUES -- from graphstore diff, since SQL cannot match two graphs
{}) changes(place, change, model, node_id, detail)
JOIN nodes USING (model, node_id) ORDER BY place"""
_OP_HEADINGS = {
    "op_type": "op", "before_nodes": "nodes before", "after_nodes": "nodes after",
    "before_flops": "FLOPs before", "after_flops": "FLOPs after",
    "before_bytes": "traffic before", "after_bytes": "traffic after",
}  # fmt: skip


def total_cell(row: Record, measure: str) -> Cell:
    if row[measure] is None:
        if bound := total_or_bound(row, measure):
            return cell_of(measure, bound)
        is_optional = TOTALS[measure].is_optional if measure in TOTALS else measure not in MEASURES
        return Cell("" if is_optional else "unknown", True)
    is_small = measure in TOTALS and TOTALS[measure].unit == "number"
    return Cell(f"{row[measure]:,}" if is_small else measure_text(row, measure), True, row[measure])


def totals_table(comparison: Comparison, links: Mapping[str, str]) -> Table:
    measures, has_tags = comparison.measures(), any(row["tags"] for row in comparison.rows)

    def cells(row: Record) -> Iterator[Cell]:
        yield Cell(row["model"], link=links.get(row["model"]), remark="*" if row["assumptions"] else None)
        for measure in measures:
            cell = total_cell(row, measure)
            has_ratio = comparison.baseline and row is not comparison.baseline
            yield cell._replace(remark=ratio_text(comparison.ratio(row, measure))) if has_ratio else cell
        yield Cell(dims_text(row["standard_dims"]))
        if has_tags:
            yield Cell(", ".join(row["tags"]))

    headings = [
        "model",
        *(HEADINGS.get(measure, measure) for measure in measures),
        "dims",
        *(["tags"] if has_tags else []),
    ]
    return Table(headings, [list(cells(row)) for row in comparison.rows])


def fact_cells(row: Record) -> dict[str, Cell]:
    """A model's main totals, by label."""
    names = [*_FACTS, *(["kv_cache_bytes"] if row["kv_cache_bytes"] else []), "node_count"]
    if row.get("kernel_count"):
        names += ["kernel_count"]
    return {HEADINGS[name]: total_cell(row, name) for name in names}


def facts_of(row: Record) -> list[tuple[str, str]]:
    facts = [(label, cell.text) for label, cell in fact_cells(row).items()]
    return [*facts, ("dims", dims_text(row["standard_dims"]) or "fixed")]


def diff_blocks(store: Store, before: str, after: str) -> Iterator[Block]:
    diff, names = store.diff(before, after), (sql_text(before), sql_text(after))
    telling = [(measure, old, new, ratio) for measure, old, new, _, ratio in diff.totals if old != 0 or new != 0]
    totals = Table(["total", before, after, "ratio"], [_change_cells(*change) for change in telling])
    measures = ", ".join(measure for measure, *_ in telling)
    sql = f"SELECT model, {measures}\nFROM model_summary WHERE model IN ({', '.join(names)})"
    recipes = " ".join(recipe_notes(store, [before, after]))
    yield Block("Totals", sql, recipes, table=totals, warning=size_warning(diff) or "")
    ops = records(store, sql := _OPS.format(*names))
    note = "" if ops else "Each operator has the same number of nodes, FLOPs and traffic in both."
    yield Block("Changes by op", sql, note, table=table_of(ops, _OP_HEADINGS))
    if ports := [[cell or "none" for cell in row] for row in diff.interface]:
        table = text_table(["part", before, after], ports)
        yield Block("Inputs, outputs and opsets", _PORTS.format(_values(ports)), table=table, is_wide=True)
    cells, changes = node_cells(diff, _MAX_CHANGED_NODES), diff.nodes.to_dicts()
    counts = Counter(row["change"] for row in changes)
    note = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("added", "removed", "changed")) + ", matched by structure."
    cut = f"Only the first {len(cells)} of {len(changes):,} are shown. graphstore diff --all lists them all."
    nodes = []
    for place, (row, (change, _, _, detail)) in enumerate(zip(changes, cells)):
        node = (before, row["before_node_id"]) if change == "removed" else (after, row["after_node_id"])
        nodes.append([place, change, *node, detail])
    table = text_table(["change", "node", "op", "detail"], cells)
    sql = _NODES.format(_values(nodes)) if nodes else ""
    yield Block("Nodes", sql, note, table=table, is_wide=True, warning=cut if len(cells) < len(changes) else "")


def _change_cells(measure: str, old: int | None, new: int | None, ratio: float | None) -> list[Cell]:
    label = HEADINGS.get(measure, measure.replace("_", " "))
    sides = (cell_of(measure, value)._replace(is_number=True) for value in (old, new))
    return [Cell(label), *sides, Cell("" if old == new else ratio_text(ratio), True, ratio)]


def recipe_notes(store: Store, models: Sequence[str]) -> list[str]:
    """A sentence for each of them that is a variant."""
    names = ", ".join(["NULL", *map(sql_text, models)])
    query = f"SELECT model, base_model, recipe FROM models WHERE model IN ({names}) AND recipe NOT NULL ORDER BY model"
    return [
        f"{row['model']} is {row['base_model'] or 'a model'} with {row['recipe']}." for row in records(store, query)
    ]


def _values(rows: Iterable[Sequence[object]]) -> str:
    return ",\n".join(f"  ({', '.join(sql_text(v) if isinstance(v, str) else str(v) for v in row)})" for row in rows)
