"""The largest parts of a model's cost or memory. Each table ends with the rest, so that it adds up."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from graphstore.db.spelling import sql_text
from graphstore.errors import some_names
from graphstore.metrics import TOTALS
from graphstore.report.format import AtLeast, shape_text
from graphstore.report.html.blocks import Block, Cell, Table, cell_of, counted
from graphstore.report.selection import Record, records
from graphstore.store import Store

_MAX_ROWS = 8

# The costliest nodes, then one row for the other known ones and one for the unknown.
_COSTLIEST = """\
WITH costs AS MATERIALIZED ({costs}),
ranked AS (
  SELECT node_id, name, op, output_shapes, amount, row_number() OVER (ORDER BY amount DESC, topo_order) AS place
  FROM costs JOIN (FROM nodes WHERE model = {model}) USING (node_id) WHERE amount > 0 OR amount IS NULL)
SELECT *, amount / (SELECT exact_sum(amount) FROM costs) AS share FROM (
  FROM ranked WHERE place <= {rows} AND amount > 0
  UNION ALL BY NAME
  SELECT count(*) AS node_count, list(DISTINCT op ORDER BY op) AS ops, sum(amount) AS amount
  FROM ranked WHERE place > {rows} OR amount IS NULL GROUP BY amount IS NULL)
ORDER BY place, amount"""
# Tensors count together if their modules differ only by a number. One that no module makes goes by its own name.
_AT_PEAK = """\
SELECT if(count(*) = 1, any_value(live.name), part) AS name, live.role, count(*) AS tensor_count,
       exact_sum(live.bytes) AS bytes, sum(live.bytes) AS known_bytes, sum(share) AS share, min(node_id) AS node_id
FROM (
  SELECT live.*, node_id, regexp_replace(coalesce(nullif(module, ''), live.name), '[0-9]+', '*', 'g') AS part
  FROM live_at_peak({0}) live JOIN (SELECT tensor_id, producer_node_id FROM tensors WHERE model = {0}) USING (tensor_id)
  LEFT JOIN (SELECT node_id, module FROM nodes WHERE model = {0}) ON node_id = producer_node_id) live
GROUP BY part, live.role ORDER BY known_bytes DESC, name"""


class Cost(NamedTuple):
    label: str
    # Gives node_id and amount, which is NULL where it is unknown.
    sql: str
    cell: Callable[[Any], Cell]


def counted_cost(model: str, measure: str) -> Cost:
    """By flops, memory_bytes or params."""
    sql = f"SELECT node_id, {measure} AS amount FROM nodes WHERE model = {sql_text(model)}"
    return Cost(TOTALS[measure].label, sql, partial(cell_of, measure))


def costliest(store: Store, model: str, cost: Cost, has_shapes: bool = False) -> Block:
    rows = records(store, sql := _COSTLIEST.format(costs=cost.sql, model=sql_text(model), rows=_MAX_ROWS))
    nodes, rest = [row for row in rows if row["place"]], [row for row in rows if not row["place"]]

    def cells(row: Record, name: str, op: str, shapes: str) -> list[Cell]:
        output = [Cell(shapes)] if has_shapes else []
        return [Cell(name), Cell(op), *output, cost.cell(row["amount"]), _share_cell(row["share"])]

    table = Table(
        ["node", "op", *(["output"] if has_shapes else []), cost.label, "share"],
        [cells(row, row["name"], row["op"], shape_text(row["output_shapes"])) for row in nodes],
        [row["node_id"] for row in nodes],
        [cells(row, counted(row["node_count"], "more node"), "", "") for row in rest],
    )
    block = Block("Costliest nodes", sql, table=table)
    block.note = f"By {cost.label}." if nodes else f"No node is known to have any {cost.label}."
    for row in (row for row in rest if row["amount"] is None):
        unknown = f"{counted(row['node_count'], 'node')} of unknown {cost.label} ({some_names(row['ops'])})"
        block.warning = f"This leaves out {unknown}, which may be the costliest."
    return block


def _share_cell(share: float | None) -> Cell:
    return cell_of("share", share)._replace(is_number=True)


def live_at_peak(store: Store, model: str) -> Block:
    groups = records(store, sql := _AT_PEAK.format(sql_text(model)))
    shown, rest = groups[:_MAX_ROWS], groups[_MAX_ROWS:]
    table = Table(
        ["tensors", "role", "count", "size", "share"],
        [_group_cells(group["name"], group["role"], [group]) for group in shown],
        [group["node_id"] for group in shown],
        [_group_cells(name, "", some) for name, some in (("the rest", rest), ("all", groups)) if some],
    )
    note = "* stands for any number." if any(group["tensor_count"] > 1 for group in shown) else ""
    is_partial = any(group["bytes"] is None for group in groups)
    warning = "Some sizes are unknown, so the real peak may lie elsewhere." if is_partial else ""
    return Block("Live at the peak", sql, note, table=table, warning=warning)


def _group_cells(name: str, role: str, groups: list[Record]) -> list[Cell]:
    def total(column: str) -> Any:
        return sum(group[column] for group in groups if group[column] is not None)

    size = total("known_bytes")
    if any(group["bytes"] is None for group in groups):
        size = AtLeast(size) if size else None
    share = None if groups[0]["share"] is None else total("share")
    return [Cell(name), Cell(role), cell_of("count", total("tensor_count")), cell_of("bytes", size), _share_cell(share)]
