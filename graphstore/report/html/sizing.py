"""The page of `size`: speed for each user against throughput for each card."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import plotly.io
from markupsafe import Markup

from graphstore.report.format import printable
from graphstore.report.html.blocks import chart_text, hover
from graphstore.report.output import replacing
from graphstore.report.selection import Record
from graphstore.store import Store

_COLORS = ("#2a63ad", "#d9730d", "#2f9e6e", "#a548b5", "#c2405a", "#7a6a35", "#1598ad", "#5b6776")
_PAGE = Markup("""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>
<body style="max-width: 1100px; margin: 24px auto; padding: 0 16px; font: 14px/1.45 system-ui, sans-serif">
<h1 style="font-size: 22px">{title}</h1>
<p>Each point is a precision and a layout, labelled with its cards. A filled one meets the targets. A line is
the best that a device gives with any layout and number of users. Times are predicted,
and four real ones in five lie in the range that a point shows when you point at it.{left_out}</p>
{chart}
</body></html>
""")


def write_sizing(store: Store, target: Path, rows: Sequence[Record], users: int, next_token_ms: float | None) -> None:
    """`rows` are those of `Store.size(every=True)`."""
    running = [row for row in rows if not (row["shortfall"] or "").startswith("memory")]
    devices = list(dict.fromkeys(row["device"] for row in running))
    traces = []
    for device, color in zip(devices, cycle(_COLORS)):
        own = [row for row in running if row["device"] == device]
        traces += [_front(own, color), _points(own, color)]
    layout: dict[str, Any] = {
        "xaxis": {"title": {"text": "tokens a second for each user"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": "tokens a second for each card"}, "rangemode": "tozero"},
        "height": 620, "margin": {"t": 20}, "showlegend": True,
    }  # fmt: skip
    if next_token_ms:
        speed, line = 1000 / next_token_ms, {"dash": "dot", "color": "#5b6776", "width": 1}
        label = {"text": "target", "textposition": "end", "textangle": 0, "xanchor": "left"}
        layout["shapes"] = [
            {"type": "line", "x0": speed, "x1": speed, "yref": "paper", "y0": 0, "y1": 1, "line": line, "label": label}
        ]
    figure = {"data": traces, "layout": layout}
    chart = plotly.io.to_html(figure, full_html=False, div_id="chart", validate=False, config={"displaylogo": False})
    too_large = len(rows) - len(running)
    page = _PAGE.format(
        title=f"Serving {printable(rows[0]['model'])} to {users:,} at once",
        left_out=f" Layouts that do not fit in memory are left out: {too_large}." if too_large else "",
        chart=Markup(chart),
    )
    with replacing(target, store) as file:
        file.write(page.encode())


def _front(rows: list[Record], color: str) -> dict[str, Any]:
    """Of one device: the settings that no other beats in both rates."""
    settings = [
        (point["tokens_per_second_per_user"], point["tokens_per_second_per_card"], point["batch"], row["derive_flags"])
        for row in rows
        for point in [row, *row["curve"]]
    ]
    front: list[tuple[Any, ...]] = []
    for setting in sorted(settings, reverse=True):
        if not front or setting[1] > front[-1][1]:
            front.append(setting)
    x, y, batches, flags = zip(*front)
    return {
        "type": "scatter", "mode": "lines", "x": x, "y": y, "line": {"color": color, "width": 1.5},
        "legendgroup": color, "showlegend": False, "hoverinfo": "text",
        "hovertext": [hover(f"users of each replica: {batch}", text) for batch, text in zip(batches, flags)],
    }  # fmt: skip


def _points(rows: list[Record], color: str) -> dict[str, Any]:
    """Of one device."""
    symbols = ["circle" if row["meets_targets"] else "circle-open" for row in rows]
    return {
        "type": "scatter", "mode": "markers+text", "name": chart_text(rows[0]["device"]),
        "legendgroup": color,
        "x": [row["tokens_per_second_per_user"] for row in rows],
        "y": [row["tokens_per_second_per_card"] for row in rows],
        "text": [str(row["cards"]) for row in rows], "textposition": "top center",
        "textfont": {"color": color, "size": 10}, "marker": {"color": color, "size": 9, "symbol": symbols},
        "hovertext": list(map(_details, rows)), "hoverinfo": "text",
    }  # fmt: skip


def _details(row: Record) -> str:
    times = [
        "{} token: {:,.1f} ms ({:,.1f} to {:,.1f})".format(name, *(row[f"{name}_token{end}_ms"] for end in ends))
        for name in ("first", "next")
        for ends in [("", "_low", "_high")]
    ]
    price = [] if row["price"] is None else [f"price: {row['price']:g}"]
    cards = f"{row['cards']} x {row['device']}, replicas: {row['replicas']}"
    return hover(cards, row["derive_flags"], *times, *price, row["shortfall"] or "meets the targets")
