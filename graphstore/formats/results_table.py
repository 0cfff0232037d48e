"""Reads a table of results from CSV, JSON or Parquet, as cells of text under their headings."""

import glob
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.errors import GraphstoreError, did_you_mean
from graphstore.formats.vllm_bench import bench_lines, is_bench_result
from graphstore.limits import MAX_RESULT_COLUMNS, MAX_RESULT_ROWS, MAX_RESULTS_BYTES

MODEL = "model"
_DELIMITERS = (",", ";", "\t", "|")
# A title and notes may stand above the headings.
_MAX_ROWS_ABOVE = 20
_MISSING = frozenset(["", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none"])
# For each decimal mark, the numbers that can be read with it.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{thousands} '’\u00a0\u202f]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d{1,3})?\s?%?",
        re.ASCII,
    )
    for mark, thousands in ((".", ","), (",", "."))
}


class Row(NamedTuple):
    # As a spreadsheet numbers it.
    number: int
    # Without those that are empty.
    cells: dict[str, str]


class ResultsTable(NamedTuple):
    path: Path
    columns: list[str]
    rows: list[Row]
    # The decimal mark, where the kind of file or the user settles it.
    decimal: str | None
    # Cells are parted by semicolons, as they are where a point marks thousands.
    has_semicolons: bool = False
    # Where the kind of file suggests one.
    default_runtime: str | None = None

    def error(self, row: Row, problem: str) -> GraphstoreError:
        return GraphstoreError(f"{self.path}, row {row.number}: {problem}. Nothing was imported")

    def is_numeric(self, column: str) -> bool:
        """Whether most of its cells are numbers."""
        cells = [row.cells[column] for row in self.rows if column in row.cells]
        return 2 * sum(bool(_marks_for(cell)) for cell in cells) > len(cells)

    def numbers(self, columns: Sequence[str]) -> list[dict[str, float]]:
        """For each row, the values that it has in these columns."""
        proven = {column: self._marks_proven_in(column) for column in columns}
        elsewhere = set().union(*proven.values())
        marks = {column: {self.decimal} if self.decimal else proven[column] or elsewhere for column in columns}
        return [{c: self._number(row, c, marks[c]) for c in columns if c in row.cells} for row in self.rows]

    def _marks_proven_in(self, column: str) -> set[str]:
        """12,5 can only have a decimal comma, while 1,250 may be either."""
        cells = {row.cells[column] for row in self.rows if column in row.cells}
        return {marks[0] for marks in map(_marks_for, cells) if len(marks) == 1}

    def _number(self, row: Row, column: str, proven: set[str]) -> float:
        cell = row.cells[column]
        values = {mark: _value(cell, mark) for mark in _marks_for(cell) if self.decimal in (None, mark)}
        if not values or not all(map(math.isfinite, values.values())):
            raise self.error(row, f"{column} is {cell!r}, which is no number. Correct it, or empty the cell")
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        if len(proven) == 1:
            return values[min(proven)]
        if not proven and "." in cell and not self.has_semicolons:
            return values["."]
        raise self.error(
            row,
            f"{column} is {cell!r}, which may be {values['.']:g} or {values[',']:g}. Give --decimal . or --decimal ,",
        )


def _marks_for(cell: str) -> list[str]:
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell.replace("−", "-"))]


def _value(cell: str, mark: str) -> float:
    return float(re.sub(rf"[^\d{mark}eE+-]", "", cell.replace("−", "-")).replace(mark, "."))


def heading_of(text: str) -> str:
    """`Latency (ms)` is latency_ms. A dimension's own name, such as x[0], keeps its brackets."""
    return re.sub(r"[\s()]+", "_", text.strip().lower()).strip("_")


def read_results(
    path: Path, renames: Mapping[str, str], decimal: str | None = None, model: str | None = None
) -> ResultsTable:
    """`renames` has our name for each of their headings, and `model` for the one in a server's benchmark."""
    renames = {heading_of(theirs): heading_of(ours) for theirs, ours in renames.items()}
    try:
        with open(path, "rb") as file, duckdb.connect(config=_CONFIG) as connection:
            if path.stat().st_size > MAX_RESULTS_BYTES:
                raise GraphstoreError(f"{path} is past the limit of {MAX_RESULTS_BYTES:,} bytes. Split it")
            start, pattern = file.read(4096), glob.escape(str(path.absolute()))
            if reader := _typed_reader(path, start):
                lines, first, decimal, delimiter = _typed_lines(connection, reader, pattern), 0, ".", None
            else:
                (lines, delimiter), first = _csv_lines(connection, pattern, renames), 1
    except OSError as error:
        raise GraphstoreError(f"cannot read {path}: {error.strerror}") from None
    except duckdb.Error as error:
        raise GraphstoreError(f"cannot read {path}: {_cause(error)}") from None
    if len(lines) > MAX_RESULT_ROWS + 1 or max(map(len, lines), default=0) > MAX_RESULT_COLUMNS:
        raise GraphstoreError(f"{path} is past the limit of {MAX_RESULT_ROWS:,} rows or {MAX_RESULT_COLUMNS} columns")
    is_benchmark = bool(lines) and is_bench_result(lines[0])
    if is_benchmark:
        lines, decimal = bench_lines(path, lines, model), "."
    elif model is not None:
        raise GraphstoreError(f"{path} is no result of `vllm bench serve`, so it takes no --model")
    table = ResultsTable(path, [], [], decimal, delimiter == ";", "vllm" if is_benchmark else None)
    return _filled(table, lines, first, renames)


