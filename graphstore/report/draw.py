"""Drawings of one model's graph: what is shown, and its spelling as DOT, SVG, Mermaid or GraphML."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from xml.etree import ElementTree

from graphstore.db.catalog import among
from graphstore.errors import GraphstoreError
from graphstore.metrics import exact_sum
from graphstore.report.format import (
    CRITICAL,
    HEAT,
    count_text,
    family_color,
    printable,
    readable_text,
    shape_text,
    tint,
    total_or_bound,
)
from graphstore.report.graphviz import run_graphviz
from graphstore.report.selection import Record, records
from graphstore.store import Store

COLORINGS = ("family", "cost")
_NODES = """
SELECT model, node_id, name, op, family, module, flops, params, memory_bytes, is_constant FROM nodes
WHERE {0} ORDER BY topo_order
"""
# An output is an edge to no node.
_EDGES = """
WITH t AS (FROM tensors WHERE {0})
SELECT model, src_node_id AS src, dst_node_id AS dst, tensor_id, name, shape, bytes, is_input
FROM (SELECT model_id, tensor_id, src_node_id, dst_node_id FROM edges WHERE {0}
      UNION SELECT model_id, tensor_id, producer_node_id, NULL FROM t WHERE is_output)
JOIN t USING (model_id, tensor_id) WHERE src IS NOT NULL OR is_input ORDER BY ALL
"""
_PATHS = "SELECT m.model, node_id FROM (FROM models WHERE {0}) m, critical_path(m.model) ORDER BY step"
_LONGEST_LABEL = 36
_MAX_SHAPES = 2

_INK = "#6b7280"
_LAYOUT_SECONDS = 120
_MAKE_IT_SMALLER = "Draw less of it with --depth, --hide-constants or --around"
_GRAPHML_TYPES = {str: "string", bool: "boolean", int: "long"}


@dataclass(frozen=True)
class View:
    color: str = "family"
    # Collapse modules to this many parts of their path.
    depth: int | None = None
    hide_constants: bool = False
    # A node's id or name, and how many edges from it to go.
    around: int | str | None = None
    radius: int = 3


@dataclass
class Box:
    key: str
    # node, module, input or output
    kind: str
    lines: list[str]
    fill: str = "#ffffff"
    is_critical: bool = False
    facts: Record = field(default_factory=dict)


@dataclass
class Arrow:
    source: str
    target: str
    label: str
    is_critical: bool
    bytes: int | None


@dataclass
class Picture:
    title: str
    boxes: list[Box]
    arrows: list[Arrow]


def draw(store: Store, models: Sequence[str], view: View) -> list[Picture]:
    """Several at once, since planning the queries takes longer than running them on a small model."""
    if view.color not in COLORINGS:
        raise GraphstoreError(f"a drawing is coloured by family or by cost, not by {view.color!r}")
    with store.snapshot():
        chosen = among([row["model_id"] for row in store.summary(models).to_dicts()])
        nodes, edges, paths = (_by_model(records(store, query.format(chosen))) for query in (_NODES, _EDGES, _PATHS))
        around = view.around
        centres = [store.query("node_id_of", m, around).scalar() if isinstance(around, str) else around for m in models]
    return [
        _picture(m, {row["node_id"]: row for row in nodes[m]}, edges[m], [row["node_id"] for row in paths[m]], c, view)
        for m, c in zip(models, centres)
    ]


def _by_model(rows: list[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.pop("model")].append(row)
    return groups


def _picture(
    model: str, nodes: dict[int, Record], edges: list[Record], path: list[int], centre: int | None, view: View
) -> Picture:
    if centre is not None and centre not in nodes:
        raise GraphstoreError(f"{model} has no node {centre}. `graphstore show MODEL --nodes` lists them")

    shown = set(nodes) - (_plumbing(nodes, edges) - {centre} if view.hide_constants else set())
    if centre is not None:
        shown = _neighbourhood(centre, view.radius, [e for e in edges if e["src"] in shown and e["dst"] in shown])
    groups = _groups([node for node_id, node in nodes.items() if node_id in shown], view.depth)
    on_path = set(path)
    boxes = [_box(f"n{members[0]['node_id']}", module, members, on_path) for module, members in groups]
    keys = {node["node_id"]: box.key for box, (_, members) in zip(boxes, groups) for node in members}
    costliest = max((box.facts["known_flops"] for box in boxes), default=0)
    for box in boxes:
        by_cost = view.color == "cost" and box.facts["flops"] is not None
        heat = (box.facts["known_flops"] / (costliest or 1)) ** 0.5
        box.fill = tint(HEAT, 0.85 * heat) if by_cost else tint(family_color(box.facts["family"]), 0.45)
    ports, arrows = _arrows(edges, keys, set(pairwise(path)))
    return Picture(model, boxes + ports, arrows)


def _plumbing(nodes: dict[int, Record], edges: list[Record]) -> set[int]:
    """Constants, and arithmetic on shapes alone."""
    sources = defaultdict(list)
    for edge in edges:
        sources[edge["dst"]].append(edge["src"])
    found: set[int] = set()
    for node_id, node in nodes.items():
        is_derived = sources[node_id] and found.issuperset(sources[node_id]) and not node["params"]
        if node["is_constant"] or node["op"] in ("Shape", "Size") or is_derived:
            found.add(node_id)
    return found


def _neighbourhood(centre: int, radius: int, edges: list[Record]) -> set[int]:
    near = {centre}
    for _ in range(radius):
        reached = {end for e in edges if e["src"] in near or e["dst"] in near for end in (e["src"], e["dst"])}
        if reached <= near:
            break
        near |= reached
    return near


def _groups(nodes: list[Record], depth: int | None) -> list[tuple[str | None, list[Record]]]:
    """A node that stands between its module's submodules, as a residual add does, stays by itself."""
    paths = {tuple(node["module"].split(".")) for node in nodes if node["module"] and depth}
    parents = {path[:length] for path in paths for length in range(1, min(len(path), depth or 0))}
    groups: dict[str | int, list[Record]] = defaultdict(list)
    for node in nodes:
        path = tuple(node["module"].split("."))[:depth] if node["module"] and depth else None
        groups[node["node_id"] if path is None or path in parents else ".".join(path)].append(node)
    return [(key if isinstance(key, str) else None, members) for key, members in groups.items()]


