"""The views and macros of queries/: their documentation, their installation in a database, and calls to them."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore import metrics
from graphstore.errors import QueryError, did_you_mean
from graphstore.resources import data_dir
from graphstore.version import __version__

if TYPE_CHECKING:
    from graphstore.db.result import Result


SHIPPED_FILE = Path(__file__).with_name("devices.toml")
_HEAD = re.compile(
    r"(?P<comment>(?:^--.*\n)*)^(?P<sql>CREATE OR REPLACE (?P<kind>VIEW|MACRO) (?P<name>\w+))", re.MULTILINE
)
_INSTALLED = """
SELECT view_name, 'VIEW' FROM duckdb_views() WHERE database_name = current_database() AND schema_name = 'main'
UNION
SELECT function_name, if(function_type = 'macro', 'MACRO', 'MACRO TABLE') FROM duckdb_functions()
WHERE database_name = current_database() AND schema_name = 'main'
"""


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
    declarations = (Path(__file__).with_name("schema.py"), SHIPPED_FILE)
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


def refresh(connection: Connection) -> None:
    """Installs this release's library, unless the file has it or a later release's."""
    installed = _setting(connection, "library")
    if _release_of(installed) > _release_of(_edition()):
        install_temporarily(connection)
    elif installed != _edition():
        install(connection)


def _release_of(edition: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", edition.partition("-")[0])[:3]]


def install(connection: Connection) -> None:
    """With every comment, and in place of the earlier library. The user's own views and macros stay."""
    from graphstore.db import schema
    from graphstore.db.devices import install_shipped

    install_shipped(connection)
    statements = []
    if retired := set(_setting(connection, "definitions").split()) - definitions().keys():
        found = connection.execute(_INSTALLED).fetchall()
        statements += [f"DROP {kind} {quoted(name)}" for name, kind in found if name in retired]
    statements += [definition.sql for definition in definitions().values()]
    settings = {
        "library": _edition(),
        "definitions": " ".join(definitions()),
        "columns": json.dumps(schema.column_types()),
    }
    rows = ", ".join(f"({literal(key)}, {literal(value)})" for key, value in settings.items())
    statements += [*_comments(), f"DELETE FROM _graphstore WHERE key IN {tuple(settings)}"]
    connection.execute("\n;".join([*statements, f"INSERT INTO _graphstore VALUES {rows}"]))


def install_temporarily(connection: Connection) -> None:
    """For this connection alone."""
    statements = (d.sql.replace("CREATE OR REPLACE", "CREATE OR REPLACE TEMP", 1) for d in definitions().values())
    connection.execute("\n;".join(statements))


def _comments() -> Iterator[str]:
    for name, (comment, columns) in _tables().items():
        yield f"COMMENT ON TABLE {name} IS {literal(comment)}"
        yield from (f'COMMENT ON COLUMN {name}."{c}" IS {literal(text)}' for c, text in columns.items())
    for definition in definitions().values():
        yield f"COMMENT ON {definition.kind} {definition.name} IS {literal(definition.purpose)}"
        if definition.kind == "VIEW":
            for column, text in definition.columns.items():
                yield f'COMMENT ON COLUMN {definition.name}."{column}" IS {literal(text)}'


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
