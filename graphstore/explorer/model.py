"""The answers about one model: its totals, its graph, a node, and the panels beside the graph."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError, QueryError
from graphstore.explorer.folding import Part, fold
from graphstore.explorer.outline import Numbers, Outline
from graphstore.explorer.picture import Measure, picture_of
from graphstore.explorer.reader import Reader
from graphstore.explorer.scene import USUAL_ROOM, Scene, first_view, path_to
from graphstore.explorer.state import State, block_json, cell_json, whole_number
from graphstore.report.format import bytes_text, count_text, exact_text, time_text
from graphstore.report.html import detail
from graphstore.report.html.blocks import Block, Cell, Table, cell_of, table_of, text_table
from graphstore.report.html.roofline import devices_of, nodes_roofline
from graphstore.report.html.totals import fact_cells
from graphstore.report.selection import Record, records
from graphstore.report.table import json_of

_MAX_LISTED = 8
_MAX_FOUND = 50
_LONGEST_ATTRIBUTE = 400


class _Coloring(NamedTuple):
    label: str
    text: Callable[[float], str]
    # Gives node_id and amount, which is NULL where it is unknown.
    sql: str


def _flops_text(flops: float) -> str:
    text = count_text(flops)
    return f"{text}FLOPs" if text[-1].isalpha() else f"{text} FLOPs"


_ROOFLINE_TIMES = "SELECT node_id, time_us AS amount FROM roofline({model}, {device})"
_OF_NODES = "SELECT node_id, {} AS amount FROM nodes WHERE model_id = {{model_id}}"
_COLORINGS = {
    "flops": _Coloring("FLOPs", _flops_text, _OF_NODES.format("flops")),
    "memory_bytes": _Coloring("traffic", bytes_text, _OF_NODES.format("memory_bytes")),
    "params": _Coloring("parameters", lambda params: f"{count_text(params)} params", _OF_NODES.format("params")),
    "measured": _Coloring("measured time", time_text, _OF_NODES.format("execution_time_us") + " AND amount NOT NULL"),
    "roofline": _Coloring("roofline time", time_text, _ROOFLINE_TIMES),
}  # fmt: skip
_SLOWEST = {
    "measured": "SELECT node_id, name, op, execution_time_us AS time_us, share FROM bottlenecks({model}, {rows})",
    "roofline": "WITH timed AS (FROM roofline({model}, {device}))\n"
    "SELECT node_id, name, op, time_us, time_us / (SELECT exact_sum(time_us) FROM timed) AS share\n"
    "FROM timed WHERE time_us > 0 ORDER BY time_us DESC, node_id LIMIT {rows}",
}
_NODE_COSTS = {"flops": "FLOPs", "macs": "MACs", "params": "params", "bytes_read": "reads", "bytes_written": "writes"}
_NODE_FACTS = {
    "module": "module", "op_type": "source op", "dtype": "dtype", "kernel_id": "kernel", "device": "device",
}  # fmt: skip
_NODE = f"""\
SELECT node_id, name, op, {", ".join(_NODE_FACTS)}, executions,
       {", ".join(_NODE_COSTS)}, execution_time_us, unknown_reason, attributes
FROM nodes WHERE model = {{}} AND node_id = {{}}"""
_TENSORS = """\
WITH node AS (FROM nodes WHERE model = {0} AND node_id = {1}),
slots AS (
  SELECT 'in' AS side, unnest(input_tensor_ids) AS tensor_id, generate_subscripts(input_tensor_ids, 1) AS slot FROM node
  UNION ALL SELECT 'out', unnest(output_tensor_ids), generate_subscripts(output_tensor_ids, 1) FROM node)
SELECT name, if(role = 'activation', side, side || ': ' || role) AS use, dtype, shape, bytes,
       if(side = 'in', producer_node_id,
          (SELECT min(dst_node_id) FROM edges WHERE model = {0} AND tensor_id = t.tensor_id)) AS node_id
