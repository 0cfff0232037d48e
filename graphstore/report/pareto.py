"""The trade-off between two totals or metrics, with each value marked as measured or predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from graphstore.db.calibrations import Run
from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError, did_you_mean, some_names
from graphstore.metrics import LATENCY, TOTALS
from graphstore.report.format import readable_text
from graphstore.report.measured import metric_names, metric_text, run_arguments
from graphstore.report.selection import Record, Selection, records
from graphstore.report.table import READABLE_FORMATS, Figure, write_paragraph, write_rows
from graphstore.store import Store

_NUMERIC_TOTALS = [name for name, total in TOTALS.items() if total.unit in ("count", "bytes", "number")]


@dataclass(frozen=True)
class Front:
    sql: str
    # The two totals or metrics, and for each whether more is better.
    names: tuple[str, str]
    is_gain: tuple[bool, bool]
    # Those of `pareto_front`.
    rows: list[Record]
    # The chosen models that lack one of the two values.
    missing: list[str]

    def text(self, row: Record, axis: str) -> str:
        name, value = self.names["xy".index(axis)], row[f"{axis}_value"]
        if row[f"{axis}_kind"] == "predicted":
            latency, low, high = (readable_text(name, time) for time in (value, row["low_ms"], row["high_ms"]))
            return f"~{latency} ({low} to {high})"
        return readable_text(name, int(value)) if row[f"{axis}_kind"] == "count" else metric_text(value)

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings and cells, for people."""
        runs = [str(Run(row["device"], row["runtime"], row["settings"])) for row in self.rows]
        columns: list[tuple[str, list[str]]] = [("model", [row["model"] for row in self.rows])]
        if len(set(runs)) > 1:
            columns.append(("run", runs))
        for axis, name in zip("xy", self.names):
            columns.append((name, [Figure(self.text(row, axis)) for row in self.rows]))
            if name == LATENCY:
                columns.append(("is", [row[f"{axis}_kind"] for row in self.rows]))
        columns.append(("front", ["yes" if row["is_on_front"] else "" for row in self.rows]))
        if any(row["note"] for row in self.rows):
            columns.append(("note", [row["note"] or "" for row in self.rows]))
        return [heading for heading, _ in columns], [list(cells) for cells in zip(*(cells for _, cells in columns))]

    def notes(self) -> list[str]:
        x, y = (f"{'more' if gain else 'less'} {name}" for name, gain in zip(self.names, self.is_gain))
        notes = [f"A model is on the front if no other is as good in both and better in one. Better is {x} and {y}."]
        if any(row["low_ms"] is not None for row in self.rows):
            notes.append(
                "A value with ~ is a prediction, with its 80% interval. Measure a model before you settle on it."
            )
        if self.missing:
            notes.append(f"Left out, with no {' or no '.join(self.names)}: {some_names(self.missing, 10)}.")
        return notes


def front_of(store: Store, selection: Selection, pareto: str | Sequence[str], run: Run) -> Front:
    axes = [name.strip() for name in (pareto.split(",") if isinstance(pareto, str) else pareto)]
    if len(axes) != 2:
        raise GraphstoreError("--pareto takes two totals or metrics, such as top1,latency_ms")
    x, y = names = [name.removeprefix("min:").removeprefix("max:") for name in axes]
    known = [*_NUMERIC_TOTALS, LATENCY, *metric_names(store)]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or " `graphstore measure import` stores metrics."
            raise GraphstoreError(f"{name!r} is no total and no metric.{hint}")
    chosen = [row["model"] for row in records(store, f"SELECT model FROM models{selection.where()} ORDER BY model")]
    among = f",\n  models := [{', '.join(map(sql_text, chosen))}]" if selection.where() else ""
    sql = f"FROM pareto_front({', '.join(map(sql_text, axes))}{run_arguments(run)}{among})"
    rows = records(store, sql)
    if not rows:
        step = "Give --device" if run.device is None else f"Measure them on {run} at those sizes, or calibrate it"
        advice = f" at its present sizes. {step}" if LATENCY in names else ""
        raise GraphstoreError(f"no chosen model has both {x} and {y}{advice}")
    (gains,) = records(store, f"SELECT _is_gain({sql_text(axes[0])}) AS x, _is_gain({sql_text(axes[1])}) AS y")
    placed = {row["model"] for row in rows}
    return Front(sql, (x, y), (gains["x"], gains["y"]), rows, [name for name in chosen if name not in placed])


def write_front(out: TextIO, front: Front, form: str) -> None:
    if form in READABLE_FORMATS:
        write_rows(out, *front.table(), form)
        for note in front.notes():
            write_paragraph(out, note, form)
        return
    x, y = front.names
    named = {"x_value": x, "x_kind": f"{x}_kind", "y_value": y, "y_kind": f"{y}_kind"}
    write_rows(out, [named.get(name, name) for name in front.rows[0]], (list(row.values()) for row in front.rows), form)
