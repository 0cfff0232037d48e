"""Older formats: shown in today's shape to a reader, and upgraded for a writer.

A revision after the first declares its changes as NEW_COLUMNS, NEW_TABLES and DROPPED_TABLES, and both ways follow
from those. Only an upgrade imports Alembic, which is slow to load.
"""

import runpy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from duckdb import DuckDBPyConnection as Connection

from graphstore.db import calibrations, library, ownership
from graphstore.db.catalog import MODEL_TABLES
from graphstore.db.definitions import definitions
from graphstore.db.devices import shipped_rows
from graphstore.db.ownership import Clash
from graphstore.db.spelling import quoted
from graphstore.resources import data_dir


def clashes(connection: Connection, revisions: Sequence[str]) -> list[Clash]:
    """What the user has made under a name that `revisions` or today's library would take."""
    changes = list(map(_changes_of, revisions))
    needed = definitions().keys() - library.installed_names(connection)
    needed |= {table for change in changes for table in change["NEW_TABLES"]}
    named = [o for o in ownership.objects(connection) if o.schema == "main" and o.name.lower() in needed]
    found = [Clash(kind, name) for kind, _, name in named]
    for change in changes:
        for table, columns in ownership.columns(connection, change["NEW_COLUMNS"].keys() - needed).items():
            found += [Clash("COLUMN", name, table) for name in columns if name.lower() in change["NEW_COLUMNS"][table]]
    return found


def show_as_current(connection: Connection, revisions: Sequence[str], taken: Collection[Clash]) -> None:
    """For this connection alone, hides the tables behind what `revisions` and today's library would make of them.

    What is `taken` stays the user's.
    """
    names = {clash.name.lower() for clash in taken if not clash.table}
    listing = "SELECT table_name FROM duckdb_tables() WHERE database_name = current_database() AND schema_name = 'main'"
    ours = {*MODEL_TABLES, "devices", "calibrations", "server_calibrations"}.union(
        *(_changes_of(r)["DROPPED_TABLES"] for r in revisions)
    ) - names
    ((database,),) = connection.execute("SELECT current_database()").fetchall()
    tables = [table for (table,) in connection.execute(listing).fetchall() if table in ours]
    stored = {table: f"FROM {quoted(database)}.main.{table}" for table in tables}
    shown = dict(stored)
    for changes in map(_changes_of, revisions):
        older = ", ".join(f"{table} AS NOT MATERIALIZED ({rows})" for table, rows in shown.items())
        for table, columns in changes["NEW_COLUMNS"].items():
            added = ", ".join(f"({value})::{kind} AS {column}" for column, (kind, value) in columns.items())
            shown[table] = f"SELECT *, {added} FROM ({shown[table]})"
        shown |= {table: f"WITH {older} FROM ({rows})" for table, rows in changes["NEW_TABLES"].items()}
        for table in changes["DROPPED_TABLES"]:
            del shown[table]
    shown["devices"] = f"""WITH held AS ({shown["devices"]})
        FROM held WHERE is_shipped IS NOT true UNION ALL BY NAME {shipped_rows("held")}"""
    shown["calibrations"] = f"""WITH held AS ({shown["calibrations"]})
        FROM held WHERE NOT is_shipped UNION ALL BY NAME {calibrations.shipped_rows("held")}"""
    views = {table: rows for table, rows in shown.items() if rows != stored.get(table) and table not in names}
    # A macro cannot be made over a view whose text has a name of one of its arguments. So empty tables stand in first.
    connection.execute(";".join(f"CREATE TEMP TABLE {t} AS FROM ({rows}) LIMIT 0" for t, rows in views.items()))
    library.install_temporarily(connection, names)
    connection.execute(";".join(f"DROP TABLE temp.{t}; CREATE TEMP VIEW {t} AS {rows}" for t, rows in views.items()))


@cache
def _changes_of(revision: str) -> dict[str, Any]:
    return runpy.run_path(str(next(data_dir("migrations").glob(f"versions/{revision}_*.py"))))


def apply_changes(
    new_columns: Mapping[str, Mapping[str, tuple[str, str]]], new_tables: Mapping[str, str], dropped: Iterable[str]
) -> None:
    """The body of a revision's `upgrade`."""
    from alembic import op

    run = op.get_bind().exec_driver_sql
    for table, rows in new_tables.items():
        run(f"CREATE TABLE {table} AS {rows}")
    for table, columns in new_columns.items():
        for column, (kind, value) in columns.items():
            run(f"ALTER TABLE {table} ADD COLUMN {column} {kind}")
            if value != "NULL":  # a default could not read the other columns
                run(f"ALTER TABLE {table} ALTER {column} TYPE {kind} USING {value}")
    for table in dropped:
        run(f"DROP TABLE {table}")


def upgrade(connection: Connection, revisions: Sequence[str]) -> None:
    """With today's library. All of it happens or none of it."""
    altered = {table for revision in revisions for table in _changes_of(revision)["NEW_COLUMNS"]}
    with _transaction(connection) as run_to:
        with ownership.indexes_set_aside(connection, altered):
            run_to("head")
        library.install(connection)


def build(connection: Connection, revision: str) -> None:
    """The tables of a format, as the migrations make them from nothing."""
    with _transaction(connection) as run_to:
        run_to(revision)


@contextmanager
def _transaction(connection: Connection) -> Iterator[Callable[[str], None]]:
    """Yields a function that runs the migrations up to a revision."""
    import sqlalchemy as sa
    from alembic import command
    from alembic.config import Config
    from alembic.ddl.impl import DefaultImpl
    from duckdb_engine import ConnectionWrapper

    class DuckDBImpl(DefaultImpl):
        """Defining this registers it with Alembic."""

        __dialect__ = "duckdb"
        transactional_ddl = True

    config = Config()
    config.set_main_option("script_location", str(data_dir("migrations")).replace("%", "%%"))
    # This pool leaves the connection open, and with it the lock on the file.
    engine = sa.create_engine("duckdb://", creator=lambda: ConnectionWrapper(connection), poolclass=sa.StaticPool)
    try:
        with engine.begin() as config.attributes["connection"]:
            yield partial(command.upgrade, config)
    except sa.exc.DBAPIError as error:
        raise error.orig or error from None
