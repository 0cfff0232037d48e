"""What `show` says about one model: an overview, its modules as a tree, or its layer table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO

from graphstore.db.spelling import sql_text
from graphstore.metrics import HEADLINES, exact_sum
from graphstore.report.format import readable_text, total_or_bound
from graphstore.report.selection import records
from graphstore.report.table import HEADINGS, READABLE_FORMATS, is_telling, write_heading, write_more, write_rows
from graphstore.store import Store

_MAX_PORTS = 12
_LONGEST_DIM = 32
_MAX_OPS = 12
_MAX_NODES = 8
_MAX_REASONS = 5

_PORTS = """
SELECT CASE WHEN is_input THEN 'input' ELSE 'output' END AS kind, name, dtype, declared_shape, shape
FROM tensors WHERE model_id = {0} AND (is_input OR is_output) ORDER BY NOT is_input, tensor_id
"""
_OP_MIX = """
SELECT op, count(*) AS node_count,
       exact_sum(flops) AS flops, sum(flops) AS known_flops,
       exact_sum(params) AS params,
       exact_sum(memory_bytes) AS memory_bytes
FROM nodes WHERE model_id = {0} GROUP BY op ORDER BY known_flops DESC NULLS FIRST, node_count DESC, op
"""
_COSTLIEST = """
SELECT name, op, flops, output_shapes FROM nodes WHERE model_id = {0} AND flops > 0
ORDER BY flops DESC, topo_order LIMIT {1}
"""
_UNKNOWN = """
SELECT count(*) AS node_count, unknown_reason AS reason FROM nodes
WHERE model_id = {0} AND unknown_reason IS NOT NULL GROUP BY reason ORDER BY min(topo_order)
"""
_FACTS = ("format", "producer", "source", "base_model", "recipe", "tags", "dims", *HEADLINES)
_HEADINGS = HEADINGS | {
    "peak_activation_bytes": "peak activations",
    "base_model": "base model",
    "declared_shape": "declared",
    "output_shapes": "output",
}

_NODES = "SELECT {} FROM nodes WHERE model_id = {} ORDER BY topo_order"
_SHOWN = "node_id, name, op, output_shapes, params, flops, memory_bytes"
_ALL = f"{_SHOWN}, macs, op_type, module, dtype, input_shapes, execution_time_us, unknown_reason"
_TREE_COLUMNS = ("node_count", "params", "flops", "memory_bytes")

_QUERY = """\
SELECT coalesce(module, '') AS module, family, count(*) AS node_count, exact_sum(params) AS params,
       exact_sum(flops) AS flops, coalesce(sum(flops), 0) AS known_flops, exact_sum(memory_bytes) AS memory_bytes