def _box(key: str, module: str | None, members: list[Record], on_path: set[int]) -> Box:
    main = max(members, key=lambda node: (node["flops"] is None, node["flops"] or 0))
    is_module = module is not None and len(members) > 1
    facts: Record = {"name": module if is_module else main["name"], "op": main["op"], "family": main["family"]}
    facts |= {"module": module or main["module"], "node_count": len(members)}
    for measure in ("flops", "params", "memory_bytes"):
        facts[measure] = exact_sum(node[measure] for node in members)
    facts["known_flops"] = sum(node["flops"] or 0 for node in members)
    lines = (
        [_shortened(facts["name"]), f"{len(members)} nodes"]
        if is_module
        else [main["op"], _shortened(module or main["name"])]
    )
    costs = [f"{readable_text('flops', total_or_bound(facts, 'flops'))} FLOPs"] if facts["flops"] != 0 else []
    costs += [f"{count_text(facts['params'])} params"] if facts["params"] else []
    lines += [", ".join(costs)] if costs else []
    is_critical = any(node["node_id"] in on_path for node in members)
    return Box(key, "module" if is_module else "node", lines, is_critical=is_critical, facts=facts)


def _shortened(name: str) -> str:
    """The end of a path says the most."""
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]


def _arrows(edges: list[Record], keys: dict[int, str], steps: set[tuple[int, int]]) -> tuple[list[Box], list[Arrow]]:
    """Also the boxes of the inputs and outputs that they touch."""
    ports: dict[str, Box] = {}
    bundles: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for edge in edges:
        if any(edge[end] is not None and edge[end] not in keys for end in ("src", "dst")):
            continue
        ends = []
        for end, kind in (("src", "input"), ("dst", "output")):
            ends.append(keys.get(edge[end]) or f"{kind}{edge['tensor_id']}")
            if edge[end] is None:
                ports[ends[-1]] = Box(ends[-1], kind, [_shortened(edge["name"])])
        if ends[0] != ends[1]:
            bundles[ends[0], ends[1]].append(edge)
    arrows = []
    for (source, target), bundle in bundles.items():
        shapes = list(dict.fromkeys(shape_text(edge["shape"]) for edge in bundle))
        sizes = list({edge["tensor_id"]: edge["bytes"] for edge in bundle}.values())
        label = ", ".join(shapes[:_MAX_SHAPES] + (["…"] if len(shapes) > _MAX_SHAPES else []))
        is_critical = any((edge["src"], edge["dst"]) in steps for edge in bundle)
        arrows.append(Arrow(source, target, label, is_critical, exact_sum(sizes)))
    return list(ports.values()), arrows


