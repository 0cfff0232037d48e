"""merge, backup, compact and doctor"""

import sys
from functools import partial

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say
from graphstore.cli.progress import finish_batch, run_batch
from graphstore.errors import DatabaseError
from graphstore.pipeline.outcomes import Outcome
from graphstore.report.format import bytes_text
from graphstore.report.table import READABLE_FORMATS, write_rows


@click.command("merge")
@click.argument("others", nargs=-1, required=True, metavar="OTHER.duckdb...")
@click.option("--replace", is_flag=True, help="Where both have a model, device, sweep or measurement, take theirs.")
@options.db_option
def merge_command(others: tuple[str, ...], replace: bool) -> None:
    """Copy in the models of other databases.

    Tags, measurements, sweeps, devices and calibrations come along.
    A different model whose name is taken is stored as OTHER/NAME.

    \b
    Example:
      graphstore merge laptop.duckdb
    """
    store = open_store()
    outcomes: list[Outcome] = []
    for other in others:
        outcomes += run_batch("Merging", partial(store.merge, other, replace=replace), list_each=True)[1]
    finish_batch(outcomes)


@click.command("backup")
@click.argument("path")
@click.option("--replace", is_flag=True, help="Overwrite a file that is there.")
@options.db_option
def backup_command(path: str, replace: bool) -> None:
    """Make a consistent copy of the database, even while others use it.

    \b
    Example:
      graphstore backup copy.duckdb
    """
    say(f"wrote {open_store().backup(path, replace=replace)}")


@click.command("compact")
@options.db_option
def compact_command() -> None:
    """Give back the space of removed and replaced models.

    It needs room for a second copy of the database while it runs.

    \b
    Example:
      graphstore compact
    """
    store = open_store()
    before, after = store.compact()
    say(f"{store.path}: {bytes_text(before)} before, {bytes_text(after)} now")


@click.command("doctor")
@options.format_option
@options.db_option
def doctor_command(form: str) -> None:
    """Check that every model is whole and consistent.

    \b
    Example:
      graphstore doctor
    """
    store = open_store()
    problems = store.doctor()
    if problems or form not in READABLE_FORMATS:
        write_rows(sys.stdout, problems.columns, problems, form)
    if problems:
        raise DatabaseError(f"{store.path} is damaged. Remove those models with `graphstore rm` and ingest them again")
    say(f"{store.path}: no problems found")
