"""Rooflines: of whole models, and of one model's nodes."""

import math
from collections import defaultdict
from typing import Any

from graphstore.db.spelling import sql_text
from graphstore.errors import QueryError, did_you_mean
from graphstore.report.format import readable_text, time_text
from graphstore.report.html.blocks import ACCENT, Block, Figure, hover, left_out, log_axis, model_points
from graphstore.report.selection import Record, Selection, records
from graphstore.store import Store

_MAX_DEVICES = 16
_MAX_POINTS = 300

_MODELS = """\
SELECT model, flops / nullif(memory_bytes, 0) AS flops_per_byte, time_us,
       flops * 1e6 / nullif(time_us, 0) AS flops_per_second, missing_dtypes
FROM model_summary JOIN roofline_totals({}) USING (model){}
ORDER BY model"""
# Nodes with the same costs share a point.
_NODES = """\
SELECT min(node_id) AS node_id, arg_min(name, node_id) AS name, op, dtype, bound, count(*) AS node_count,
       flops_per_byte, flops * 1e6 / time_us AS flops_per_second, sum(time_us) AS total_us
FROM roofline({}, {}) WHERE flops_per_byte > 0 AND time_us > 0
GROUP BY op, dtype, bound, flops, flops_per_byte, time_us ORDER BY total_us DESC, node_id LIMIT {}"""
_TIME = """\
SELECT coalesce(sum(time_us), 0) AS time_us, count(*) FILTER (time_us IS NULL) AS untimed,
       coalesce(sum(time_us) FILTER (bound = 'memory'), 0) AS memory_us,
       string_agg(DISTINCT dtype, ', ' ORDER BY dtype) FILTER (compute_us IS NULL AND flops > 0) AS missing_dtypes
FROM roofline({}, {})"""


def devices_of(store: Store, first: str | None = None) -> dict[str, list[Record]]:
    """Each device's rows, with the user's own devices before those that are shipped."""
    devices = defaultdict(list)
    for row in records(store, "FROM devices ORDER BY is_shipped, device, peak_flops_per_second, dtype"):
        devices[row["device"]].append(row)
    if first is not None and first not in devices:
        raise QueryError(f"there is no device named {first!r}.{did_you_mean(first, devices)}")
    return dict(sorted(devices.items(), key=lambda pair: pair[0] != first))


def models_roofline(store: Store, selection: Selection, first: str | None) -> Block:
    figures = {}
    for name, peaks in list(devices_of(store, first).items())[:_MAX_DEVICES]:
        everyone = records(store, sql := _MODELS.format(sql_text(name), selection.where()))
        rows = [row for row in everyone if row["flops_per_second"] and row["flops_per_byte"]]
        rates = [row["flops_per_second"] for row in rows]
        details = [
            [readable_text("flops_per_second", rate), f"at least {time_text(row['time_us'])}"]
            for row, rate in zip(rows, rates)
        ]
        points = model_points(rows, [row["flops_per_byte"] for row in rows], rates, details)
        unplaced = [row["model"] for row in everyone if not (row["flops_per_second"] and row["flops_per_byte"])]
        note = left_out(unplaced, "with unknown costs or a dtype that it lacks")
        figures[name] = _under_roofs(points, peaks) | {"note": note, "sql": sql}
    note = "The best speed that each model could reach, under the roofs for each dtype."
    return Block("Roofline", next((figure["sql"] for figure in figures.values()), ""), note, figures)


def nodes_roofline(store: Store, model: str, device: str) -> Block:
    peaks, names = devices_of(store, device)[device], (sql_text(model), sql_text(device))
    rows = records(store, sql := _NODES.format(*names, _MAX_POINTS))
    (whole,) = records(store, _TIME.format(*names))
    lacking = f" {device} has no peak for {whole['missing_dtypes']}." if whole["missing_dtypes"] else ""
    if not rows:
        return Block("Roofline", sql, f"No node with arithmetic has a known time on {device}.{lacking}")
    points = {
        "type": "scatter", "mode": "markers", "hoverinfo": "text", "showlegend": False,
        "x": [row["flops_per_byte"] for row in rows],
        "y": [row["flops_per_second"] for row in rows],
        "meta": {"nodes": [row["node_id"] for row in rows]},
        "hovertext": [
            hover(row["name"], f"{row['node_count']} × {row['op']}: {time_text(row['total_us'])}, {row['bound']}-bound")
            for row in rows
        ],
        "marker": {
            "color": ACCENT, "opacity": 0.7,
            "size": [6 + 16 * math.sqrt(row["total_us"] / whole["time_us"]) for row in rows],
        },
    }  # fmt: skip
    note = f"At least {time_text(whole['time_us'])}, {whole['memory_us'] / whole['time_us']:.0%} of it bound by memory."
    note += (f" That leaves out {whole['untimed']:,} nodes of unknown time." if whole["untimed"] else "") + lacking
    if len(rows) == _MAX_POINTS:
        note += f" The {_MAX_POINTS} slowest points."
    used = [peak for peak in peaks if peak["dtype"] in {row["dtype"] for row in rows}]
    return Block("Roofline", sql, f"{note} A larger point takes longer.", {"": _under_roofs(points, used or peaks)})


def _under_roofs(points: dict[str, Any], peaks: list[Record]) -> Figure:
    bandwidth, roofs = peaks[0]["memory_bytes_per_second"], defaultdict(list)
    for peak in peaks:
        roofs[peak["peak_flops_per_second"]].append(peak["dtype"])
    intensities = points["x"] + [rate / bandwidth for rate in roofs]
    low, high = min(intensities) / 3, max(intensities) * 8
    lines = [
        {
            "type": "scatter", "mode": "lines+text", "hoverinfo": "skip", "showlegend": False,
            "x": [low, rate / bandwidth, high], "y": [low * bandwidth, rate, rate],
            "text": ["", "", hover(", ".join(dtypes))], "textposition": "top left", "textfont": {"size": 10},
            "line": {"color": "#8b95a1", "width": 1.3},
        }
        for rate, dtypes in roofs.items()
    ]  # fmt: skip
    across = log_axis("FLOPs per byte") | {"range": [math.log10(low), math.log10(high)]}
    return {"data": [*lines, points], "layout": {"xaxis": across, "yaxis": log_axis("FLOP/s")}}
