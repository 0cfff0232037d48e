"""Installs the views and macros of queries/ in a database, with the shipped rows and every comment."""

import json
import re
import uuid
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore import metrics
from graphstore.db import SHIPPED_CALIBRATIONS, SHIPPED_DEVICES, ownership
from graphstore.db.definitions import Definition, definitions, query_files, table_comments
from graphstore.db.settings import setting
from graphstore.db.spelling import literal, quoted
from graphstore.version import __version__

if TYPE_CHECKING:
    from graphstore.db.result import Result


# DuckDB gives a macro the tables of the caller's current database, wherever the macro itself is stored. So each
# public one holds its file's identity, and compares it with the current database's.
_OTHER_DATABASE = (
    "error('this macro belongs to another database than the current one, whose models it would read. Run USE first')"
)


@cache
def _edition() -> str:
    declarations = (Path(__file__).with_name("schema.py"), SHIPPED_DEVICES, SHIPPED_CALIBRATIONS)
    content = repr((query_files(), metrics.TOTALS)).encode() + b"".join(path.read_bytes() for path in declarations)
    return f"{__version__}-{zlib.crc32(content):08x}"


def is_installed(connection: Connection) -> bool:
    return setting(connection, "library") == _edition()


def installed_names(connection: Connection) -> frozenset[str]:
    """The views and macros in the file that are ours."""
    recorded = frozenset(setting(connection, "definitions").split())
    return recorded if "model_summary" in recorded else recorded | ownership.released("definitions")


def is_later(connection: Connection) -> bool:
    """Whether the file has the library of a later release, which is never overwritten."""
    return _release_of(setting(connection, "library")) > _release_of(_edition())


def _release_of(edition: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", edition.partition("-")[0])[:3]]


def install(connection: Connection, is_copy: bool = False) -> None:
    """With every comment, and in place of the earlier library. The user's own views, macros and comments stay."""
    from graphstore.db import calibrations, schema
    from graphstore.db.devices import install_shipped

    types = schema.column_types()
    with ownership.keeping_columns(connection, {"devices": types["devices"]}, "is_shipped"):
        install_shipped(connection)
    calibrations.install_shipped(connection)
    identity = setting(connection, "identity")
    if is_copy or not identity:
        identity = uuid.uuid4().hex
    retired = installed_names(connection) - definitions().keys() if setting(connection, "definitions") else set()
    found = ownership.objects(connection) if retired else []
    statements = [f"DROP {o.kind} {quoted(o.name)}" for o in found if o.schema == "main" and o.name in retired]
    statements.append(f"CREATE OR REPLACE MACRO _identity() AS {literal(identity)}")
    statements += [_guarded(definition, identity) for definition in definitions().values()]

    ours = dict(_comments()) | {ownership.comment_target("TABLE", "_graphstore"): identity}
    earlier = ownership.released("comments").union(setting(connection, "comments").split())
    theirs = ownership.users_comments(connection, earlier)
    statements += [f"COMMENT ON {target} IS {literal(theirs.get(target, text))}" for target, text in ours.items()]

    settings = {
        "library": _edition(),
        "identity": identity,
        "definitions": " ".join(definitions()),
        "columns": json.dumps(types),
        "comments": " ".join(map(ownership.checksum, ours.values())),
    }
    rows = ", ".join(f"({literal(key)}, {literal(value)})" for key, value in settings.items())
    statements.append(f"DELETE FROM _graphstore WHERE key IN {tuple(settings)}")
    connection.execute("\n;".join([*statements, f"INSERT INTO _graphstore VALUES {rows}"]))


def _guarded(definition: Definition, identity: str) -> str:
    """`query_table` makes the test once, as the query is bound, so also where there would be no rows."""
    if definition.kind == "VIEW" or definition.name.startswith("_") or "FROM" not in definition.sql:
        return definition.sql
    is_own = f"_identity() = {literal(identity)}"
    if definition.kind == "MACRO":
        head, words, body = definition.sql.partition(") AS")
        return f"{head}{words} CASE WHEN {is_own} THEN ({body}\n) ELSE {_OTHER_DATABASE} END"
    head, words, body = definition.sql.partition(") AS TABLE")
    table = f"if({is_own}, '_own', {_OTHER_DATABASE})"
    return f"{head}{words} WITH _own AS NOT MATERIALIZED ({body}\n) FROM query_table({table})"


def install_temporarily(connection: Connection, taken: Collection[str] = ()) -> None:
    """For this connection alone. The user's objects of the names in `taken` stay in sight, at the price of ours."""
    statements = [
        definition.sql.replace("CREATE OR REPLACE", "CREATE OR REPLACE TEMP", 1)
        for definition in definitions().values()
        if definition.name not in taken
    ]
    if not taken:
        connection.execute("\n;".join(statements))
        return
    for statement in statements:
        with suppress(duckdb.BinderException, duckdb.CatalogException):
            connection.execute(statement)


def _comments() -> Iterator[tuple[str, str]]:
    """What each is on, and its text."""
    for name, (comment, columns) in table_comments().items():
        yield ownership.comment_target("TABLE", name), comment
        yield from ((ownership.comment_target("COLUMN", name, column), text) for column, text in columns.items())
    for definition in definitions().values():
        yield ownership.comment_target(definition.kind, definition.name), definition.purpose
        if definition.kind == "VIEW":
            for column, text in definition.columns.items():
                yield ownership.comment_target("COLUMN", definition.name, column), text


def describe_schema() -> "Result":
    """A row for each column; a macro's arguments are in its purpose."""
    from graphstore.db.result import TEXT, result_of
    from graphstore.db.schema import creation_sql

    with duckdb.connect() as connection:
        connection.execute(creation_sql())
        install(connection)
        query = "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE NOT internal"
        types = {(name, column): kind for name, column, kind in connection.execute(query).fetchall()}

    described: list[tuple[str, str, str, dict[Any, Any]]] = [
        (name, "table", comment, columns) for name, (comment, columns) in table_comments().items()
    ]
    for item in definitions().values():
        is_view = item.kind == "VIEW"
        purpose = item.purpose if is_view else f"{item.name}({', '.join(item.arguments)}): {item.purpose}"
        described.append((item.name, "view" if is_view else "macro", purpose, item.columns))
    rows = [
        (name, kind, purpose, column, types.get((name, column)), comment)
        for name, kind, purpose, columns in described
        if not name.startswith("_")
        for column, comment in list(columns.items()) or [(None, None)]
    ]
    return result_of(rows, name=TEXT, kind=TEXT, purpose=TEXT, column=TEXT, type=TEXT, comment=TEXT)
