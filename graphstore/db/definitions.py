"""The views and macros of queries/: their documentation, and calls to them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from graphstore.errors import QueryError, did_you_mean
from graphstore.resources import data_dir

_HEAD = re.compile(
    r"(?P<comment>(?:^--.*\n)*)^(?P<sql>CREATE OR REPLACE (?P<kind>VIEW|MACRO) (?P<name>\w+))", re.MULTILINE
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
                known = definitions()[name].columns if name in definitions() else table_comments()[name][1]
                columns |= {column: known[column] for column in rest.split() or known if column not in columns}
        return columns


@cache
def table_comments() -> dict[str, tuple[str, dict[str, str]]]:
    """The comment on each table, and on each of its columns."""
    from graphstore.db.schema import metadata

    return {
        name: (str(table.comment), {column.name: str(column.comment) for column in table.columns})
        for name, table in metadata.tables.items()
    }


@cache
def query_files() -> dict[str, str]:
    """In the order of installation, which the numbers in their names give."""
    return {path.stem: path.read_text("utf-8") for path in sorted(data_dir("queries").glob("*.sql"))}


@cache
def definitions() -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for stem, text in query_files().items():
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


def public_definitions() -> dict[str, Definition]:
    return {name: definition for name, definition in definitions().items() if not name.startswith("_")}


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
