"""Values and names as SQL text."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from numbers import Integral
from typing import Any


def literal(text: str) -> str:
    """For the library's own text, in statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def values_query(rows: Sequence[Mapping[str, Any]]) -> str:
    """A subquery with no parameters, so that a view can hold it. A column's type follows from its values."""

    def spelled(value: Any) -> str:
        if value is None or isinstance(value, bool):
            return "NULL" if value is None else str(value)
        if isinstance(value, str):
            return literal(value)
        return f"'{value}'::{'HUGEINT' if isinstance(value, Integral) else 'DOUBLE'}"

    columns = list(rows[0])
    values = (", ".join(spelled(row[column]) for column in columns) for row in rows)
    return f"(FROM (VALUES ({'), ('.join(values)})) _given({', '.join(columns)}))"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def sql_text(text: str) -> str:
    """A string as SQL. What cannot be printed is spelled with chr(), so that the query survives being copied."""
    parts: list[str] = []
    for is_printable, run in groupby(text, str.isprintable):
        if is_printable:
            parts.append("'" + "".join(run).replace("'", "''") + "'")
        else:
            parts += (f"chr({ord(character)})" for character in run)
    return parts[0] if len(parts) == 1 else "(" + (" || ".join(parts) or "''") + ")"
