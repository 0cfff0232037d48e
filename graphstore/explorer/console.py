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
from graphstore.explorer.highlights import nodes_in
from graphstore.explorer.reader import Reader
from graphstore.explorer.state import State
from graphstore.report.format import exact_text
from graphstore.report.selection import Record, records
from graphstore.report.table import write_rows

_MAX_SHOWN_ROWS = 1000
_LONGEST_CELL = 20_000
_CHANGED = "the database has changed since these rows were shown. Run the query again, then download it"
_ANSWERING = ("SELECT", "EXPLAIN", "PRAGMA", "CALL", "MULTI", "EXECUTE")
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
    _require_query(sql)
    return store, sql, variables


def _require_query(sql: str) -> None:
    with duckdb.connect() as parser, query_errors(parser):
        kinds = [statement.type.name for statement in parser.extract_statements(sql)]
    # A copy in memory is read-only through the transaction that it is read in, which COMMIT would end.
    if "TRANSACTION" in kinds:
        raise QueryError("the explorer is read-only, and has no use for BEGIN, COMMIT or ROLLBACK")
    if kinds and kinds[-1] not in _ANSWERING:
        raise QueryError(
            "the explorer is read-only, and keeps nothing from one run to the next, not even a temporary table. "
            "Use WITH, or end with the query that needs it"
        )


def rows(file: Reader, state: State) -> Record:
    most = min(_MAX_SHOWN_ROWS, file.source.max_rows)
    with file.snapshot():
        store, sql, variables = _prepared(file, state)
        version, began = file.source.version(), time.perf_counter()
        with store.stream(sql) as result:
            columns, found = result.columns, list(islice(result.rows, most + 1))
        seconds, shown = time.perf_counter() - began, found[:most]
        nodes = nodes_in(store, sql, columns, variables, shown)
    return {
        "sql": sql,
        "version": version,
        "seconds": seconds,
        "is_cut": len(found) > most,
        "columns": columns,
        "is_number": [any(_is_number(row[place]) for row in shown) for place in range(len(columns))],
        "rows": [list(map(_cell, row)) for row in shown],
        "nodes": nodes,
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _cell(value: Any) -> str | None:
    """As text, so that counts stay exact in JavaScript."""
    text = exact_text(value)
    return None if value is None else text[:_LONGEST_CELL] + ("…" if len(text) > _LONGEST_CELL else "")


def csv(file: Reader, state: State) -> str:
    """All the rows, or an error: a file that was cut short would pass for the whole."""
    with file.snapshot():
        if state.text("version") not in ("", file.source.version()):
            raise QueryError(_CHANGED)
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
        "first_steps": [] if found else store.source.first_steps(),
        "examples": [{"title": title, "language": kind, "text": adapted(text)} for title, kind, text in _EXAMPLES],
        "entries": [entry | {"example": adapted(entry["example"])} for entry in _entries()],
    }
