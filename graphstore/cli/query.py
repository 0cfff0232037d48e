"""sql, schema and query"""

import re
import sys
from itertools import groupby, islice
from typing import Any, TextIO

import click

from graphstore.cli import options
from graphstore.cli.options import open_store
from graphstore.cli.output import output_that_never_waits
from graphstore.db.definitions import bind_arguments, find_definition, public_definitions, signature
from graphstore.errors import GraphstoreError, QueryError, did_you_mean
from graphstore.report.format import printable
from graphstore.report.table import READABLE_FORMATS, write_rows

_ALWAYS_TEXT = ("model", "device", "name", "pattern", "tag")


@click.command("sql")
@click.argument("query", required=False)
@click.option("-f", "--file", type=click.File(encoding="utf-8-sig"), help="Read the SQL from a file.")
@options.limit_options()
@options.format_option
@options.db_option
def sql_command(query: str | None, file: TextIO | None, form: str, **limits: Any) -> None:
    """Run read-only SQL: QUERY, a file or standard input.

    `graphstore schema` describes the tables. Numbers are printed in full.

    \b
    Examples:
      graphstore sql "SELECT model, op, sum(flops) FROM nodes GROUP BY ALL"
      graphstore sql "FROM model_summary" --format csv
      graphstore sql "FROM op_inventory" --timeout 10 --max-memory 1GB --max-rows 1000
    """
    if query is not None and file is not None:
        raise click.UsageError("Give either QUERY or --file, not both.")
    if query is None and file is None and sys.stdin.isatty():
        raise click.UsageError("Give a QUERY, a --file, or SQL on standard input.")
    try:
        if query is None or query == "-":
            query = (file or click.open_file("-", encoding="utf-8-sig")).read()
        query.encode()
    except UnicodeError:
        raise GraphstoreError("the SQL is not UTF-8 text. Save it as UTF-8") from None
    with output_that_never_waits() as out, open_store().stream(query, **limits) as result:
        if result.columns == ["explain_key", "explain_value"] and form == "table":
            click.echo("\n".join(printable(line) for _, plan in result.rows for line in str(plan).split("\n")), out)
        else:
            rows = result.rows
            write_rows(out, result.columns, islice(rows, limits["max_rows"]), form)
            next(rows, None)  # a row past the limit is an error, once what came before it is written whole


@click.command("schema")
@click.argument("names", nargs=-1, metavar="[NAME...]")
@options.format_option
@options.db_option
def schema_command(names: tuple[str, ...], form: str) -> None:
    """Describe every table, view and macro, or the named ones.

    \b
    Example:
      graphstore schema nodes edges
    """
    schema = open_store().schema()
    known = {row[0] for row in schema}
    for name in names:
        if name not in known:
            raise QueryError(f"there is no table, view or macro named {name!r}.{did_you_mean(name, known)}")
    rows = [row for row in schema if not names or row[0] in names]
    if form not in READABLE_FORMATS:
        write_rows(sys.stdout, schema.columns, rows, form)
        return
    for (name, kind, purpose), columns in groupby(rows, lambda row: row[:3]):
        click.echo(f"## {name}\n\n{purpose}\n" if form == "markdown" else f"{name} ({kind})\n{purpose}\n")
        described = [(row[3], row[5]) if kind == "macro" else row[3:] for row in columns if row[3]]
        titles = ["column", "meaning"] if kind == "macro" else ["column", "type", "meaning"]
        if described:
            write_rows(sys.stdout, titles, described, form, readable=True)
            click.echo()


@click.command("query")
@click.argument("name", required=False)
@click.argument("arguments", nargs=-1, metavar="[ARG...]")
@options.format_option
@options.db_option
def query_command(name: str | None, arguments: tuple[str, ...], form: str) -> None:
    """List the views and macros of the SQL library, or run one.

    An argument is given in its place or as NAME=VALUE. A list is written with commas.
    `graphstore schema NAME` describes the columns.

    \b
    Examples:
      graphstore query
      graphstore query hotspots resnet50 top=5
      graphstore query match_chains resnet50 Conv,Add,Relu
    """
    if name is None:
        return _write_catalogue(form)
    definition = find_definition(name)
    pairs = [text.partition("=") for text in arguments]
    named = {key: value for key, equals, value in pairs if equals and key in definition.arguments}
    placed = [text for text, (key, equals, _) in zip(arguments, pairs) if not (equals and key in named)]
    values = {
        key: _list(text) if definition.arguments[key].startswith("A list") else _value(key, text)
        for key, text in bind_arguments(definition, placed, named).items()
    }
    result = open_store().query(name, **values)
    return write_rows(sys.stdout, result.columns, result.rows, form, readable=True)


def _write_catalogue(form: str) -> None:
    rows = [(signature(d), d.topic, d.purpose.partition(". ")[0].rstrip(".")) for d in public_definitions().values()]
    if form != "table":
        return write_rows(sys.stdout, ["query", "topic", "purpose"], rows, form)
    formatter = click.HelpFormatter()
    for topic, members in groupby(rows, lambda row: row[1]):
        with formatter.section(topic.capitalize()):
            formatter.write_dl([(call, purpose) for call, _, purpose in members], col_max=24)
    return click.echo(formatter.getvalue(), nl=False)


def _list(text: str) -> list[str]:
    """Conv,Relu, or as SQL and JSON write it."""
    return [word.strip("'\" ") for word in text.strip("[] ").split(",") if word.strip()]


def _value(argument: str, text: str) -> Any:
    return int(text) if argument not in _ALWAYS_TEXT and re.fullmatch(r"[0-9]{1,18}", text) else text


@click.command("match")
@click.argument("pattern")
@options.models_argument
@options.tag_filter_option
@click.option("--where", metavar="SQL", help="A condition on the variables, which have the columns of nodes.")
@click.option("--through-views", is_flag=True, help="See through reshapes, casts and identities.")
@click.option("--count", is_flag=True, help="For each model, the matches and their share of FLOPs and traffic.")
@click.option("--no-variants", "variants", flag_value=False, default=True, help="Leave variants out.")
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Only the first N rows.")
@click.option("--sql", "prints_sql", is_flag=True, help="Print the SQL instead of running it.")
@options.format_option
@options.db_option
def match_command(
    pattern: str, models: tuple[str, ...], limit: int | None, prints_sql: bool, form: str, **settings: Any
) -> None:
    """Find a pattern of nodes in the named models, or in all.

    A node is (name:Label|Label), and a label is an op, op_type or family. Edges are ->, <-, -[1]-> into an input slot,
    and -[*1..3]-> over several hops. Commas join paths.

    \b
    Examples:
      graphstore match "(x)->(m:MatMul)->(s:Add), (x)-[*1..2]->(:Add)" bert_base --limit 5
      graphstore match "(c:Conv)->(a:Relu|Clip)" --where "(c.attributes->>'group') <> '1'" --count
    """
    store = open_store()
    query = store.match_sql(pattern, models, **settings) + ("" if limit is None else f"\nLIMIT {limit}")
    if prints_sql:
        click.echo("\n".join(map(printable, query.split("\n"))))
        return
    with output_that_never_waits() as out, store.stream(query) as result:
        write_rows(out, result.columns, result.rows, form, readable=True)
