"""The chart and the table of a Pareto front."""

from typing import Any

from graphstore.db.calibrations import Run
from graphstore.metrics import LATENCY, TOTALS
from graphstore.report.html.blocks import ACCENT, Block, chart_text, log_axis, model_points, text_table
from graphstore.report.pareto import Front
from graphstore.report.selection import Record

_BEATEN = "#9aa3ad"
_MAX_TABLE_ROWS = 200


def front_blocks(front: Front) -> list[Block]:
    headings, cells = front.table()
    cut = f"Only the first {_MAX_TABLE_ROWS} of {len(cells):,}." if len(cells) > _MAX_TABLE_ROWS else ""
    table = text_table(headings, cells[:_MAX_TABLE_ROWS])
    return [front_chart(front), Block("The front, then the rest", "", table=table, is_wide=True, warning=cut)]


def front_chart(front: Front) -> Block:
    # The cost reads best along the bottom.
    across, up = "yx" if front.is_gain == (True, False) else "xy"
    names = dict(zip("xy", front.names))
    best = sorted((row for row in front.rows if row["is_on_front"]), key=lambda row: row[f"{across}_value"])
    line = {
        "type": "scatter", "mode": "lines", "hoverinfo": "skip", "showlegend": False,
        "x": [row[f"{across}_value"] for row in best],
        "y": [row[f"{up}_value"] for row in best],
        "line": {"color": ACCENT, "width": 1, "shape": "hv"},
    }  # fmt: skip
    groups = [
        [row for row in front.rows if row["is_on_front"] == is_on_front and (row["low_ms"] is not None) == is_predicted]
        for is_on_front in (False, True)
        for is_predicted in (False, True)
    ]
    traces = [_points(front, rows, across, up) for rows in groups if rows]
    layout = {"xaxis": _axis(front, across), "yaxis": _axis(front, up)}
    note = " ".join(front.notes())
    if any(groups[1::2]):
        note += " Hollow points are predicted."
    figure = {"data": [line, *traces], "layout": layout}
    return Block(f"{names[up]} against {names[across]}", front.sql, note, {"": figure}, is_wide=True)


def _axis(front: Front, axis: str) -> dict[str, Any]:
    name = front.names["xy".index(axis)]
    is_log = (name == LATENCY or name in TOTALS) and all(row[f"{axis}_value"] > 0 for row in front.rows)
    return log_axis(name) if is_log else {"title": {"text": chart_text(name)}}


def _points(front: Front, rows: list[Record], across: str, up: str) -> dict[str, Any]:
    """`rows` are all on the front or all beaten, and all predicted or none."""
    details = [
        [f"{name}: {front.text(row, axis)} ({row[f'{axis}_kind']})" for axis, name in zip("xy", front.names)]
        + [str(Run(row["device"], row["runtime"], row["settings"]))]
        for row in rows
    ]
    is_predicted, color = rows[0]["low_ms"] is not None, ACCENT if rows[0]["is_on_front"] else _BEATEN
    x, y = ([row[f"{axis}_value"] for row in rows] for axis in (across, up))
    trace = model_points(rows, x, y, details, color=color, symbol="circle-open" if is_predicted else "circle", size=8)
    for axis, bar in ((across, "error_x"), (up, "error_y")):
        if rows[0][f"{axis}_kind"] == "predicted":
            above = [row["high_ms"] - row[f"{axis}_value"] for row in rows]
            below = [row[f"{axis}_value"] - row["low_ms"] for row in rows]
            trace[bar] = {"array": above, "arrayminus": below, "color": color, "thickness": 1, "width": 0}
    trace["meta"]["is_front"] = rows[0]["is_on_front"]
    return trace
