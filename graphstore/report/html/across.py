"""The charts that compare models."""

from collections import defaultdict
from collections.abc import Iterator

from graphstore.metrics import TOTALS
from graphstore.report.format import bytes_text, count_text, dims_text, family_color, readable_text, total_or_bound
from graphstore.report.html.blocks import Block, Figure, chart_text, hover, left_out, log_axis, model_points
from graphstore.report.html.roofline import models_roofline
from graphstore.report.selection import Record, Selection, records
from graphstore.store import Store

_MAX_ROWS = 40
_MAX_OPS = 120
_MAX_CURVES = 24

_MIX = """\
SELECT model, family, sum(known_flops) AS known_flops, exact_sum(memory_bytes) AS memory_bytes,
       sum(node_count) AS node_count, sum(unknown_nodes) AS unknown_nodes
FROM op_totals{}
GROUP BY ALL"""
_SHARES = """\
SELECT model, family, {0}, {0} / sum({0}) OVER (PARTITION BY model) AS share
FROM ({1})
WHERE {0} > 0 ORDER BY ALL"""
_MATRIX = "SELECT model, op, sum(node_count) AS node_count\nFROM op_totals{}\nGROUP BY ALL ORDER BY ALL"
_SWEEPS = "SELECT model, standard_dims, flops, footprint_bytes\nFROM sweeps{}\nORDER BY model, standard_dims"
# One model for each cell of a grid that is finer than a marker.
_THINNED = """
QUALIFY row_number() OVER (PARTITION BY {} ORDER BY model) = 1"""
_CELL = "floor(60 * ln({0}) / ln(1.001 * (SELECT max({0}) / min({0}) FROM placed)))"


def charts(store: Store, selection: Selection, by_cost: list[str], device: str | None) -> Iterator[Block]:
    """`by_cost` holds the models' names, the costliest first."""
    yield scatter(store, selection.where(), "params", "flops")
    yield models_roofline(store, selection, device)
    yield _family_mix(store, _MIX.format(selection.where()), by_cost)
    yield _op_matrix(store, _MATRIX.format(selection.where()), by_cost)
    yield from _sweeps(store, _SWEEPS.format(selection.where()))


def scatter(store: Store, where: str, x: str, y: str, is_thinned: bool = False) -> Block:
    """One total against another. A lower bound stands in for one that is unknown."""
    across, up = known = [TOTALS[name].lower_bound or name for name in (x, y)]
    columns = ", ".join(dict.fromkeys(["model", x, y, *known, "standard_dims"]))
    everyone, is_placed = f"SELECT {columns}\nFROM model_summary{where}", f"{across} > 0 AND {up} > 0"
    sql = f"WITH placed AS (FROM ({everyone}) WHERE {is_placed})\nFROM placed"
    if is_thinned:
        sql += _THINNED.format(", ".join(map(_CELL.format, known)))
    sql += "\nORDER BY model"
    rows = records(store, sql)
    details = [
        [f"{TOTALS[name].label}: {readable_text(name, total_or_bound(row, name))}" for name in (x, y)]
        + [dims_text(row["standard_dims"])]
        for row in rows
    ]
    symbols = ["circle" if row[x] and row[y] else "triangle-up-open" for row in rows]
    trace = model_points(rows, [row[across] for row in rows], [row[up] for row in rows], details, symbol=symbols)
    note = "At each model's own sizes."
    if "triangle-up-open" in symbols:
        note += " An open triangle is a lower bound."
    if is_thinned:
        note += " Of models that would cover each other, one is drawn."
    unplaced = records(store, f"SELECT model FROM ({everyone}) WHERE ({is_placed}) IS NOT true ORDER BY model")
    note += left_out([row["model"] for row in unplaced], "with a zero or unknown total")
    titles = [TOTALS[name].label + (" (bytes)" if TOTALS[name].unit == "bytes" else "") for name in (x, y)]
    figure = {"data": [trace], "layout": {"xaxis": log_axis(titles[0]), "yaxis": log_axis(titles[1])}}
    return Block(f"{TOTALS[y].label} against {TOTALS[x].label}", sql, note, {"": figure})


def _family_mix(store: Store, sql: str, models: list[str]) -> Block:
    # Each measure, and what makes it a part of the whole.
    measures = {
        "FLOPs": ("known_flops", "unknown_nodes > 0"),
        "traffic": ("memory_bytes", "memory_bytes IS NULL"),
        "nodes": ("node_count", "false"),
    }
    figures: dict[str, Figure] = {}
    for title, (measure, is_partial) in measures.items():
        partial = [row["model"] for row in records(store, f"SELECT DISTINCT model FROM ({sql}) WHERE {is_partial}")]
        note = " A partial model's bar shows only what is known of it." if partial else ""
        figures[title] = _shares(store, _SHARES.format(measure, sql), models) | {
            "partial": sorted(partial),
            "note": note,
        }
    note = "Each family's share of a model's total."
    return Block("Op-family mix", figures["FLOPs"]["sql"], note, figures, is_wide=True)


