"""Lets a check name model files, which are read into a database that lasts only as long as the check."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from graphstore.errors import GraphstoreError
from graphstore.report.selection import records
from graphstore.store import Store


def paths_among(store: Store, names: Sequence[str]) -> list[str]:
    """A stored model goes before a path of the same name. With no database, a name with an extension is a path."""
    has_database = store.path.exists()
    paths = [name for name in names if os.path.exists(name) or (not has_database and Path(name).suffix)]
    if paths and has_database:
        stored = {row["model"] for row in records(store, "SELECT model FROM models")}
        return [path for path in paths if path not in stored]
    return paths


@contextmanager
def store_with_files(
    store: Store,
    names: Sequence[str],
    paths: Sequence[str],
    dims: Mapping[str, int] | None,
    input_shapes: Mapping[str, Sequence[int]] | None,
) -> Iterator[Store]:
    """It holds each of `paths` under that very name, and a copy of each other model of `names`."""
    with TemporaryDirectory(prefix="graphstore-check-") as folder:
        passing = Store(Path(folder, "check.duckdb"))
        for name in dict.fromkeys(names):
            if name not in paths:
                passing.add(store.load(name), name=name)
                continue
            outcomes = passing.ingest(name, name=name, dims=dims, input_shapes=input_shapes, jobs=1)
            if not any(outcome.model for outcome in outcomes):
                raise GraphstoreError(f"there is no model in {name}")
        yield passing