FROM nodes WHERE model = {}
GROUP BY ALL ORDER BY min(topo_order) FILTER (NOT is_constant), min(topo_order)"""
MEASURES = ("node_count", "params", "flops", "known_flops", "memory_bytes")
# Past this, the rest of a path is one name.
_MAX_LEVELS = 32


@dataclass
class Module:
    # Empty for the whole model.
    path: tuple[str, ...]
    totals: dict[str, int | None] = field(default_factory=lambda: dict.fromkeys(MEASURES, 0))
    flops_by_family: Counter[str] = field(default_factory=Counter)
    children: dict[str, "Module"] = field(default_factory=dict)


class _Section(NamedTuple):
    key: str
    title: str
    columns: Sequence[str]
    rows: list[dict[str, Any]]
    most: int


def write_overview(out: TextIO, store: Store, model: str, form: str) -> None:
    with store.snapshot():
        (summary,) = store.summary(model).to_dicts()
        model_id = summary["model_id"]
        summary |= store.sql(f"SELECT source, producer FROM models WHERE model_id = {model_id}").to_dicts()[0]
        sections = _sections(store, model_id, summary["flops"])
    if form == "json":
        summary |= {section.key: section.rows for section in sections}
    if form in ("json", "csv"):
        return write_rows(out, list(summary), [list(summary.values())], form)

    for port in sections[0].rows + sections[1].rows:
        # Exporters invent very long names for the axes of outputs.
        port["declared_shape"] = port["declared_shape"] and [
            "…" if dim and len(dim) > _LONGEST_DIM else dim for dim in port["declared_shape"]
        ]
    facts = [
        (_HEADINGS.get(name, name), readable_text(name, total_or_bound(summary, name)))
        for name in _FACTS
        if is_telling(name, summary)
    ]
    write_rows(out, ["model", model], facts, form)
    if summary["assumptions"]:
        write_heading(out, "Assumptions", form)
        write_rows(out, ["assumption"], ([sentence] for sentence in summary["assumptions"]), form)
    for section in filter(lambda section: section.rows, sections):
        write_heading(out, section.title, form)
        shown = section.rows[: section.most]
        cells = [[total_or_bound(row, name) for name in section.columns] for row in shown]
        write_rows(out, section.columns, cells, form, readable=True, headings=_HEADINGS)
        write_more(out, len(section.rows) - len(shown), form)
    return None


def _sections(store: Store, model_id: int, total_flops: int | None) -> list[_Section]:
    def rows(query: str) -> list[dict[str, Any]]:
        return store.sql(query.format(model_id, _MAX_NODES)).to_dicts()

    ports, ops, costliest = rows(_PORTS), rows(_OP_MIX), rows(_COSTLIEST)
    for row in ops + costliest:
        row["share"] = row["flops"] / total_flops if total_flops else None
    share = ["share"] if total_flops else []
    port_columns = ["name", "dtype", "declared_shape", "shape"]
    return [
        _Section("inputs", "Inputs", port_columns, [p for p in ports if p["kind"] == "input"], _MAX_PORTS),
        _Section("outputs", "Outputs", port_columns, [p for p in ports if p["kind"] == "output"], _MAX_PORTS),
        _Section("ops", "Op mix", ["op", "node_count", "flops", *share, "params", "memory_bytes"], ops, _MAX_OPS),
        _Section(
            "costliest", "Costliest nodes", ["name", "op", "flops", *share, "output_shapes"], costliest, _MAX_NODES
        ),
        _Section("unknown", "Unknown", ["node_count", "reason"], rows(_UNKNOWN), _MAX_REASONS),
    ]


def write_layer_table(out: TextIO, store: Store, model: str, form: str) -> None:
    with store.snapshot():
        model_id = store.summary(model).to_dicts()[0]["model_id"]
        nodes = store.sql(_NODES.format(_SHOWN if form in READABLE_FORMATS else _ALL, model_id))
    headings = HEADINGS | {"node_id": "id", "output_shapes": "output"}
    write_rows(out, nodes.columns, nodes, form, readable=True, headings=headings)


def write_module_tree(out: TextIO, store: Store, model: str, depth: int | None, form: str) -> None:
    with store.snapshot():
        store.summary(model)
        root = module_tree(store, model)
    lines = [(model, root), *_branches(root, "", depth)]
    if form not in READABLE_FORMATS:
        rows = ([".".join(module.path), *module.totals.values()] for _, module in lines)
        return write_rows(out, ["module", *MEASURES], rows, form)

    def share(module: Module) -> float | None:
        return (module.totals["flops"] or 0) / total if (total := root.totals["flops"]) else None

    cells = ([label, *(total_or_bound(m.totals, name) for name in _TREE_COLUMNS), share(m)] for label, m in lines)
    headings = HEADINGS | {"share": "of FLOPs"}
    return write_rows(out, ["module", *_TREE_COLUMNS, "share"], cells, form, readable=True, headings=headings)


def _branches(module: Module, indent: str, depth: int | None) -> Iterator[tuple[str, Module]]:
    children = list(module.children.items()) if depth is None or len(module.path) < depth else []
    for place, (name, child) in enumerate(children, 1):
        is_last = place == len(children)
        yield f"{indent}{'└' if is_last else '├'} {name}", child
        # A no-break space, since Markdown and wrapping both drop plain ones.
        yield from _branches(child, indent + ("\u00a0 " if is_last else "│ "), depth)


def modules_query(model: str) -> str:
    return _QUERY.format(sql_text(model))


def module_tree(store: Store, model: str) -> Module:
    """Children are in the order in which they run."""
    root = Module(())
    for row in records(store, modules_query(model)):
        line = [root]
        for name in row["module"].split(".", _MAX_LEVELS) if row["module"] else ():
            line.append(line[-1].children.setdefault(name, Module((*line[-1].path, name))))
        for module in line:
            module.flops_by_family[row["family"]] += row["known_flops"]
            for measure, so_far in module.totals.items():
                module.totals[measure] = exact_sum([so_far, row[measure]])
    return root
