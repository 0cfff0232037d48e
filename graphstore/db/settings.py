"""Table `_graphstore`: what a file records of the library that is installed in it."""

import json

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.spelling import literal


def setting(connection: Connection, key: str) -> str:
    found = connection.execute(f"SELECT value FROM _graphstore WHERE key = {literal(key)}").fetchall()
    return found[0][0] if found else ""


def column_types(connection: Connection) -> dict[str, dict[str, str]]:
    """For a writer: the type of each column of our tables, without those that the user has added."""
    return json.loads(setting(connection, "columns"))
