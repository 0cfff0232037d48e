"""The views and macros of queries/: their documentation, their installation in a database, and calls to them."""

import json
import re
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore import metrics
from graphstore.db import ownership
from graphstore.db.spelling import literal, quoted
from graphstore.errors import QueryError, did_you_mean
from graphstore.resources import data_dir
from graphstore.version import __version__

if TYPE_CHECKING:
    from graphstore.db.result import Result


SHIPPED_FILE = Path(__file__).with_name("devices.toml")
SHIPPED_CALIBRATIONS = Path(__file__).with_name("calibrations.csv")
_HEAD = re.compile(
    r"(?P<comment>(?:^--.*\n)*)^(?P<sql>CREATE OR REPLACE (?P<kind>VIEW|MACRO) (?P<name>\w+))", re.MULTILINE
)
# DuckDB gives a macro the tables of the caller's current database, wherever the macro itself is stored. So each
# public one holds its file's identity, and compares it with the current database's.
_OTHER_DATABASE = (
    "error('this macro belongs to another database than the current one, whose models it would read. Run USE first')"
)


@dataclass(frozen=True)
class Definition:
    """A statement of the library, with the comment above it:

        -- What it is for.
        -- @arg name: what it means
        -- @column name: what it holds
        -- @columns source: name name ...
        -- @example SELECT ...

    `@columns` repeats the comments of a table or an earlier definition: those named, or else all that are not yet
    described. A line that starts with no tag continues the one before. A leading underscore marks a private name.
    """

    name: str
    # VIEW, MACRO TABLE or MACRO, as COMMENT ON and DROP spell them.
    kind: str
    topic: str
    sql: str
    purpose: str
    arguments: dict[str, str]
    example: str
    # The tag and the text of each @column and @columns.
    column_tags: tuple[tuple[str, str], ...]

    @cached_property
    def columns(self) -> dict[str, str]:
        """The comment on each column."""
        columns: dict[str, str] = {}
        for tag, text in self.column_tags:
            name, _, rest = text.partition(": ")
            if tag == "column":
                columns[name] = rest
            else:
                known = definitions()[name].columns if name in definitions() else _tables()[name][1]
                columns |= {column: known[column] for column in rest.split() or known if column not in columns}
        return columns


@cache
def _tables() -> dict[str, tuple[str, dict[str, str]]]:
    """The comment on each table, and on each of its columns."""
    from graphstore.db.schema import metadata

    return {
        name: (str(table.comment), {column.name: str(column.comment) for column in table.columns})
        for name, table in metadata.tables.items()
    }


@cache
def _files() -> dict[str, str]:
    """In the order of installation, which the numbers in their names give."""
    return {path.stem: path.read_text("utf-8") for path in sorted(data_dir("queries").glob("*.sql"))}


@cache
def definitions() -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for stem, text in _files().items():
        heads = list(_HEAD.finditer(text))
        for head, end in zip(heads, [*(head.start() for head in heads[1:]), None]):
            found[head["name"]] = _parse(stem, head, text[head.start("sql") : end].rstrip().removesuffix(";"))
    return found


def _parse(stem: str, head: re.Match[str], sql: str) -> Definition:
    purpose, *tagged = " ".join(line[2:].strip() for line in head["comment"].splitlines()).split(" @")
    tags = [text.partition(" ")[::2] for text in tagged]
    is_table_macro = head["kind"] == "MACRO" and re.search(r"\) AS TABLE\b", sql)
    return Definition(
        name=head["name"],
        kind="MACRO TABLE" if is_table_macro else head["kind"],
        topic=stem.partition("_")[2],
        sql=sql,
        purpose=purpose,
        arguments=dict(text.partition(": ")[::2] for tag, text in tags if tag == "arg"),
        column_tags=tuple((tag, text) for tag, text in tags if tag in ("column", "columns")),
        example=next((text for tag, text in tags if tag == "example"), ""),
    )


@cache
def _edition() -> str:
    declarations = (Path(__file__).with_name("schema.py"), SHIPPED_FILE, SHIPPED_CALIBRATIONS)
    content = repr((_files(), metrics.TOTALS)).encode() + b"".join(path.read_bytes() for path in declarations)
    return f"{__version__}-{zlib.crc32(content):08x}"