_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "memory_limit": "2GB",
}


def _typed_reader(path: Path, start: bytes) -> str | None:
    """None for CSV."""
    if not start:
        raise GraphstoreError(f"{path} is empty. Export the results again")
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise GraphstoreError(f"{path} is a workbook. Save the sheet as CSV UTF-8")
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise GraphstoreError(f"{path} is UTF-16 text. Save it as UTF-8")
    if start.startswith(b"PAR1"):
        return "read_parquet($1, hive_partitioning = false)"
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return "read_json($1, sample_size = -1, hive_partitioning = false, maximum_depth = 2)" if is_json else None


def _typed_lines(connection: Connection, reader: str, pattern: str) -> list[list[str]]:
    headings, kinds, *_ = map(list, zip(*connection.execute(f"DESCRIBE FROM {reader}", [pattern]).fetchall()))
    if len(headings) > MAX_RESULT_COLUMNS:
        return [headings]
    # A key that is a number in one record and text in another comes as JSON, with its text in quotes.
    cells = (f"#{place} ->> '$'" if kind == "JSON" else f"#{place}::VARCHAR" for place, kind in enumerate(kinds, 1))
    query = f"SELECT {', '.join(cells)} FROM {reader} LIMIT {MAX_RESULT_ROWS + 1}"
    return [headings, *map(_texts, connection.execute(query, [pattern]).fetchall())]


def _csv_lines(connection: Connection, pattern: str, renames: Mapping[str, str]) -> tuple[list[list[str]], str]:
    """With the first delimiter that gives a row of headings. DuckDB's own guess fails below a title."""

    def read(delimiter: str, count: int, rows: int) -> list[list[str]]:
        columns = {f"c{place}": "VARCHAR" for place in range(count)}
        query = f"""
            FROM read_csv($1, delim = $2, quote = '"', escape = '"', header = false, auto_detect = false,
                          null_padding = true, strict_mode = false, parallel = false, hive_partitioning = false,
                          columns = {columns}) LIMIT {rows}"""
        return list(map(_texts, connection.execute(query, [pattern, delimiter]).fetchall()))

    tried: list[tuple[list[list[str]], str]] = []
    for delimiter in _DELIMITERS:
        try:
            top = read(delimiter, MAX_RESULT_COLUMNS + 1, _MAX_ROWS_ABOVE)
        except duckdb.InvalidInputException as error:
            # Quotes are well placed only for the right delimiter.
            if (delimiter == _DELIMITERS[-1] and not tried) or "unicode" in str(error).lower():
                raise
            continue
        if (place := _heading_place(top, renames)) is not None:
            # One more column shows a row with too many cells.
            return read(delimiter, len(top[place]) + 1, MAX_RESULT_ROWS + 2), delimiter
        tried.append((top, delimiter))
    return max(tried, key=lambda pair: max(map(len, pair[0]), default=0))


def _texts(cells: Iterable[str | None]) -> list[str]:
    """Without the empty ones at the end."""
    texts = [(cell or "").strip() for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _heading_place(lines: list[list[str]], renames: Mapping[str, str]) -> int | None:
    for place, line in enumerate(lines[:_MAX_ROWS_ABOVE]):
        if len(line) > 1 and any(renames.get(name, name) == MODEL for name in map(heading_of, line)):
            return place
    return None


def _filled(table: ResultsTable, lines: list[list[str]], first: int, renames: Mapping[str, str]) -> ResultsTable:
    """`first` is the number of the first line."""
    if (place := _heading_place(lines, renames)) is None:
        widest: list[str] = max(lines[:_MAX_ROWS_ABOVE], key=len, default=[])
        found = ", ".join(widest)[:200] or "nothing"
        raise GraphstoreError(
            f"{table.path} needs a column named model, and another of results. It has: {found}. "
            "Rename one with --column THEIRS=model"
        )
    theirs = list(map(heading_of, lines[place]))
    for name in renames.keys() - theirs:
        raise GraphstoreError(f"{table.path} has no column {name!r} to rename.{did_you_mean(name, theirs)}")
    headings = [renames.get(name, name) for name in theirs]
    for name in filter(None, headings):
        if name in table.columns:
            raise GraphstoreError(f"{table.path} has two columns named {name!r}. Rename one")
        table.columns.append(name)
    for number, line in enumerate(lines[place + 1 :], first + place + 1):
        row = Row(number, {name: cell for name, cell in zip(headings, line) if name and _is_given(name, cell)})
        if len(line) > len(headings):
            raise table.error(row, "it has more cells than there are headings. Put quotes around a cell with a comma")
        if row.cells and line != lines[place]:
            table.rows.append(row)
    return table


def _is_given(column: str, cell: str) -> bool:
    return bool(cell) if column == MODEL else cell.lower() not in _MISSING


def _cause(error: duckdb.Error) -> str:
    if "unicode" in str(error).lower():
        return "it is not UTF-8 text. Save it as UTF-8"
    return str(error).partition("\n")[0].removeprefix("Invalid Input Error: ")
