"""The console's answers: the rows of SQL or of a pattern, the same as CSV, and what there is to query."""

import io
import re
import time
from functools import cache
from itertools import groupby, islice
from numbers import Number
from typing import Any

import duckdb

from graphstore.db import patterns
from graphstore.db.catalog import EVERY_MODEL
from graphstore.db.definitions import public_definitions, signature
from graphstore.db.library import describe_schema
from graphstore.db.spelling import sql_text
from graphstore.db.statement import query_errors
from graphstore.errors import QueryError
from graphstore.explorer.reader import Reader
from graphstore.explorer.state import State
from graphstore.report.format import exact_text
from graphstore.report.selection import Record, records
from graphstore.report.table import write_rows

_MAX_SHOWN_ROWS = 1000
_LONGEST_CELL = 20_000
_NODE_COLUMN = re.compile(r"(.*_)?node_ids?")
_STRING = re.compile(r"'((?:[^']|'')*)'")
# {model} stands for one that is in the database.
_EXAMPLES = (
    ("Largest models", "sql", "SELECT model, params, flops FROM model_summary ORDER BY params DESC LIMIT 20"),
    ("FLOPs by operator", "sql", "SELECT op, flops, memory_bytes FROM cost_by_op({model})"),
    ("Costliest nodes", "sql", "FROM hotspots({model}, 20)"),
    ("Memory over time", "sql", "SELECT step, live_bytes, node_id FROM live_bytes({model})"),
    ("Fusion candidates", "sql", "FROM fusion_candidates({model})"),
    ("Any node, then an activation", "pattern", "(x)->(a:activation)"),
    ("Residual connections", "pattern", "(x)->(s:Add), (x)-[*2..8]->(s)"),
)


def _prepared(store: Reader, state: State) -> tuple[Reader, str, list[str]]:
    """Where to run it, the SQL, and the variables of a pattern."""
    text, model = state.text("text"), state.text("model")
    store = store.at(model, state.dims())
    if state.choice("language", ("sql", "pattern"), "sql") == "sql":
        sql, variables = text, []
    else:
        sql = store.match_sql(text, model or EVERY_MODEL, where=state.text("where") or None)
        variables = list(patterns.parse(text).labels)
    if state.dims():
        _refuse_transactions(sql)
    return store, sql, variables


def _refuse_transactions(sql: str) -> None:
    """A copy in memory is read-only through the transaction that it is read in, which COMMIT would end."""
    with duckdb.connect() as parser, query_errors(parser):
        if any(statement.type == duckdb.StatementType.TRANSACTION for statement in parser.extract_statements(sql)):
            raise QueryError("the explorer is read-only, and has no use for BEGIN, COMMIT or ROLLBACK")


def rows(file: Reader, state: State) -> Record:
    store, sql, variables = _prepared(file, state)
    most, began = min(_MAX_SHOWN_ROWS, file.source.max_rows), time.perf_counter()
    with store.stream(sql) as result:
        columns, found = result.columns, list(islice(result.rows, most + 1))
    seconds, shown = time.perf_counter() - began, found[:most]
    node_places = [place for place, name in enumerate(columns) if name in variables or _NODE_COLUMN.fullmatch(name)]
    models = _models(store, sql, columns, shown) if node_places else []
    return {
        "sql": sql,
        "seconds": seconds,
        "is_cut": len(found) > most,
        "max_rows": file.source.max_rows,
        "columns": columns,
        "is_number": [any(_is_number(row[place]) for row in shown) for place in range(len(columns))],
        "rows": [list(map(_cell, row)) for row in shown],
        "nodes": [
            {"model": model, "ids": _ids([row[place] for place in node_places])} for row, model in zip(shown, models)
        ],
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _cell(value: Any) -> str | None:
    """As text, so that counts stay exact in JavaScript."""
    text = exact_text(value)
    return None if value is None else text[:_LONGEST_CELL] + ("…" if len(text) > _LONGEST_CELL else "")


def _ids(values: list[Any]) -> list[int]:
    flat = (member for value in values for member in (value if isinstance(value, list) else [value]))
    return [value for value in flat if type(value) is int and 0 <= value < 2**31]


def _models(store: Reader, sql: str, columns: list[str], shown: list[tuple[Any, ...]]) -> list[str]:
    """Whose nodes each row has: its `model`, or else the one model that the SQL names."""
    if "model" in columns:
        return [exact_text(row[columns.index("model")]) for row in shown]
    texts = ", ".join(["NULL", *(sql_text(text.replace("''", "'")) for text in set(_STRING.findall(sql)))])
    named = records(store, f"SELECT model FROM models WHERE model IN ({texts})")
    return [named[0]["model"]] * len(shown) if len(named) == 1 else []


def csv(file: Reader, state: State) -> str:
    """All the rows, or an error: a file that was cut short would pass for the whole."""
    store, sql, _ = _prepared(file, state)
    with store.stream(sql, max_rows=file.source.max_rows) as result:
        write_rows(out := io.StringIO(), result.columns, result.rows, "csv")
    return out.getvalue()


@cache
def _entries() -> list[Record]:
    known, entries = public_definitions(), []
    for (name, kind, purpose), columns in groupby(describe_schema(), lambda row: row[:3]):
        entry = {"name": name, "kind": kind, "purpose": purpose, "example": f"FROM {name} LIMIT 100"}
        if definition := known.get(name):
            entry |= {"name": signature(definition), "purpose": definition.purpose, "example": definition.example}
        entries.append(entry | {"columns": [row[3:] for row in columns if row[3]]})
    return entries


def reference(store: Reader, state: State) -> Record:
    """The library's examples name the demo's models, so one that is here takes their place."""
    query = "SELECT model FROM model_summary ORDER BY model <> 'resnet50', flops IS NULL, model LIMIT 1"
    found = records(store, query) if store.path.exists() else []
    model = sql_text(state.text("model") or (found[0]["model"] if found else "resnet50"))

    def adapted(example: str) -> str:
        return re.sub(r"'resnet50'|'bert_base'|'mobilenet_v2'|\{model\}", lambda _: model, example)

    return {
        "examples": [{"title": title, "language": kind, "text": adapted(text)} for title, kind, text in _EXAMPLES],
        "entries": [entry | {"example": adapted(entry["example"])} for entry in _entries()],
    }
