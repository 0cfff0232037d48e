"""Copies the models of another database into this one, a group of whole models at a time."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import catalog, library, ownership
from graphstore.db.calibrations import add_calibrations, own_calibrations
from graphstore.db.catalog import GRAPH_TABLES, MODEL_TABLES, Record, among, one_of
from graphstore.db.connection import Database
from graphstore.db.history import State, add_history, history_of, states_of
from graphstore.db.records import insert_records
from graphstore.db.result import ID, TEXT
from graphstore.db.schema import metadata
from graphstore.db.spelling import literal, quoted
from graphstore.db.writer import replacing_models
from graphstore.errors import DatabaseError
from graphstore.pipeline.outcomes import Outcome, Progress

_NODES_PER_COPY = 200_000
# With its base's time of ingest, a variant counts as up to date, and so keeps its own sizes.
_FOLLOW_BASE = """
UPDATE models SET base_model = $1,
                  ingested_at = coalesce((SELECT ingested_at FROM models WHERE model = $1), ingested_at)
WHERE model_id = $2
"""


class _Move(NamedTuple):
    """Where one of their models goes."""

    status: Literal["added", "replaced", "unchanged"]
    theirs: Record
    model_id: int
    name: str


def merge_database(database: Database, path: Path, replace: bool, progress: Progress | None) -> list[Outcome]:
    """The two files are never held at once, so merges cannot deadlock."""
    other = database.like(path)
    if not other.exists():
        raise DatabaseError(f"there is no database at {path}")
    if database.exists() and os.path.samefile(database.path, path):
        raise DatabaseError(f"{path} is this database; it cannot be merged into itself")
    other.require_no_clash()
    with other.reading() as connection:
        their_own, columns = _users_objects(connection), ownership.columns(connection, (*MODEL_TABLES, "calibrations"))
        devices = _devices(connection, "is_shipped IS NOT true")
        calibrations = own_calibrations(connection)
        # Variants come last, so that each can follow its base.
        kinds = ("base_model IS NULL", "base_model IS NOT NULL")
        groups = [ids for kind in kinds for ids in catalog.id_groups(connection, kind, _NODES_PER_COPY)]
        bases = {name for (name,) in connection.execute("SELECT DISTINCT base_model FROM models").fetchall()}
    with database.writing() as connection:
        _add_columns(connection, columns)
        add_calibrations(connection, calibrations, replace)
        remarks = list(_merge_devices(connection, devices, replace))
        if left := sorted(their_own - _users_objects(connection)):
            remarks.append(
                f"your own tables, views and macros are not copied: {', '.join(left)}. Models get new ids here, so "
                f"copy a table by name in a DuckDB client: ATTACH {literal(str(path))} AS other (READ_ONLY); "
                "CREATE TABLE t AS FROM other.t"
            )
        elif their_own:
            remarks.append(f"rows of your own are not copied: {', '.join(sorted(their_own))}")
    for remark in remarks:
        database.notify(f"{path}: {remark}")

    outcomes: list[Outcome] = []
    # Our name for each of their models that has variants.
    names: dict[str, str] = {}
    total = sum(map(len, groups))
    for ids in groups:
        with other.reading() as connection:
            theirs, states = catalog.records(connection, among(ids)), states_of(connection, ids)
            graphs = {t: connection.sql(f"FROM {t} WHERE {among(ids)}").to_arrow_table() for t in GRAPH_TABLES}
            history = history_of(connection, ids)
        with database.writing() as connection:
            moves = list(_moves(connection, theirs, states, path.stem, replace, names))
            names |= {move.theirs.name: move.name for move in moves if move.theirs.name in bases}
            _store(connection, moves, graphs, history, replace)
            for move in moves:
                if move.status != "unchanged" and move.theirs.base_model is not None:
                    connection.execute(_FOLLOW_BASE, [names.get(move.theirs.base_model), move.model_id])
        for move in moves:
            outcomes.append(Outcome(move.status, move.name, move.theirs.source, dims=move.theirs.dims))
            if progress:
                progress(outcomes[-1], len(outcomes), total)
    return outcomes


def _users_objects(connection: Connection) -> set[str]:
    ours = {*metadata.tables, *library.installed_names(connection), "alembic_version", "_identity"}
    return {
        name if schema == "main" else f"{schema}.{name}"
        for _, schema, name in ownership.objects(connection)
        # An older format has private tables of its own.
        if schema != "main" or name not in {*ours, "_origins", "_shelved_timings"}
    }


def _add_columns(connection: Connection, theirs: dict[str, dict[str, str]]) -> None:
    """Those that the user added to their tables, so that the values come along."""
    for table, ours in ownership.columns(connection, theirs).items():
        for column, kind in theirs[table].items():
            if column.lower() not in map(str.lower, ours):
                connection.execute(f"ALTER TABLE {table} ADD COLUMN {quoted(column)} {kind}")


def _devices(connection: Connection, condition: str) -> dict[str, list[dict[str, Any]]]:
    columns = ", ".join(metadata.tables["devices"].columns.keys())
    rows = catalog.fetch_dicts(connection, f"SELECT {columns} FROM devices WHERE {condition} ORDER BY device, dtype")
    return {name: list(group) for name, group in groupby(rows, lambda row: row["device"])}


def _merge_devices(connection: Connection, theirs: dict[str, list[dict[str, Any]]], replace: bool) -> Iterator[str]:
    """Yields a remark on each device that both have, with different figures. Names are the same in any case."""

    def figures(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [row | dict.fromkeys(["device", "source", "is_shipped"]) for row in rows]

    for name, rows in theirs.items():
        ours = next(iter(_devices(connection, f"lower(device) = lower({literal(name)})").values()), None)
        if ours and figures(ours) == figures(rows):
            continue
        if ours and not replace and not ours[0]["is_shipped"]:
            yield f"device {name!r} differs from {ours[0]['device']!r} here, which is kept. --replace takes theirs"
            continue
        if ours:
            yield f"device {name!r} differs from {ours[0]['device']!r} here, and replaces it"
        connection.execute("DELETE FROM devices WHERE lower(device) = lower(?)", [name])
        insert_records(connection, "devices", rows)


def _moves(
    connection: Connection,
    theirs: list[Record],
    states: dict[int, State],
    prefix: str,
    replace: bool,
    names: dict[str, str],
) -> Iterator[_Move]:
    def wanted_for(record: Record) -> str:
        base = names.get(record.base_model or "")
        follows = base and record.name.startswith(f"{record.base_model}@")
        return f"{base}{record.name.removeprefix(record.base_model or '')}" if follows else record.name

    same_source = f"(source IS NULL OR {one_of('source', [record.source for record in theirs])})"
    same_digest = one_of("digest", {record.digest for record in theirs})
    by_identity = defaultdict(list)
    for record in catalog.records_among(connection, f"{same_source} AND {same_digest}"):
        for identity in _identities(record, record.base_model):
            by_identity[identity].append(record)
    alike = {
        r.model_id: [own for identity in _identities(r, names.get(r.base_model or "")) for own in by_identity[identity]]
        for r in theirs
    }
    our_states = states_of(connection, {own.model_id for records in alike.values() for own in records})
    taken = catalog.Names(connection, [name for w in map(wanted_for, theirs) for name in (w, f"{prefix}/{w}")])
    added: set[str] = set()
    for record in theirs:
        state, wanted, base = states[record.model_id], wanted_for(record), names.get(record.base_model or "")
        # A variant is the same only under the same name, since one recipe may have several labels.
        label = re.compile(rf"(.*/)?{re.escape(wanted)}(-\d+)?", re.DOTALL)
        candidates = [r for r in alike[record.model_id] if not base or label.fullmatch(r.name)]
        if same := next((r for r in candidates if our_states[r.model_id].is_like(state)), None):
            move = _Move("unchanged", record, same.model_id, same.name)
        elif replace and wanted not in added and (old_id := taken.id_of(wanted)) is not None:
            move = _Move("replaced", record, old_id, wanted)
        else:
            longer = f"{prefix}/{wanted}"
            choices = chain([wanted, longer], (f"{longer}-{number}" for number in count(2)))
            added.add(name := next(name for name in choices if name not in taken))
            move = _Move("added", record, taken.add(name), name)
        yield move


def _identities(record: Record, base: str | None) -> list[tuple[object, ...]]:
    """The same model under the same name, or under the name that an earlier merge gave it. `base` is our name."""
    content = (record.source, record.digest, tuple(record.dims.items()), record.recipe)
    if base is not None:
        return [(*content, "variant of", base)]
    return [(*content, record.name), (*content, record.ingested_at)]


def _store(
    connection: Connection, moves: list[_Move], graphs: dict[str, pa.Table], history: dict[str, pa.Table], replace: bool
) -> None:
    replaced = [move.model_id for move in moves if move.status == "replaced"]
    our_tags = {record.model_id: record.tags for record in catalog.records(connection, among(replaced))}
    with replacing_models(connection, replaced):
        for table, rows in graphs.items():
            connection.register("incoming", _moved(rows, [move for move in moves if move.status != "unchanged"]))
            connection.execute(f"INSERT INTO {table} BY NAME FROM incoming")
    if any(history.values()):
        moved = {table: _moved(rows, moves) for table, rows in history.items()}
        add_history(connection, [move.model_id for move in moves], moved, replace)
    kept = [move for move in moves if move.status != "added"]
    catalog.add_tags(connection, {move.model_id: our_tags.get(move.model_id, move.theirs.tags) for move in kept})


def _moved(rows: pa.Table, moves: list[_Move]) -> pa.Table:
    picks = pc.index_in(rows["model_id"], pa.array([move.theirs.model_id for move in moves], ID))
    rows = rows.drop_columns(["model_id", "model"])
    rows = rows.append_column("model_id", pa.array([move.model_id for move in moves], ID).take(picks))
    return rows.append_column("model", pa.array([move.name for move in moves], TEXT).take(picks)).filter(
        picks.is_valid()
    )
