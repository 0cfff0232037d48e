"""The list of stored models: the tables that hold one, finding them by name or tag, and changing their tags."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from duckdb import DuckDBPyConnection as Connection

from graphstore.db import HOW_TO_BEGIN
from graphstore.db.spelling import literal
from graphstore.errors import GraphstoreError, QueryError, did_you_mean, some_names
from graphstore.version import COST_VERSION

PLAN_TABLES = ("plans", "plan_offsets")
# Rewritten or emptied whenever a model is costed.
GRAPH_TABLES = ("models", "_totals", "_sources", "nodes", "tensors", "edges", "_lifetimes", "op_totals", *PLAN_TABLES)
# Kept for as long as its graph stays the same.
HISTORY_TABLES = ("sweeps", "_timings", "_unmatched_events")
# The user's own data, which is marked as stale when its graph changes.
MEASURED_TABLES = ("measurements", "profiles")
MODEL_TABLES = GRAPH_TABLES + HISTORY_TABLES + MEASURED_TABLES
OLDER_RULES = f"cost_version < {COST_VERSION}"
_MAX_IDS_SPELLED = 64
# What a model takes in memory beside its nodes, in nodes.
_NODES_FOR_A_MODEL = 10


class _Every(tuple[str, ...]):
    """The default choice of models. Any other empty choice is no model."""


EVERY_MODEL = _Every()


def among(model_ids: Collection[int]) -> str:
    """A condition on `model_id`. The range lets DuckDB skip whole row groups."""
    if not model_ids:
        return "false"
    ids = sorted(set(map(int, model_ids)))
    in_range = f"model_id BETWEEN {ids[0]} AND {ids[-1]}"
    if ids[-1] - ids[0] < len(ids):
        return f"({in_range})"
    # One string is parsed far more quickly than as many numbers.
    listed = str(ids)[1:-1] if len(ids) <= _MAX_IDS_SPELLED else f"SELECT unnest('{ids}'::INTEGER[])"
    return f"({in_range} AND model_id IN ({listed}))"


def one_of(column: str, texts: Iterable[str | None]) -> str:
    """A condition on a column of text, for any number of values. What is not valid text matches nothing."""
    valid = [text for text in texts if text is not None and (text.isascii() or _is_valid(text))]
    return f"{column} IN (SELECT unnest({literal(json.dumps(valid))}::JSON::VARCHAR[]))" if valid else "false"


def _is_valid(text: str) -> bool:
    return text == text.encode(errors="replace").decode()


@dataclass(slots=True)
class Record:
    model_id: int
    name: str
    source: str | None
    tags: list[str]
    ingested_at: datetime
    checksum: str | None
    fingerprint: str | None
    is_named_by_user: bool
    dims: dict[str, int]
    digest: str
    node_count: int
    base_model: str | None
    recipe: str | None
    format: str


def fetch_dicts(connection: Connection, query: str, parameters: Sequence[object] = ()) -> list[dict[str, Any]]:
    cursor = connection.execute(query, parameters or None)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row)) for row in cursor.fetchall()]


def records(connection: Connection, condition: str = "true", parameters: Sequence[object] = ()) -> list[Record]:
    query = f"""
        FROM (SELECT model_id, model, source, tags, ingested_at, dims, digest, base_model, recipe, format FROM models)
        JOIN _sources USING (model_id, model) JOIN _totals USING (model_id, model)
        SELECT model_id, model AS name, source, tags, ingested_at, checksum, fingerprint, is_named_by_user, dims,
               digest, node_count, base_model, recipe, format
        WHERE {condition} ORDER BY model_id
    """
    return [Record(**row) for row in fetch_dicts(connection, query, parameters)]


def records_among(connection: Connection, condition: str) -> list[Record]:
    """For a condition on `models` alone. With the ids known first, the other tables are not read whole."""
    ids = _ids_by_name(connection, condition).values()
    return records(connection, among(ids)) if ids else []


def id_groups(connection: Connection, condition: str, nodes_per_group: int) -> list[list[int]]:
    """The ids of these models, in runs that fit in memory together."""
    query = f"""
        SELECT list(model_id ORDER BY model_id) AS ids
        FROM (SELECT model_id, sum(_totals.node_count + {_NODES_FOR_A_MODEL}) OVER (ORDER BY model_id) AS nodes_so_far
              FROM models JOIN _totals USING (model_id) WHERE {condition})
        GROUP BY nodes_so_far // {nodes_per_group} ORDER BY ids[1]
    """
    return [ids for (ids,) in connection.execute(query).fetchall()]


def select_models(
    connection: Connection, names: Iterable[str] = EVERY_MODEL, tags: Collection[str] = ()
) -> dict[str, int]:
    """Ids by name: of the named models in the order given, or of all by name; of those with every tag."""

    def every(column: str) -> list[str]:
        return [text for (text,) in connection.execute(f"SELECT DISTINCT {column} FROM models ORDER BY 1").fetchall()]

    wanted = list(names)
    named = "true" if names is EVERY_MODEL else one_of("model", wanted)
    known = _ids_by_name(connection, named) if wanted else {}
    for name in wanted:
        if name not in known:
            stored = every("model")
            hint = did_you_mean(name, stored) or (" `graphstore list` shows them." if stored else f" {HOW_TO_BEGIN}")
            raise QueryError(f"there is no model named {name!r}.{hint}")
    in_use = every("unnest(tags)") if tags else []
    for tag in tags:
        if tag not in in_use:
            raise QueryError(f"no model has the tag {tag!r}.{did_you_mean(tag, in_use)}")
    if tags or not wanted:
        known = _ids_by_name(connection, " AND ".join([named, *(f"list_contains(tags, {literal(t)})" for t in tags)]))
        if tags and not known and names is EVERY_MODEL:
            raise QueryError(f"no model has all of the tags {', '.join(tags)}. Each --tag narrows the choice")
    return known if names is EVERY_MODEL else {name: known[name] for name in wanted if name in known}


def _ids_by_name(connection: Connection, condition: str) -> dict[str, int]:
    return dict(connection.execute(f"SELECT model, model_id FROM models WHERE {condition} ORDER BY model").fetchall())


class Names:
    """The names in use and the next free id, for a transaction that adds models. Only names asked for are read."""

    def __init__(self, connection: Connection, likely: Iterable[str]) -> None:
        """`likely` are looked up together, which is quicker."""
        self._connection = connection
        self._ids: dict[str, int | None] = dict.fromkeys(likely)
        self._ids |= _ids_by_name(connection, one_of("model", self._ids))
        ((self._last_id,),) = connection.execute("SELECT coalesce(max(model_id), 0) FROM models").fetchall()

    def id_of(self, name: str) -> int | None:
        if name not in self._ids:
            self._ids[name] = _ids_by_name(self._connection, one_of("model", [name])).get(name)
        return self._ids[name]

    def __contains__(self, name: object) -> bool:
        return self.id_of(str(name)) is not None

    def add(self, name: str) -> int:
        self._ids[name] = self._last_id = self._last_id + 1
        return self._last_id


def model_id_of(connection: Connection, name: str) -> int:
    found = connection.execute("SELECT model_id FROM models WHERE model = ?", [name]).fetchall()
    return found[0][0] if found else select_models(connection, [name])[name]


def change_tags(connection: Connection, model_id: int, add: Iterable[str], remove: Iterable[str] = ()) -> list[str]:
    ((held,),) = connection.execute(f"SELECT tags FROM models WHERE model_id = {model_id:d}").fetchall()
    tags = sorted(set(held).union(add).difference(remove))
    if tags != held:
        connection.execute("UPDATE models SET tags = ? WHERE model_id = ?", [tags, model_id])
    return tags


def add_tags(connection: Connection, tags: Mapping[int, Collection[str]]) -> None:
    """By model id."""
    by_tags = defaultdict(list)
    for model_id, added in tags.items():
        by_tags[tuple(added)].append(model_id)
    for added, ids in by_tags.items():
        if added:
            update = f"UPDATE models SET tags = list_sort(list_distinct(tags || $1)) WHERE {among(ids)}"
            connection.execute(f"{update} AND NOT list_has_all(tags, $1)", [list(added)])


def set_fingerprints(connection: Connection, fingerprints: Mapping[int, str | None]) -> None:
    """By model id."""
    if fingerprints:
        connection.execute(
            f"""UPDATE _sources SET fingerprint = given
                FROM (SELECT unnest($1::JSON::INTEGER[]) AS id, unnest($2::JSON::VARCHAR[]) AS given)
                WHERE model_id = id AND {among(fingerprints)}""",
            [json.dumps(list(fingerprints)), json.dumps(list(fingerprints.values()))],
        )


def remove_models(connection: Connection, model_ids: Collection[int], tables: Sequence[str] = MODEL_TABLES) -> None:
    if model_ids:
        connection.execute(";".join(f"DELETE FROM {table} WHERE {among(model_ids)}" for table in tables))


def labels_from(labels: str | Iterable[str], what: str) -> list[str]:
    checked = [labels] if isinstance(labels, str) else list(labels)
    for label in checked:
        if not label.strip() or "\0" in label or not _is_valid(label):
            raise GraphstoreError(f"{label!r} cannot be {what}: it must be text, and not blank")
    return checked


def outdated_query(where: str = "") -> str:
    """The names of the models whose totals or sweeps older cost rules gave."""
    each = (f"SELECT model FROM {table} WHERE {OLDER_RULES}" for table in ("models", "sweeps"))
    return f"FROM ({' UNION '.join(each)}){where} ORDER BY model"


def outdated_note(names: Sequence[str]) -> str:
    return (
        f"Costed by older rules: {some_names(names)}. To refresh the numbers: graphstore cost. "
        "Where the files are at hand, `graphstore ingest` also reads them as this release does"
    )