def _quoted(*lines: str) -> str:
    # Graphviz reads character entities even in plain labels.
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def dot_text(picture: Picture) -> str:
    marked = f', color="{CRITICAL}", penwidth=1.8'
    lines = [
        "digraph model {",
        f'  graph [label={_quoted(picture.title, "the critical path is red")}, labelloc=t, fontname="Helvetica", '
        "fontsize=12, ranksep=0.22, nodesep=0.3];",
        f'  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=10, height=0.3, color="{_INK}"];',
        f'  edge [fontname="Helvetica", fontsize=9, color="{_INK}", fontcolor="{_INK}", arrowsize=0.6];',
    ]
    shapes = {"input": ", shape=oval", "output": ", shape=oval", "module": ', shape=box3d, style="filled"'}
    for box in picture.boxes:
        style = shapes.get(box.kind, "") + (marked if box.is_critical else "")
        lines.append(f'  {box.key} [label={_quoted(*box.lines)}, fillcolor="{box.fill}"{style}];')
    for arrow in picture.arrows:
        style = f"{marked}, weight=40" if arrow.is_critical else ""  # the weight keeps it straight
        lines.append(f"  {arrow.source} -> {arrow.target} [label={_quoted(' ' + arrow.label)}{style}];")
    return "\n".join([*lines, "}\n"])


def svg_text(picture: Picture) -> str:
    return run_graphviz(dot_text(picture), "svg", _LAYOUT_SECONDS, _MAKE_IT_SMALLER)


def _entities(*lines: str) -> str:
    escaped = (re.sub(r"[^\w ,.…≥/?-]|__", lambda m: "".join(f"#{ord(c)};" for c in m[0]), printable(t)) for t in lines)
    return '"' + ("<br/>".join(escaped) or " ") + '"'


def mermaid_text(picture: Picture) -> str:
    brackets = {"node": ("(", ")"), "module": ("[[", "]]")}
    lines = ["flowchart TD"]
    for box in picture.boxes:
        opening, closing = brackets.get(box.kind, ("([", "])"))
        stroke = f"stroke:{CRITICAL},stroke-width:2px" if box.is_critical else f"stroke:{_INK}"
        lines.append(f"  {box.key}{opening}{_entities(*box.lines)}{closing}")
        lines.append(f"  style {box.key} fill:{box.fill},color:#111,{stroke}")
    for arrow in picture.arrows:
        lines.append(
            f"  {arrow.source} {'==>' if arrow.is_critical else '-->'}|{_entities(arrow.label)}| {arrow.target}"
        )
    return "\n".join(lines) + "\n"


def graphml_text(picture: Picture) -> str:
    """For programs, so it holds the nodes alone, with exact counts. An unknown value is left out."""
    root = ElementTree.Element("graphml", xmlns="http://graphml.graphdrawing.org/xmlns")
    graph = ElementTree.Element("graph", id="model", edgedefault="directed")
    declared = set()

    def add(kind: str, values: Mapping[str, object], **identity: str) -> None:
        element = ElementTree.SubElement(graph, kind, identity)
        for name, value in ((name, value) for name, value in values.items() if value is not None):
            if (key := f"{kind}_{name}") not in declared:
                declared.add(key)
                about = {"id": key, "for": kind, "attr.name": name, "attr.type": _GRAPHML_TYPES[type(value)]}
                ElementTree.SubElement(root, "key", about)
            text = str(value).lower() if isinstance(value, bool) else printable(str(value))
            ElementTree.SubElement(element, "data", key=key).text = text

    boxes = {box.key: box for box in picture.boxes if box.facts}
    for box in boxes.values():
        add("node", box.facts | {"color": box.fill, "is_critical": box.is_critical}, id=box.key)
    for arrow in picture.arrows:
        if arrow.source in boxes and arrow.target in boxes:
            values = {"shape": arrow.label, "bytes": arrow.bytes, "is_critical": arrow.is_critical}
            add("edge", values, source=arrow.source, target=arrow.target)
    root.append(graph)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


WRITERS: dict[str, Callable[[Picture], str]] = {
    "dot": dot_text,
    "svg": svg_text,
    "mermaid": mermaid_text,
    "graphml": graphml_text,
}
