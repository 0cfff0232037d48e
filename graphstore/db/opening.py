"""Opens the file once other processes leave it free. DuckDB allows either one writer or any number of readers."""

import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import files
from graphstore.db.spelling import literal
from graphstore.errors import DatabaseError

_T = TypeVar("_T")
_QUIET_WAIT_SECONDS = 1.0
# A writer that waits keeps a marker file fresh, and new readers hold back while it does: readers that overlap would
# otherwise keep it out for ever. Not for long, since the reader that it waits for may be waiting for them.
_MARKER_FRESH_SECONDS = 1.0
_MAX_YIELD_SECONDS = 20.0
OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# Read-only alone would still let SQL write files and attach other databases.
_SANDBOX = "SET enable_external_access = false; SET lock_configuration = true"
# DuckDB's default is most of the machine, which a writer would fill with pages it never reads again.
_WRITER_MEMORY = "2GB"


class Opener:
    def __init__(self, path: Path, file: str, wait_seconds: float, notify: Callable[[str], None]) -> None:
        """`path` is the user's name for the real `file`."""
        self._path, self._file, self._wait_seconds, self._notify = path, file, wait_seconds, notify
        self._marker = Path(f"{file}.waiting")

    @contextmanager
    def connect(self, read_only: bool) -> Iterator[Connection]:
        # By default a large sort would spill beside the database, where anyone could read it.
        with files.spill_folder() as spill, self._connect_when_free(read_only, spill) as connection:
            yield connection

    def yield_to_writers(self) -> None:
        with suppress(OSError):
            for waited in self._waiting():
                is_fresh = abs(time.time() - self._marker.stat().st_mtime) < _MARKER_FRESH_SECONDS
                if not is_fresh or waited >= min(_MAX_YIELD_SECONDS, self._wait_seconds):
                    return

    def _connect_when_free(self, read_only: bool, spill: str) -> Connection:
        config = {**OFFLINE, "python_enable_replacements": False, "temp_directory": spill}
        if not read_only:
            config["memory_limit"] = _WRITER_MEMORY
        while True:
            inode = os.stat(self._file).st_ino
            try:
                # The prefix stops DuckDB from opening a CSV or SQLite file as if it were a database.
                connection = self._when_free(
                    lambda: duckdb.connect(f"duckdb:{self._file}", read_only, config), is_writer=not read_only
                )
            except duckdb.Error as error:
                raise self._open_failure(error) from None
            if os.stat(self._file).st_ino == inode:
                connection.execute("SET enable_progress_bar = false")
                return connection
            connection.close()  # `compact` put a new file in its place meanwhile

    def _when_free(self, attempt: Callable[[], _T], is_writer: bool) -> _T:
        try:
            for waited in self._waiting():
                try:
                    return attempt()
                except duckdb.IOException as error:
                    if "Could not set lock" not in str(error) and "already open in" not in str(error):
                        raise
                if waited >= self._wait_seconds:
                    break
                if is_writer:
                    with suppress(OSError):
                        self._marker.touch()
        finally:
            if is_writer:
                with suppress(OSError):
                    self._marker.unlink()
        raise DatabaseError(
            f"{self._path} is still in use by another process after {waited:.0f} s. "
            "Close any DuckDB client that has it open, and try again"
        )

    def _waiting(self) -> Iterator[float]:
        """The seconds waited so far, with a short sleep between one and the next."""
        started, told = time.monotonic(), False
        while True:
            yield (waited := time.monotonic() - started)
            if waited > _QUIET_WAIT_SECONDS and not told:
                self._notify(f"{self._path} is busy: waiting for another process to finish with it")
                told = True
            time.sleep(random.uniform(0.01, 0.05))

    def _open_failure(self, error: duckdb.Error) -> DatabaseError:
        if isinstance(error, duckdb.ConnectionException):
            return DatabaseError(f"this program has another connection to {self._path}. Close that one first")
        if "not a valid DuckDB" in str(error) or not os.path.isfile(self._file) or not os.path.getsize(self._file):
            return DatabaseError(f"{self._path} is not a graphstore database. It is left as it is; choose another --db")
        if os.path.exists(f"{self._file}.wal") and re.search(r"\bWAL\b|\.wal\b", str(error)):
            return DatabaseError(
                f"cannot open {self._path} with its log: {first_line(error)}. "
                f"If {self._path}.wal was left by another database, move it away and try again"
            )
        return DatabaseError(f"cannot open {self._path}: {first_line(error)}")


def sandbox(connection: Connection, memory_limit: str | None) -> None:
    if memory_limit is not None:
        try:
            connection.execute(f"SET memory_limit = {literal(memory_limit)}")
        except duckdb.Error as error:
            raise DatabaseError(f"cannot work within {memory_limit!r} of memory: {first_line(error)}") from None
    connection.execute(_SANDBOX)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
