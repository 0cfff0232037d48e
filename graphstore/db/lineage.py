"""Which stored model an exported variant came from. It follows a base only if that is the very same graph."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import among, one_of
from graphstore.db.history import states_of


def graph_hashes(connection: Connection, names: Collection[str | None]) -> dict[str, str]:
    """Of those of these models that are stored."""
    query = f"SELECT model_id, model FROM models WHERE {one_of('model', names)}"
    stored = dict(connection.execute(query).fetchall())
    return {stored[model_id]: state.graph_hash for model_id, state in states_of(connection, stored).items()}


def bind_variants(connection: Connection, bases: Mapping[int, tuple[str, str]]) -> None:
    """`bases` has, by model id, the name and the graph's hash that each file gives for its base."""
    hashes = graph_hashes(connection, {name for name, _ in bases.values()}) if bases else {}
    for model_id, (name, graph_hash) in bases.items():
        if hashes.get(name) == graph_hash:
            update = "UPDATE models SET base_model = $1 WHERE model_id = $2 AND model <> $1"
            connection.execute(update, [name, model_id])


def release_variants(connection: Connection, base_ids: Collection[int]) -> None:
    """Before these models change or go. A variant that was read from a file is never derived again, so it stays."""
    if base_ids:
        connection.execute(f"""
            UPDATE models SET base_model = NULL
            WHERE source IS NOT NULL AND base_model IN (SELECT model FROM models WHERE {among(base_ids)})""")


@contextmanager
def keeping_true_variants(connection: Connection, base_ids: Collection[int]) -> Iterator[None]:
    """Around the replacement of these models. A variant from a file follows one only if its graph stays the same."""
    query = f"""SELECT model_id, base_model FROM models
                WHERE source IS NOT NULL AND base_model IN (SELECT model FROM models WHERE {among(base_ids)})"""
    variants = dict(connection.execute(query).fetchall()) if base_ids else {}
    hashes = graph_hashes(connection, variants.values()) if variants else {}
    yield
    if variants:
        release_variants(connection, base_ids)
        bind_variants(connection, {model_id: (base, hashes[base]) for model_id, base in variants.items()})