FROM slots JOIN (FROM tensors WHERE model = {0}) t USING (tensor_id) ORDER BY side, slot"""


@contextmanager
def _asked(store: Reader, state: State) -> Iterator[tuple[Reader, Record]]:
    """The model that a URL names, at the sizes that it names: where to read it, and its summary."""
    store = store.at(name := state.text("model"), state.dims())
    with store.snapshot():
        found = records(store, f"FROM model_summary WHERE model = {sql_text(name)}")
        yield store, found[0] if found else store.summary(name).to_dicts()[0]  # which offers near names


def _device(store: Reader, state: State) -> str:
    return next(iter(devices_of(store, state.text("device") or None)), "")


def _filled(sql: str, store: Reader, state: State, summary: Record) -> str:
    device = sql_text(_device(store, state)) if "{device}" in sql else ""
    return sql.format(model_id=summary["model_id"], model=sql_text(summary["model"]), device=device, rows=_MAX_LISTED)


def _coloring(state: State, summary: Record) -> str:
    """Until its sizes are given, a model may have nothing to show but its parameters."""
    return state.choice("color", _COLORINGS, "flops" if summary["flops"] is not None else "params")


def overview(file: Reader, state: State) -> Record:
    with _asked(file, state) as (store, summary):
        name = sql_text(summary["model"])
        is_timed = bool(records(store, _filled(_COLORINGS["measured"].sql, store, state, summary) + " LIMIT 1"))
        unbound = records(store, f"SELECT unknown_reason FROM unknown_costs({name})")
        about = {
            "model": summary["model"],
            "base_model": summary["base_model"],
            "recipe": summary["recipe"],
            "tags": summary["tags"],
            "facts": {label: cell_json(cell) for label, cell in fact_cells(summary).items()},
            "dims": {dim: str(size) for dim, size in summary["standard_dims"].items()},
            "colors": {key: coloring.label for key, coloring in _COLORINGS.items() if is_timed or key != "measured"},
            "color": _coloring(state, summary),
            "devices": list(devices_of(store)),
            "device": _device(store, state),
            "notes": list(map(block_json, [*detail.unknowns(store, summary["model"]), *detail.assumptions(summary)])),
        }
        # The reason for an unknown cost names each size that is still open.
        offered = [dim for row in unbound for dim in re.findall(r"--dim (\S+)=SIZE", row["unknown_reason"])]
        about["dims"] |= {dim: "" for dim in offered if dim not in summary["dims"] and dim not in about["dims"]}
    query = f"SELECT model FROM models WHERE base_model = {name} ORDER BY model LIMIT {_MAX_LISTED}"
    return about | {"variants": [row["model"] for row in records(file, query)]}


def graph(file: Reader, state: State) -> Record:
    with _asked(file, state) as (store, summary):

        def folded() -> tuple[Outline, list[Part]]:
            return (outline := Outline(store, summary["model_id"])), fold(outline)

        outline, top = file.source.kept(("graph", summary["model"], *state.texts("dim")), folded)
        if state.texts("open"):
            tokens = (token.partition(":") for token in state.text("open").split())
            opened = {key: whole_number("a copy", copy or "0") for key, _, copy in tokens}
        else:
            room = (state.number("width") or USUAL_ROOM[0], state.number("height") or USUAL_ROOM[1])
            opened = first_view(outline, top, room)
        if (node_id := _node_id(state, summary)) is not None:
            opened = opened | path_to(top, int(outline.position_of[node_id]))
        scene, coloring = Scene(outline, top, opened), _COLORINGS[_coloring(state, summary)]
        measure = _measure(store, outline, _filled(coloring.sql, store, state, summary), coloring.text)
        picture = picture_of(store, summary["model_id"], scene, measure, file.source.timeout)
        is_timed_path = (state.text("mark"), state.text("color")) == ("critical", "roofline")
        marked = outline.longest_path(measure.known) if is_timed_path else _marked(store, state, summary)
    if marked is not None:
        by_position = np.bincount(outline.position_of[marked], minlength=len(outline))
        # Over all copies, what comes after a node in its own would pass for its ancestor.
        is_relative = state.text("mark") in ("ancestors", "descendants")
        counts = scene.shown_sums(by_position) if is_relative else scene.sums(by_position)
        for box, count in zip(picture["boxes"], counts):
            box["marked"] = int(count)
    return picture | {
        "open": " ".join(f"{key}:{copy}" if copy else key for key, copy in scene.opened.items()),
        "selected": None if node_id is None else scene.boxes[scene.box_at[outline.position_of[node_id]]].part.key,
        "marked": None if marked is None else len(marked),
        "measure": coloring.label,
    }


def _node_id(state: State, summary: Record) -> int | None:
    if (node_id := state.number("node")) is not None and node_id >= summary["node_count"]:
        raise QueryError(f"{summary['model']} has no node {node_id}")
    return node_id


def _measure(store: Reader, outline: Outline, sql: str, text: Callable[[float], str]) -> Measure:
    query = f"SELECT node_id, coalesce(amount, 0)::DOUBLE AS known, amount IS NULL AS unknown FROM ({sql})"
    columns = store.sql(query).to_numpy()
    positions = outline.position_of[columns["node_id"]]
    known, unknown = (np.bincount(positions, columns[name], len(outline)) for name in ("known", "unknown"))
    return Measure(known, unknown, text)


def _marked(store: Reader, state: State, summary: Record) -> Numbers | None:
    """The nodes to highlight, if any were asked for."""
    name, node_id = sql_text(summary["model"]), _node_id(state, summary)
    mark = state.choice("mark", ("ancestors", "descendants", "critical", "none"), "none")
    if mark == "critical":
        measure = "time" if (color := _coloring(state, summary)) == "measured" else color
        source = f"critical_path({name}, {sql_text(measure)})"
    elif mark != "none" and node_id is not None:
        source = f"{mark}({name}, {node_id})"
    elif text := state.text("find"):
        source = f"find_nodes({name}, {sql_text(text)})"
    elif state.texts("nodes"):
        ids = {whole_number("a node's id", text) for text in state.text("nodes").split()}
        return np.array([node_id for node_id in ids if node_id < summary["node_count"]], int)
    else:
        return None
    return store.sql(f"SELECT node_id FROM {source}").to_numpy()["node_id"]


def _node(store: Reader, state: State, summary: Record) -> Iterator[Block]:
    if (node_id := _node_id(state, summary)) is None:
        raise GraphstoreError("choose a node first")
    (node,) = records(store, sql := _NODE.format(sql_text(summary["model"]), node_id))
    costs = [
        (label, cell_of(name, node[name])) for name, label in _NODE_COSTS.items() if node[name] != 0 or name == "flops"
    ]
    rows = [[Cell(label), cell, Cell("" if cell.value is None else f"{cell.value:,}", True)] for label, cell in costs]
    if (time_us := node["execution_time_us"]) is not None:
        rows.append([Cell("measured"), Cell(time_text(time_us), True, time_us), Cell("")])
    note = f"{node['op']}, node {node_id}" + (
        f", run {node['executions']} times" if node["executions"] not in (1, None) else ""
    )
    note += f". Unknown because {node['unknown_reason']}" if node["unknown_reason"] else ""
    yield Block(node["name"], sql, note, table=Table(["cost", "rounded", "exact"], rows))

    tensors = records(store, tensors_sql := _TENSORS.format(sql_text(summary["model"]), node_id))
    columns = {"name": "tensor", "use": None, "dtype": None, "shape": None, "bytes": "size"}
    yield Block("Tensors", tensors_sql, table=table_of(tensors, columns))
    facts = [[label, exact_text(node[name])] for name, label in _NODE_FACTS.items() if node[name] not in (None, "")]
    for name, value in json.loads(node["attributes"] or "{}").items():
        text = value if isinstance(value, str) else json_of(value)
        facts.append([name, text[:_LONGEST_ATTRIBUTE] + ("…" if len(text) > _LONGEST_ATTRIBUTE else "")])
    yield Block("Attributes", sql, table=text_table(["name", "value"], facts))


def _found(store: Reader, state: State, summary: Record) -> Iterator[Block]:
    sql = f"FROM find_nodes({sql_text(summary['model'])}, {sql_text(state.text('find'))}) LIMIT {_MAX_FOUND}"
    rows = records(store, sql)
    note = (
        (f"The first {_MAX_FOUND}." if len(rows) == _MAX_FOUND else "")
        if rows
        else "No name, module or operator has that."
    )
    yield Block("Found", sql, note, table=table_of(rows, {"name": "node", "op": None, "flops": None}))


def _costliest(store: Reader, state: State, summary: Record) -> Iterator[Block]:
    if (color := _coloring(state, summary)) not in _SLOWEST:
        yield detail.hotspots(store, summary["model"], color, {})
        return
    rows = records(store, sql := _filled(_SLOWEST[color], store, state, summary))
    table = table_of(rows, {"name": "node", "op": None, "time_us": "µs", "share": None})
    yield Block("Costliest nodes", sql, f"By {_COLORINGS[color].label}." if rows else "No time is known.", table=table)


def _memory(store: Reader, state: State, summary: Record) -> Iterator[Block]:
    yield (over_time := detail.live_memory(store, summary))
    if over_time.figures:
        yield detail.live_at_peak(store, summary["model"])


def _roofline(store: Reader, state: State, summary: Record) -> Iterator[Block]:
    if device := _device(store, state):
        yield nodes_roofline(store, summary["model"], device)


_PANELS = {"node": _node, "found": _found, "costliest": _costliest, "memory": _memory, "roofline": _roofline}


def panel(file: Reader, state: State) -> Record:
    with _asked(file, state) as (store, summary):
        return {"blocks": list(map(block_json, _PANELS[state.choice("panel", _PANELS, "")](store, state, summary)))}
