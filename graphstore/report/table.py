"""Rows as a table, CSV, JSON or Markdown, written as they arrive."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import chain, islice
from numbers import Number
from typing import Any, TextIO

from graphstore.errors import some_names
from graphstore.metrics import TOTALS, totals_of
from graphstore.report.format import AtLeast, exact_text, printable, readable_text, total_or_bound

FORMATS = ("table", "csv", "json", "markdown")
# The formats for people, in which numbers may be rounded.
READABLE_FORMATS = ("table", "markdown")

Row = Sequence[Any]
# Columns are sized by the first rows, so that a long result need not be held in memory.
_SAMPLE_ROWS = 1000
_WIDEST_PADDING = 80
_MAX_FOOTNOTES = 10
_FORMULA_STARTS = ("=", "+", "-", "@")
# An underscore inside a word means nothing to Markdown, and names are full of them.
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)")
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

HEADINGS = {name: total.label for name, total in TOTALS.items()} | {"standard_dims": "dims"}
LIST_COLUMNS = ("model", "params", "weight_bytes", "flops", "peak_activation_bytes", "standard_dims", "tags")
SWEEP_COLUMNS = ("model", "standard_dims", *(name for name in totals_of("run") if name != "memory_bytes"))


@Number.register
class Figure(str):
    """A number already written out, which a table should align to the right and never wrap."""

    __slots__ = ()


def write_rows(
    out: TextIO,
    columns: Sequence[str],
    rows: Iterable[Row],
    form: str = "table",
    *,
    readable: bool = False,
    headings: Mapping[str, str] | None = None,
) -> None:
    """`readable` rounds numbers and adds units, and `headings` renames columns; neither touches CSV or JSON."""
    if form == "json":
        return _write_json(out, columns, rows)
    if form == "csv":
        return _write_csv(out, columns, rows)

    def cells(row: Row) -> list[str]:
        texts = map(readable_text, columns, row) if readable else map(exact_text, row)
        return list(map(printable, texts))

    rows = iter(rows)
    sample = list(islice(rows, _SAMPLE_ROWS))
    numeric = [any(_is_number(row[position]) for row in sample) for position in range(len(columns))]
    titles = [printable((headings or {}).get(column, column)) for column in columns]
    first, rest = list(map(cells, sample)), map(cells, rows)
    if form == "markdown":
        return _write_markdown(out, titles, numeric, chain(first, rest))
    if out.isatty() and len(sample) < _SAMPLE_ROWS:
        from graphstore.report.terminal import write_fitted

        return write_fitted(out, titles, numeric, first)
    return _write_plain(out, titles, numeric, first, rest)


def write_heading(out: TextIO, title: str, form: str) -> None:
    out.write(f"\n### {title}\n\n" if form == "markdown" else f"\n{title}\n")


def write_more(out: TextIO, count: int, form: str, hint: str = "") -> None:
    """Under a table that leaves rows out."""
    if count:
        out.write(("\n" if form == "markdown" else "") + f"… and {count:,} more{hint}\n")


def write_paragraph(out: TextIO, text: str, form: str) -> None:
    text = markdown_text(text) if form == "markdown" else printable(text)
    if form == "table" and out.isatty():
        import shutil
        import textwrap

        text = textwrap.fill(text, shutil.get_terminal_size().columns, break_on_hyphens=False)
    out.write(f"\n{text}\n")


def marked_name(row: Mapping[str, Any]) -> str:
    """With a mark if the model's numbers rest on an assumption."""
    return row["model"] + (" *" if row["assumptions"] else "")


def assumption_notes(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The footnotes to `marked_name`: one for each sentence, with the models that it is about."""
    models: dict[str, dict[str, None]] = {}
    for row in rows:
        for sentence in row["assumptions"]:
            models.setdefault(sentence, {})[row["model"]] = None
    notes = [f"* Assumed for {some_names(list(names))}: {sentence}" for sentence, names in models.items()]
    if len(notes) > _MAX_FOOTNOTES:
        notes[_MAX_FOOTNOTES:] = [f"* And {len(notes) - _MAX_FOOTNOTES:,} more assumptions: graphstore show MODEL"]
    return notes


def markdown_text(text: str) -> str:
    return _MARKDOWN_MARKS.sub(r"\\\g<0>", printable(text))


def _is_number(value: Any) -> bool:
    return isinstance(value, Number | AtLeast) and not isinstance(value, bool)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _write_plain(
    out: TextIO, titles: list[str], numeric: list[bool], first: list[list[str]], rest: Iterable[list[str]]
) -> None:
    widths = [min(_WIDEST_PADDING, max(map(_width, column))) for column in zip(titles, *first)]
    pads: list[Callable[[str, int], str]] = [str.rjust if right else str.ljust for right in numeric]
    for row in chain([titles, ["-" * width for width in widths]], first, rest):
        padded = [pad(cell, width + len(cell) - _width(cell)) for pad, cell, width in zip(pads, row, widths)]
        out.write("  ".join(padded).rstrip() + "\n")


def _write_markdown(out: TextIO, titles: list[str], numeric: list[bool], rows: Iterable[list[str]]) -> None:
    def write(cells: Iterable[str]) -> None:
        out.write("| " + " | ".join(cells) + " |\n")

    write(map(markdown_text, titles))
    write("---:" if right else "---" for right in numeric)
    for row in rows:
        write(map(markdown_text, row))


def _csv_cell(value: Any) -> Any:
    if value is None or _is_number(value):
        return value
    text = printable(json_of(value) if isinstance(value, list | tuple | dict) else exact_text(value))
    # A spreadsheet would run it as a formula.
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def _write_csv(out: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    csv.writer(out, lineterminator="\n").writerows(map(_csv_cell, row) for row in chain([columns], rows))


def _plain_value(value: Any) -> Any:
    """JSON has no decimals, dates, blobs or infinities."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Decimal) and value == value.to_integral_value():
        return int(value)
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_plain_value, value))
    if isinstance(value, dict):
        return {exact_text(key): _plain_value(item) for key, item in value.items()}
    return exact_text(value)


def json_of(value: Any) -> str:
    text = json.dumps(_plain_value(value), ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _write_json(out: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> None:
    keys: list[str] = []
    for column in columns:
        while column in keys:  # a join may repeat a name, and an object would lose one
            column += "_1"
        keys.append(column)
    separator = "["
    for row in rows:
        out.write(f"{separator}\n  {json_of(dict(zip(keys, row)))}")
        separator = ","
    out.write("[]\n" if separator == "[" else "\n]\n")


def is_telling(column: str, row: Mapping[str, Any]) -> bool:
    """Whether a person wants to see this column of a model's summary."""
    return TOTALS[column].is_telling(row) if column in TOTALS else bool(row[column])


def write_summaries(
    out: TextIO, columns: Sequence[str], rows: Sequence[Mapping[str, Any]], shown: Sequence[str], form: str
) -> None:
    """People get the `shown` columns, with lower bounds for unknown totals. CSV and JSON get all, exactly."""
    if form not in READABLE_FORMATS:
        return write_rows(out, columns, ([row[name] for name in columns] for row in rows), form)
    shown = [name for name in shown if name == "model" or any(is_telling(name, row) for row in rows)]
    cells = ([marked_name(row) if name == "model" else total_or_bound(row, name) for name in shown] for row in rows)
    write_rows(out, shown, cells, form, readable=True, headings=HEADINGS)
    for note in assumption_notes(rows):
        write_paragraph(out, note, form)
    return None