def _shares(store: Store, sql: str, models: list[str]) -> Figure:
    shares: dict[str, dict[str, float]] = defaultdict(dict)
    for row in records(store, sql):
        shares[row["family"]][row["model"]] = round(row["share"], 5)
    traces = [
        {"type": "bar", "orientation": "h", "name": chart_text(family), "x": [of.get(model, 0) for model in models]}
        | {"hovertemplate": "%{customdata}<br>%{x:.1%}", "marker": {"color": family_color(family)}}
        for family, of in sorted(shares.items(), key=lambda pair: -sum(pair[1].values()))
    ]
    layout = {"barmode": "stack", "xaxis": {"tickformat": ".0%", "range": [0, 1]}, "showlegend": True}
    return {"data": traces, "layout": layout, "rows": models, "max_rows": _MAX_ROWS, "sql": sql}


def _op_matrix(store: Store, sql: str, models: list[str]) -> Block:
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for row in records(store, sql):
        counts[row["op"]][row["model"]] = row["node_count"]
    ops = sorted(counts, key=lambda op: (-len(counts[op]), -sum(counts[op].values())))[:_MAX_OPS]
    # Sparse, since most models have few of a zoo's operators.
    cells = [{place: counts[op][model] for place, op in enumerate(ops) if model in counts[op]} for model in models]
    trace = {
        "type": "heatmap", "showscale": False, "xgap": 2, "ygap": 2, "hoverinfo": "text", "hoverongaps": False,
        "z": cells, "texttemplate": "%{text}", "textfont": {"size": 10},
        "colorscale": [[0, "rgba(76,130,195,0.12)"], [1, "rgba(76,130,195,0.75)"]],
    }  # fmt: skip
    note = "Nodes of each operator." + (
        f" The {_MAX_OPS} most widespread of {len(counts)}." if len(counts) > _MAX_OPS else ""
    )
    figure = {"data": [trace], "layout": {}, "rows": models, "max_rows": _MAX_ROWS, "columns": ops}
    return Block("Operators by model", sql, note, {"": figure}, is_wide=True)


def _sweeps(store: Store, sql: str) -> Iterator[Block]:
    # For each dimension, the points of each curve: a model, with its other dimensions held.
    curves: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for row in records(store, sql):
        for dim in row["standard_dims"]:
            held = {name: size for name, size in row["standard_dims"].items() if name != dim and size}
            curves[dim][f"{row['model']} {dims_text(held)}".strip()].append(row)
    swept = {dim: [(name, rows) for name, rows in lines.items() if len(rows) > 1] for dim, lines in curves.items()}
    swept = dict(sorted(((d, lines) for d, lines in swept.items() if lines), key=lambda pair: -len(pair[1][0][1])))
    if not swept:
        yield Block("Sweeps", sql, "None yet. For curves, run: graphstore sweep MODEL --dim seq=128,512", is_wide=True)
        return
    for measure, title in (("flops", "FLOPs"), ("footprint_bytes", "Memory footprint")):
        figures = {dim: _curves(dim, lines, measure) for dim, lines in swept.items()}
        yield Block(f"{title} over the sweeps", sql, "Each line holds the other dimensions fixed.", figures)


def _curves(dim: str, lines: list[tuple[str, list[Record]]], measure: str) -> Figure:
    text, traces = count_text if measure == "flops" else bytes_text, []
    for name, rows in lines:
        points = sorted((row["standard_dims"][dim], row[measure]) for row in rows if row[measure] is not None)
        traces.append(
            {
                "type": "scatter",
                "mode": "lines+markers",
                "name": name,
                "hoverinfo": "text",
                "meta": {"model": rows[0]["model"]},
            }
            | {"x": [size for size, _ in points], "y": [float(value) for _, value in points]}
            | {"hovertext": [hover(name, f"{dim}={size}: {text(value)}") for size, value in points]}
        )
    sizes = sorted({row["standard_dims"][dim] for _, rows in lines for row in rows})
    across = {
        "title": {"text": chart_text(dim)},
        "type": "log" if sizes[0] else "linear",
        "tickvals": sizes[:: 1 + len(sizes) // 9],
    }
    layout = {"xaxis": across, "yaxis": log_axis("FLOPs" if measure == "flops" else "bytes"), "showlegend": True}
    return {"data": traces, "layout": layout, "max_curves": _MAX_CURVES}
