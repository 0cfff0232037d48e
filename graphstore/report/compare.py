"""Models' totals side by side, with ratios to a baseline and notes on what is not comparable. Also two models' diff."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from graphstore.db.calibrations import Run
from graphstore.diff import Diff
from graphstore.errors import some_names
from graphstore.metrics import TOTALS, totals_of
from graphstore.report import table
from graphstore.report.format import (
    bytes_text,
    count_text,
    dims_text,
    readable_text,
    shape_text,
    total_or_bound,
)
from graphstore.report.measured import add_metrics, metric_text
from graphstore.report.selection import Record, Selection, older_rules_notes, records
from graphstore.report.table import (
    READABLE_FORMATS,
    Figure,
    marked_name,
    write_heading,
    write_more,
    write_paragraph,
    write_rows,
)
from graphstore.store import Store

_COSTS = totals_of("weights", "run")
MEASURES = (*_COSTS, "flops_per_byte", "depth")
HEADINGS = table.HEADINGS | {"flops_per_byte": "FLOPs/byte"}

_SELECTED = (
    f"SELECT model, standard_dims, tags, {', '.join(_COSTS)}, flops / nullif(memory_bytes, 0) AS flops_per_byte, "
    f"depth, node_count, {', '.join(totals_of('bound', 'note'))}"
)
_QUERY = textwrap.fill(_SELECTED, 90, subsequent_indent=" " * 7) + "\nFROM model_summary{}\nORDER BY model"
# So few models, with names so short, read best as columns.
_MAX_COLUMNS = 4
_LONGEST_HEADING = 30
_MAX_SIZES = 4

OP_HEADINGS = {
    "op_type": "op", "added": "added", "removed": "removed", "changed": "changed",
    "before_flops": "FLOPs before", "after_flops": "FLOPs after",
}  # fmt: skip


@dataclass(frozen=True)
class Comparison:
    sql: str
    rows: list[Record]
    baseline: Record | None
    older_rules: list[str]
    # The columns of what was measured.
    metrics: list[str]

    def measures(self) -> list[str]:
        """Those worth showing to a person."""
        return [m for m in MEASURES if m not in TOTALS or any(map(TOTALS[m].is_telling, self.rows))] + self.metrics

    def ratio(self, row: Record, measure: str) -> float | None:
        """None unless both totals are known: a lower bound gives no ratio."""
        base = self.baseline and self.baseline[measure]
        return row[measure] / base if base and row[measure] is not None else None

    def differing_dims(self) -> dict[str, dict[int, list[str]]]:
        """For each dimension that has more than one size, the models at each size."""
        models: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for row in self.rows:
            for name, size in row["standard_dims"].items():
                models[name][size].append(row["model"])
        return {name: dict(sorted(sizes.items())) for name, sizes in models.items() if len(sizes) > 1}

    def notes(self) -> list[str]:
        """What a reader must know before comparing the numbers."""
        notes = list(self.older_rules)
        for name, sizes in self.differing_dims().items():
            groups = [f"{name}={size} ({some_names(models)})" for size, models in sizes.items()]
            more = f", and {len(groups) - _MAX_SIZES} more" if len(groups) > _MAX_SIZES else ""
            notes.append(
                f"Costed at different sizes: {', '.join(groups[:_MAX_SIZES])}{more}. "
                f"To compare like with like: graphstore cost --dim {name}=SIZE"
            )
        if partial := [row["model"] for row in self.rows if is_partly_unknown(row)]:
            notes.append(
                f"Partly unknown: {some_names(partial)}. A figure marked ≥ is a lower bound, and gives no ratio. "
                "For the reasons: graphstore show MODEL"
            )
        return notes + table.assumption_notes(self.rows)


def compare(store: Store, selection: Selection, run: Run | None = None) -> Comparison:
    sql = _QUERY.format(selection.where())
    rows = selection.ordered(records(store, sql))
    metrics = add_metrics(store, rows, run or Run(), selection.where())
    baseline = None if selection.baseline is None else rows[0]
    return Comparison(sql, rows, baseline, older_rules_notes(store, selection), metrics)


def is_partly_unknown(row: Record) -> bool:
    return bool(row["unknown_nodes"]) or row["footprint_bytes"] is None or row["memory_bytes"] is None


def ratio_text(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    # Two decimals would hide a small change behind 1.00.
    if ratio != 1 and f"{ratio:.2f}" == "1.00":
        return ">1.00x" if ratio > 1 else "<1.00x"
    return (f"{ratio:.0f}" if ratio >= 99.5 else f"{ratio:.2f}" if ratio >= 0.1 or not ratio else f"{ratio:.2g}") + "x"


def measure_text(row: Record, measure: str) -> str:
    value = row[measure]
    if measure not in MEASURES:
        return metric_text(value)
    if value is None:
        bound = total_or_bound(row, measure)
        return "unknown" if bound is None else readable_text(measure, bound)
    if measure == "depth":
        return str(value)
    # Chosen here because `readable_text` would match the column's name again for each of 100,000 cells.
    return bytes_text(value) if measure in TOTALS and TOTALS[measure].unit == "bytes" else count_text(value)


def write_comparison(out: TextIO, comparison: Comparison, form: str) -> None:
    if form not in READABLE_FORMATS:
        return _write_exact(out, comparison, form)
    rows = comparison.rows
    if len(rows) <= _MAX_COLUMNS and all(len(row["model"]) <= _LONGEST_HEADING for row in rows):
        _write_as_columns(out, comparison, form)
    else:
        _write_as_rows(out, comparison, form)
    for note in comparison.notes():
        write_paragraph(out, note, form)
    return None


def _write_exact(out: TextIO, comparison: Comparison, form: str) -> None:
    columns = list(comparison.rows[0])
    rows = comparison.rows
    if baseline := comparison.baseline:
        measures = [*MEASURES, *comparison.metrics]
        columns += ["baseline", *(f"{measure}_ratio" for measure in measures)]
        rows = [
            row | {"baseline": baseline["model"]} | {f"{m}_ratio": comparison.ratio(row, m) for m in measures}
            for row in rows
        ]
    write_rows(out, columns, ([row[column] for column in columns] for row in rows), form)


def _write_as_columns(out: TextIO, comparison: Comparison, form: str) -> None:
    dims = list(dict.fromkeys(name for row in comparison.rows for name in row["standard_dims"]))
    measures = comparison.measures()
    titles = ["model"]
    columns: list[Sequence[str]] = [[HEADINGS.get(measure, measure) for measure in measures] + dims]
    for row in comparison.rows:
        titles.append(marked_name(row))
        sizes = [Figure(row["standard_dims"].get(name, "-")) for name in dims]
        columns.append([Figure(measure_text(row, measure)) for measure in measures] + sizes)
        if comparison.baseline is not None and row is not comparison.baseline:
            titles.append("ratio")
            ratios = [Figure(ratio_text(comparison.ratio(row, measure))) for measure in measures]
            columns.append(ratios + [""] * len(dims))
    write_rows(out, titles, zip(*columns), form)
    if comparison.baseline is not None and len(comparison.rows) > 1:
        write_paragraph(out, f"Ratios are to {comparison.baseline['model']}.", form)


def _write_as_rows(out: TextIO, comparison: Comparison, form: str) -> None:
    measures = comparison.measures()
    totals = (
        [
            marked_name(row),
            *[Figure(measure_text(row, measure)) for measure in measures],
            dims_text(row["standard_dims"]),
        ]
        for row in comparison.rows
    )
    write_rows(out, ["model", *measures, "standard_dims"], totals, form, headings=HEADINGS)
    if comparison.baseline is not None:
        write_paragraph(out, f"Ratios to {comparison.baseline['model']}:", form)
        out.write("\n")
        ratios = (
            [row["model"], *[Figure(ratio_text(comparison.ratio(row, measure))) for measure in measures]]
            for row in comparison.rows[1:]
        )
        write_rows(out, ["model", *measures], ratios, form, headings=HEADINGS)


def total_cells(diff: Diff) -> list[list[str]]:
    """measure, before, after, ratio"""
    return [
        [HEADINGS.get(measure, measure.replace("_", " ")), *(Figure(readable_text(measure, v)) for v in (old, new))]
        + [Figure("" if old == new else ratio_text(ratio))]
        for measure, old, new, _, ratio in diff.totals
        if old != 0 or new != 0
    ]


def node_cells(diff: Diff, most: int | None) -> list[list[str]]:
    """change, node, op, detail"""
    cells = []
    for row in diff.nodes.to_dicts()[:most]:
        side = "before" if row["change"] == "removed" else "after"
        detail = row["detail"] or shape_text(row[f"{side}_output_shapes"])
        cells.append([row["change"], row[f"{side}_name"], row[f"{side}_op_type"], detail])
    return cells


def size_warning(diff: Diff) -> str | None:
    if not diff.dims_differ:
        return None
    before, after = (dims_text(dims) or "fixed sizes" for dims in (diff.before_dims, diff.after_dims))
    return f"They are costed at different sizes ({before}; {after}), so shapes and costs differ for that reason too."


def write_diff(out: TextIO, diff: Diff, form: str, most_nodes: int | None) -> None:
    if form == "json":
        parts = {"totals": diff.totals, "ops": diff.ops, "nodes": diff.nodes, "interface": diff.interface}
        row = [diff.before, diff.after, diff.before_dims, diff.after_dims, *(p.to_dicts() for p in parts.values())]
        return write_rows(out, ["before", "after", "before_dims", "after_dims", *parts], [row], form)
    if form == "csv":
        return write_rows(out, diff.nodes.columns, diff.nodes, form)
    write_rows(out, ["", diff.before, diff.after, "ratio"], total_cells(diff), form)
    if diff.interface:
        write_heading(out, "Inputs, outputs and opsets", form)
        ports = [[cell or "none" for cell in row] for row in diff.interface.rows[:most_nodes]]
        write_rows(out, ["", diff.before, diff.after], ports, form)
        write_more(out, len(diff.interface) - len(ports), form, "; --all shows them")
    if not diff.nodes:
        out.write("\nNo node is added, removed or changed.\n")
        return None
    write_heading(out, "Changes by op", form)
    ops = [[row[name] for name in OP_HEADINGS] for row in diff.ops.to_dicts()]
    write_rows(out, list(OP_HEADINGS), ops, form, readable=True, headings=OP_HEADINGS)
    write_heading(out, "Nodes", form)
    cells = node_cells(diff, most_nodes)
    write_rows(out, ["change", "node", "op", "detail"], cells, form)
    return write_more(out, len(diff.nodes) - len(cells), form, "; --all shows them")
