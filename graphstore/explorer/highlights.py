"""Which nodes the rows of a query are about, and of which model. Where that is in doubt, none is highlighted."""

import re
from typing import Any

from graphstore.db.spelling import sql_text
from graphstore.report.format import exact_text
from graphstore.report.selection import Record, records
from graphstore.store import Store

_Row = tuple[Any, ...]
_NODE_COLUMN = re.compile(r"(.*_)?node_ids?")
_STRING = re.compile(r"'((?:[^']|'')*)'")
# Each of these holds the rows of every model.
_ZOO_WIDE = "SELECT DISTINCT table_name AS name FROM duckdb_columns() WHERE column_name = 'model'"


def nodes_in(store: Store, sql: str, columns: list[str], variables: list[str], rows: list[_Row]) -> list[Record]:
    """For each row its `ids` and their `model`, which is None if unknown. Nothing if no column holds nodes."""
    # `other_node_id` beside `other_model` is another model's.
    places = [
        place
        for place, name in enumerate(columns)
        if name in variables
        or ((match := _NODE_COLUMN.fullmatch(name)) and not (match[1] and f"{match[1]}model" in columns))
    ]
    if not places:
        return []
    models = _models(store, sql, columns, rows)
    return [{"model": model, "ids": _ids([row[place] for place in places])} for row, model in zip(rows, models)]


def _ids(values: list[Any]) -> list[int]:
    flat = (member for value in values for member in (value if isinstance(value, list) else [value]))
    return [value for value in flat if type(value) is int and 0 <= value < 2**31]


def _models(store: Store, sql: str, columns: list[str], rows: list[_Row]) -> list[str | None]:
    for key in ("model", "model_id"):
        if places := [place for place, name in enumerate(columns) if name == key]:
            said = [{exact_text(row[place]) for place in places} for row in rows]
            texts = ", ".join(["NULL", *map(sql_text, set().union(*said))])
            found = records(store, f"SELECT {key}::VARCHAR AS key, model FROM models WHERE key IN ({texts})")
            names = {row["key"]: row["model"] for row in found}
            return [names.get(keys.pop()) if len(keys) == 1 else None for keys in said]
    return [_only_model(store, sql)] * len(rows)


def _only_model(store: Store, sql: str) -> str | None:
    """The one that the query names, if it keeps to that: `model <> 'a'` names one too."""
    texts = ", ".join(["NULL", *(sql_text(text.replace("''", "'")) for text in set(_STRING.findall(sql)))])
    named = [row["model"] for row in records(store, f"SELECT model FROM models WHERE model IN ({texts})")]
    if len(named) != 1:
        return None
    # The model's name becomes ?, and any other text goes.
    bare = _STRING.sub(lambda text: "?" if text[1].replace("''", "'") == named[0] else "''", sql).lower()
    zoo_wide = {row["name"] for row in records(store, _ZOO_WIDE)}
    tables = [name for name in re.findall(r'(?:\bfrom|\bjoin|,)[\s"]*(?:main\.)?(\w+)', bare) if name in zoo_wide]
    filters = re.findall(r"\bmodel\s*(?:=\s*\?|in\s*\(\s*\?\s*\))", bare)
    if not tables:
        return named[0] if filters or re.search(r"\w\(\s*(model\s*:=\s*)?\?", bare) else None
    is_widened = re.search(r"\bor\b|\bnot\s*\(?\s*(\w+\.)?model\b", bare)
    is_joined_by_model = re.search(r"\busing\s*\([^)]*\bmodel", bare)
    return named[0] if len(filters) >= (1 if is_joined_by_model else len(tables)) and not is_widened else None
