"""What a request reads: the file, or one of its models costed again in memory. Each query keeps to the limits."""

import os
import shlex
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import catalog, library
from graphstore.db.connection import Database
from graphstore.db.opening import sandbox
from graphstore.db.schema import creation_sql
from graphstore.db.statement import Limits, memory_text
from graphstore.errors import GraphstoreError
from graphstore.store import Store

_T = TypeVar("_T")
_MAX_KEPT = 24
# A request that has run this long gives way to a writer. One that waits touches its marker far more often than this.
_PATIENCE_SECONDS = 1.0


class Source:
    """A database, with the limits on its queries and what has been worked out from it."""

    def __init__(self, path: Path, timeout: float, max_memory: int, max_rows: int) -> None:
        self.path, self.timeout, self.max_rows = path, timeout, max_rows
        self.memory_limit = memory_text(max_memory)
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def version(self) -> str:
        """It changes whenever anything is written."""
        paths = (file := os.path.realpath(self.path), f"{file}.wal")
        return str([(s.st_ino, s.st_mtime_ns, s.st_size) for s in map(os.stat, filter(os.path.exists, paths))])

    def is_awaited(self) -> bool:
        """Whether another command is waiting to write."""
        with suppress(OSError):
            return abs(time.time() - os.stat(f"{os.path.realpath(self.path)}.waiting").st_mtime) < _PATIENCE_SECONDS
        return False

    def command(self, *words: str) -> str:
        """A command line for this database."""
        return shlex.join(["graphstore", *(() if self.path == Store().path else ("--db", str(self.path))), *words])

    def first_steps(self) -> list[str]:
        return [self.command("demo"), self.command("ingest", "PATH")]

    def kept(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Made once, however many requests ask at the same time, until the file changes."""
        key = (self.version(), key)
        with self._lock:
            entry = self._kept.setdefault(key, _Kept())
            self._kept.move_to_end(key)
            if len(self._kept) > _MAX_KEPT:
                self._kept.popitem(last=False)
        with entry.lock:
            if entry.value is None:
                entry.value = make()
            return entry.value


class _Kept:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Cancellation(threading.Event):
    """Set when nobody waits for the answer any more.

    For a request that `gives_way`, it also reads as set once that has run for a while and keeps a writer out.
    """

    def __init__(self, source: Source, gives_way: bool) -> None:
        super().__init__()
        self._source, self._gives_way = source, gives_way
        self.restart()

    def restart(self) -> None:
        self._began: float | None = None
        self.has_given_way = False

    def is_abandoned(self) -> bool:
        return super().is_set()

    def is_set(self) -> bool:
        # The first query asks first, so the wait for the file does not count.
        if self._began is None:
            self._began = time.monotonic()
        if self._gives_way and time.monotonic() - self._began > _PATIENCE_SECONDS and self._source.is_awaited():
            self.has_given_way = True
        return self.has_given_way or self.is_abandoned()


class Reader(Store):
    """A Store for one request."""

    def __init__(self, source: Source, cancelled: Cancellation, database: Database | None = None) -> None:
        super().__init__(source.path)
        self.source, self.cancelled = source, cancelled
        self._database = database or Database(source.path, source.timeout, memory_limit=source.memory_limit)

    def at(self, model: str, dims: Mapping[str, int]) -> "Reader":
        """With `dims`, a database that holds only that model, costed at those sizes."""
        if not dims:
            return self
        copy = self.source.kept(("sizes", model, *sorted(dims.items())), lambda: self._costed(model, dims))
        return Reader(self.source, self.cancelled, copy)

    def _costed(self, model: str, dims: Mapping[str, int]) -> Database:
        from graphstore.db.rows import fetch_models
        from graphstore.db.writer import Entry, store_models
        from graphstore.pipeline.batch import sizes_from
        from graphstore.pipeline.recost import cost_again

        with self._database.reading() as file:
            model_id = catalog.model_id_of(file, model)
            (record,) = catalog.records(file, catalog.among([model_id]))
            stored = fetch_models(file, [model_id])[model_id]
            shared = {table: self.sql(f"FROM {table}").to_arrow() for table in ("devices", "calibrations")}
        result = cost_again(stored, sizes := sizes_from(dims, None), [])
        if result.error:
            raise result.error
        if unmatched := sizes.flags - result.accepted_flags:
            raise GraphstoreError(f"{model} has no such dimension: {', '.join(sorted(unmatched))}")
        assert result.rows is not None
        connection = duckdb.connect(config={"python_enable_replacements": False, "temp_directory": ""})
        connection.execute(creation_sql())
        library.install(connection)
        for table, rows in shared.items():
            connection.execute(f"DELETE FROM {table}")
            connection.from_arrow(rows).query("copied", f"INSERT INTO {table} BY NAME FROM copied")
        entry = Entry(model_id, model, result.rows, record.source, record.tags, record.ingested_at, None, None, False)
        store_models(connection, [entry])
        sandbox(connection, self.source.memory_limit)
        return _Copy(self.path, connection)

    def _limits(self, timeout: float | None, max_rows: int | None) -> Limits:
        return Limits(self.source.timeout, max_rows, self.cancelled)


class _Copy(Database):
    """In memory, and only for reading."""

    def __init__(self, path: Path, connection: Connection) -> None:
        super().__init__(path)
        self._connection = connection

    @contextmanager
    def reading(self, shared: bool = True) -> Iterator[Connection]:
        with self._connection.cursor() as cursor:
            cursor.execute("BEGIN TRANSACTION READ ONLY")
            yield cursor

    @contextmanager
    def content(self) -> Iterator[Any]:
        yield None  # nothing can change it, so a snapshot has nothing to hold
