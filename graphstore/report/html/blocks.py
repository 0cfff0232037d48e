"""What the report and the explorer are made of: blocks that each hold a chart or a table, and the SQL behind it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphstore.errors import some_names
from graphstore.report.compare import HEADINGS
from graphstore.report.format import AtLeast, printable, readable_text, time_text, total_or_bound
from graphstore.report.selection import Record

# What Plotly takes, {"data": [...], "layout": {...}}, and what charts.js adds:
#   note, sql      those of this figure, where a block has several
#   rows           the model of each row of a bar chart or matrix, of which the first `max_rows` are drawn
#   partial        the models whose bars lack what is unknown
#   columns        the heading of each column of a matrix
#   a trace's meta the `models` or `nodes` of its points, or the `model` of a whole curve; `is_front` for a Pareto front
Figure = dict[str, Any]

ACCENT = "#4c82c3"


class Cell(NamedTuple):
    text: str
    is_number: bool = False
    # Exact, for sorting and for a tooltip.
    value: float | None = None
    link: str | None = None
    remark: str | None = None
    # `value` is a lower bound.
    is_bound: bool = False


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    # The node that each row is about, if any.
    node_ids: Sequence[int | None] = ()
    # Rows that stay last however the table is sorted: the remainder, the unknown and the total.
    footer: Sequence[Sequence[Cell]] = ()


@dataclass
class Block:
    title: str
    sql: str
    note: str = ""
    # With several, the reader picks one by its key.
    figures: dict[str, Figure] = field(default_factory=dict)
    table: Table | None = None
    is_wide: bool = False
    # What would make a reader take a part for the whole.
    warning: str = ""


def table_of(rows: Sequence[Record], columns: Mapping[str, str | None], node_column: str = "node_id") -> Table:
    """`columns` maps each to its heading, or to None for the usual one."""
    headings = [heading or HEADINGS.get(name, name) for name, heading in columns.items()]
    cells = [[cell_of(name, total_or_bound(row, name)) for name in columns] for row in rows]
    return Table(headings, cells, [row.get(node_column) for row in rows])


def text_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    return Table(headings, [list(map(Cell, row)) for row in rows])


def cell_of(column: str, value: Any) -> Cell:
    text = readable_text(column, value)
    if isinstance(value, AtLeast):
        return Cell(text, True, value.bound, is_bound=True)
    is_number = isinstance(value, int | float)
    return Cell(text, is_number or text == "unknown", value if is_number else None)


def time_cell(microseconds: float | None) -> Cell:
    return Cell("unknown", True) if microseconds is None else Cell(time_text(microseconds), True, microseconds)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def chart_text(text: str) -> str:
    """Plotly reads a subset of HTML in every label."""
    return printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def hover(*lines: str) -> str:
    return "<br>".join(map(chart_text, lines))


def log_axis(title: str) -> dict[str, Any]:
    return {"title": {"text": title}, "type": "log", "exponentformat": "SI extended"}


def left_out(names: list[str], why: str) -> str:
    return f" Not shown, {why}: {some_names(names)}." if names else ""


def model_points(
    rows: list[Record], x: list[Any], y: list[Any], details: list[list[str]], **marker: Any
) -> dict[str, Any]:
    return {
        "type": "scatter", "mode": "markers", "hoverinfo": "text", "showlegend": False,
        "x": list(map(float, x)),
        "y": list(map(float, y)),
        "meta": {"models": [row["model"] for row in rows]},
        "hovertext": [hover(row["model"], *lines) for row, lines in zip(rows, details)],
        "marker": {"color": ACCENT, **marker},
    }  # fmt: skip