def _setting(connection: Connection, key: str) -> str:
    found = connection.execute(f"SELECT value FROM _graphstore WHERE key = {literal(key)}").fetchall()
    return found[0][0] if found else ""


def column_types(connection: Connection) -> dict[str, dict[str, str]]:
    """For a writer: the type of each column of our tables, without those that the user has added."""
    return json.loads(_setting(connection, "columns"))


def is_installed(connection: Connection) -> bool:
    return _setting(connection, "library") == _edition()


def installed_names(connection: Connection) -> frozenset[str]:
    """The views and macros in the file that are ours."""
    recorded = frozenset(_setting(connection, "definitions").split())
    return recorded if "model_summary" in recorded else recorded | ownership.released("definitions")


def is_later(connection: Connection) -> bool:
    """Whether the file has the library of a later release, which is never overwritten."""
    return _release_of(_setting(connection, "library")) > _release_of(_edition())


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
    identity = _setting(connection, "identity")
    if is_copy or not identity:
        identity = uuid.uuid4().hex
    retired = installed_names(connection) - definitions().keys() if _setting(connection, "definitions") else set()
    found = ownership.objects(connection) if retired else []
    statements = [f"DROP {o.kind} {quoted(o.name)}" for o in found if o.schema == "main" and o.name in retired]
    statements.append(f"CREATE OR REPLACE MACRO _identity() AS {literal(identity)}")
    statements += [_guarded(definition, identity) for definition in definitions().values()]

    ours = dict(_comments()) | {ownership.comment_target("TABLE", "_graphstore"): identity}
    earlier = ownership.released("comments").union(_setting(connection, "comments").split())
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
    for name, (comment, columns) in _tables().items():
        yield ownership.comment_target("TABLE", name), comment
        yield from ((ownership.comment_target("COLUMN", name, column), text) for column, text in columns.items())
    for definition in definitions().values():
        yield ownership.comment_target(definition.kind, definition.name), definition.purpose
        if definition.kind == "VIEW":
            for column, text in definition.columns.items():
                yield ownership.comment_target("COLUMN", definition.name, column), text


def public_definitions() -> dict[str, Definition]:
    return {name: definition for name, definition in definitions().items() if not name.startswith("_")}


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
        (name, "table", comment, columns) for name, (comment, columns) in _tables().items()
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


def find_definition(name: str) -> Definition:
    known = public_definitions()
    if name not in known:
        hint = did_you_mean(name, known) or " `graphstore query` lists them."
        raise QueryError(f"there is no query named {name!r}.{hint}")
    return known[name]


def signature(definition: Definition) -> str:
    """As it is called: `hotspots(model, top := 10)`, or a view's bare name."""
    match = re.search(r"MACRO (\w+\(.*?\)) AS\b", definition.sql)
    return match[1] if match else definition.name


def bind_arguments(definition: Definition, arguments: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    usage = signature(definition)
    given = dict(zip(definition.arguments, arguments))
    if len(arguments) > len(given):
        raise QueryError(f"too many arguments for {usage}")
    for name in named:
        if name not in definition.arguments or name in given:
            raise QueryError(f"{usage} {'is given twice' if name in given else 'has no'} argument {name!r}")
    given |= named
    if missing := [name for name in definition.arguments if name not in given and f"{name} :=" not in usage]:
        raise QueryError(f"{usage} needs {' and '.join(missing)}. For example: {definition.example}")
    return given


def library_call(definition: Definition, arguments: Mapping[str, Any]) -> tuple[str, list[Any]]:
    if definition.kind == "VIEW":
        return f"FROM {definition.name}", []
    call = f"{definition.name}({', '.join(f'{name} := ${place}' for place, name in enumerate(arguments, 1))})"
    statement = f"FROM {call}" if definition.kind == "MACRO TABLE" else f"SELECT {call} AS {definition.name}"
    return statement, [list(value) if isinstance(value, tuple | set) else value for value in arguments.values()]


def sql_text(text: str) -> str:
    """A string as SQL. What cannot be printed is spelled with chr(), so that the query survives being copied."""
    parts: list[str] = []
    for is_printable, run in groupby(text, str.isprintable):
        if is_printable:
            parts.append("'" + "".join(run).replace("'", "''") + "'")
        else:
            parts += (f"chr({ord(character)})" for character in run)
    return parts[0] if len(parts) == 1 else "(" + (" || ".join(parts) or "''") + ")"
