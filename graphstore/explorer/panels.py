"""The panels beside a model's graph."""

import json
from collections.abc import Callable, Iterator

from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError
from graphstore.explorer.calibration import calibration_blocks
from graphstore.explorer.reader import Reader
from graphstore.explorer.state import State, block_json
from graphstore.explorer.viewed import Viewed, viewing
from graphstore.report.format import exact_text
from graphstore.report.html.blocks import Block, Cell, Table, cell_of, counted, table_of, text_table, time_cell
from graphstore.report.html.detail import memory_blocks
from graphstore.report.html.rankings import costliest
from graphstore.report.html.roofline import nodes_roofline
from graphstore.report.selection import Record, records
from graphstore.report.table import json_of

_MAX_FOUND = 50
_LONGEST_ATTRIBUTE = 400
_COSTS = {"flops": "FLOPs", "macs": "MACs", "params": "params", "bytes_read": "reads", "bytes_written": "writes"}
_NODE_FACTS = {"module": "module", "op_type": "source op", "dtype": "dtype", "device": "device"}
_NODE = f"""\
SELECT node_id, name, op, {", ".join(_NODE_FACTS)}, kernel_id, executions,
       {", ".join(_COSTS)}, unknown_reason, attributes
FROM nodes WHERE model = {{}} AND node_id = {{}}"""
_MEMBERS = f"""\
SELECT node_id, name, op, is_constant, {", ".join(_COSTS)}
FROM nodes WHERE model = {{}} AND kernel_id = {{}} ORDER BY topo_order"""
_TENSORS = """\
WITH node AS (FROM nodes WHERE model = {0} AND node_id = {1}),
slots AS (
  SELECT 'in' AS side, unnest(input_tensor_ids) AS tensor_id, generate_subscripts(input_tensor_ids, 1) AS slot FROM node
  UNION ALL SELECT 'out', unnest(output_tensor_ids), generate_subscripts(output_tensor_ids, 1) FROM node)
SELECT name, if(role = 'activation', side, side || ': ' || role) AS use, dtype, shape, bytes,
       if(side = 'in', producer_node_id,
          (SELECT min(dst_node_id) FROM edges WHERE model = {0} AND tensor_id = t.tensor_id)) AS node_id
FROM slots JOIN (FROM tensors WHERE model = {0}) t USING (tensor_id) ORDER BY side, slot"""
_TIME = """\
SELECT {label} AS time, count(*) AS node_count, exact_sum(amount) AS time_us
FROM ({amounts})
WHERE node_id IN (SELECT node_id FROM nodes WHERE model = {model} AND {which})"""


def _cost_table(costs: Record) -> Table:
    cells = {label: cell_of(name, costs[name]) for name, label in _COSTS.items() if costs[name] != 0 or name == "flops"}
    rows = [
        [Cell(label), cell, cell._replace(text="" if cell.value is None else f"{cell.value:,}")]
        for label, cell in cells.items()
    ]
    return Table(["cost", "rounded", "exact"], rows)


def _chosen(viewed: Viewed) -> Iterator[Block]:
    """A node, or else a kernel."""
    if viewed.node_id is not None:
        yield from _node(viewed, viewed.node_id)
    elif (kernel_id := viewed.state.number("kernel")) is not None:
        yield from _kernel(viewed, kernel_id)


def _node(viewed: Viewed, node_id: int) -> Iterator[Block]:
    (node,) = records(viewed.store, sql := _NODE.format(viewed.literal, node_id))
    note = f"{node['op']}, node {node_id}"
    note += f", in kernel {node['kernel_id']}" if node["kernel_id"] is not None else ""
    note += f", run {node['executions']} times" if node["executions"] not in (1, None) else ""
    note += f". Unknown because {node['unknown_reason']}" if node["unknown_reason"] else ""
    yield Block(node["name"], sql, note, table=_cost_table(node))

    tensors = records(viewed.store, tensors_sql := _TENSORS.format(viewed.literal, node_id))
    columns = {"name": "tensor", "use": None, "dtype": None, "shape": None, "bytes": "size"}
    yield Block("Tensors", tensors_sql, table=table_of(tensors, columns))
    facts = [[label, exact_text(node[name])] for name, label in _NODE_FACTS.items() if node[name] not in (None, "")]
    for name, value in json.loads(node["attributes"] or "{}").items():
        text = value if isinstance(value, str) else json_of(value)
        facts.append([name, text[:_LONGEST_ATTRIBUTE] + ("…" if len(text) > _LONGEST_ATTRIBUTE else "")])
    yield Block("Attributes", sql, table=text_table(["name", "value"], facts))


def _kernel(viewed: Viewed, kernel_id: int) -> Iterator[Block]:
    members = _MEMBERS.format(viewed.literal, kernel_id)
    if not (nodes := records(viewed.store, members)):
        raise GraphstoreError(f"{viewed.model} has no kernel {kernel_id}")
    sums = ", ".join(f"exact_sum({name}) AS {name}" for name in _COSTS)
    (costs,) = records(viewed.store, sql := f"SELECT {sums}\nFROM ({members})")
    note = " + ".join(node["op"] for node in nodes if not node["is_constant"])
    yield Block(f"Kernel {kernel_id}", sql, note, table=_cost_table(costs))
    yield Block("Its nodes", members, table=table_of(nodes, {"name": "node", "op": None, "flops": None}))


def _time(viewed: Viewed) -> Iterator[Block]:
    """Of the chosen node or kernel. A node of a kernel has no time of its own."""
    kernel_id = viewed.state.number("kernel")
    if viewed.node_id is not None:
        kernel_id = records(viewed.store, _NODE.format(viewed.literal, viewed.node_id))[0]["kernel_id"]
    if kernel_id is None and viewed.node_id is None:
        return
    which = f"node_id = {viewed.node_id}" if kernel_id is None else f"kernel_id = {kernel_id}"
    labels = {"measured": "measured"} if viewed.is_profiled() else {}
    labels |= {"roofline": f"at least, on {viewed.device}"} if viewed.device else {}
    labels |= {"predicted": f"predicted, on {viewed.run.run}"} if viewed.calibrated else {}
    if not labels:
        return
    sql = "\nUNION ALL\n".join(
        _TIME.format(label=sql_text(label), amounts=viewed.cost(color).sql, model=viewed.literal, which=which)
        for color, label in labels.items()
    )
    rows = [
        [Cell(row["time"]), time_cell(row["time_us"]) if row["node_count"] else Cell("none", True)]
        for row in records(viewed.store, sql)
    ]
    note = "" if kernel_id is None else f"Of all of kernel {kernel_id}."
    yield Block("Time", sql, note, table=Table(["kind", "time"], rows))


def _found(viewed: Viewed) -> Iterator[Block]:
    source = f"find_nodes({viewed.literal}, {sql_text(viewed.state.text('find'))})"
    rows = records(viewed.store, sql := f"SELECT *, count(*) OVER () AS found FROM {source} LIMIT {_MAX_FOUND}")
    note = counted(rows[0]["found"], "node") if rows else "No name, module or operator has that"
    note += f", of which these are the first {_MAX_FOUND}." if rows and rows[0]["found"] > _MAX_FOUND else "."
    yield Block("Found", sql, note, table=table_of(rows, {"name": "node", "op": None, "flops": None}))


def _costliest(viewed: Viewed) -> Iterator[Block]:
    block = costliest(viewed.store, viewed.model, viewed.cost(viewed.color))
    if viewed.color == "measured":
        block.note += " Shares leave out the events that match no node."
    yield block


def _roofline(viewed: Viewed) -> Iterator[Block]:
    if viewed.device:
        yield nodes_roofline(viewed.store, viewed.model, viewed.device)


_PANELS: dict[str, Callable[[Viewed], Iterator[Block]]] = {
    "chosen": _chosen,
    "time": _time,
    "found": _found,
    "costliest": _costliest,
    "calibration": calibration_blocks,
    "memory": lambda viewed: memory_blocks(viewed.store, viewed.summary),
    "roofline": _roofline,
}


def panel(file: Reader, state: State) -> Record:
    with viewing(file, state) as viewed:
        return {"blocks": list(map(block_json, _PANELS[state.choice("panel", _PANELS, "")](viewed)))}
