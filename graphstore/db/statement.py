"""Runs the user's SQL within its limits, and turns DuckDB's errors into ours."""

import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.errors import QueryError

Parameters = Sequence[Any] | Mapping[str, Any] | None
_T = TypeVar("_T")
_ROWS_PER_FETCH = 2048
_ROWS_PER_BATCH = 65_536
_POLL_SECONDS = 0.1
_RESULTS_FILE = re.compile(r"Table with name .*\.(csv|tsv|json|parquet)\b")


class Limits:
    """What one query may use. Only time in DuckDB counts, not that of whoever reads the rows."""

    def __init__(
        self, timeout: float | None = None, max_rows: int | None = None, cancelled: threading.Event | None = None
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise QueryError(f"the time limit must be more than 0 seconds, not {timeout}")
        if max_rows is not None and max_rows < 0:
            raise QueryError(f"the row limit must be 0 or more, not {max_rows}")
        self.timeout, self.max_rows, self._cancelled = timeout, max_rows, cancelled
        self._spent_seconds = 0.0

    def check_rows(self, count: int) -> None:
        if self.max_rows is not None and count > self.max_rows:
            raise QueryError(
                f"the result has more rows than the limit of {self.max_rows:,}. Add a LIMIT, or raise --max-rows"
            )

    def run(self, connection: Connection, work: Callable[[], _T]) -> _T:
        """DuckDB sees Ctrl-C only between its tasks, and one task may be the whole query. So this thread only waits."""
        began = time.monotonic() - self._spent_seconds
        with ThreadPoolExecutor(1) as executor:
            self._check_time(self._spent_seconds)
            future = executor.submit(work)
            try:
                while wait([future], _POLL_SECONDS).not_done:
                    self._check_time(time.monotonic() - began)
            finally:
                while not future.done():
                    connection.interrupt()
                    wait([future], _POLL_SECONDS)
            self._spent_seconds = time.monotonic() - began
            return future.result()

    def _check_time(self, seconds: float) -> None:
        if self._cancelled and self._cancelled.is_set():
            raise QueryError("the query was cancelled")
        if self.timeout is not None and seconds > self.timeout:
            raise QueryError(
                f"the query was stopped at the time limit of {self.timeout:g} s. Narrow it, or raise --timeout"
            )


class RowStream:
    """A running query. Read either `rows` or `batches()`, once."""

    def __init__(
        self, connection: Connection, query: str, parameters: Parameters, limits: Limits | None = None
    ) -> None:
        _require_statement(connection, query)
        self._limits = limits or Limits()
        self._cursor = self._limits.run(connection, lambda: connection.execute(query, parameters))
        self.columns: list[str] = [column[0] for column in self._cursor.description or ()]

    @property
    def rows(self) -> Iterator[tuple[Any, ...]]:
        limits, count = self._limits, 0
        while self.columns and (chunk := limits.run(self._cursor, self._fetch)):
            yield from chunk if limits.max_rows is None else chunk[: limits.max_rows - count]
            limits.check_rows(count := count + len(chunk))

    def _fetch(self) -> list[tuple[Any, ...]]:
        try:
            return self._cursor.fetchmany(_ROWS_PER_FETCH)
        except OverflowError as error:
            raise QueryError(f"a value is too large for Python ({error}). Cast it to VARCHAR") from None

    def batches(self) -> Any:
        """A pyarrow RecordBatchReader."""
        if self._limits.timeout is not None or self._limits.max_rows is not None:
            raise QueryError("batches() cannot keep a limit on time or rows. Read `rows`, or use Store.sql")
        with warnings.catch_warnings(action="ignore"):  # about one extra copy of each batch
            return self._cursor.to_arrow_reader(_ROWS_PER_BATCH)


def memory_text(max_memory: int | str | None) -> str | None:
    """As DuckDB's setting is spelled."""
    if isinstance(max_memory, int) and max_memory <= 0:
        raise QueryError(f"the memory limit must be more than 0 bytes, not {max_memory}")
    return f"{max_memory}B" if isinstance(max_memory, int) else max_memory


@contextmanager
def interrupts_raised() -> Iterator[None]:
    """DuckDB reports Ctrl-C as an error of its own."""
    try:
        yield
    except (duckdb.Error, RuntimeError) as error:
        if isinstance(error, duckdb.InterruptException) or str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


@contextmanager
def query_errors(connection: Connection) -> Iterator[None]:
    try:
        with interrupts_raised():
            yield
    except KeyboardInterrupt:
        connection.interrupt()
        raise
    except duckdb.Error as error:
        # While rows are being fetched, DuckDB wraps the error in another.
        if isinstance(error, duckdb.OutOfMemoryException) or "\nError: Out of Memory Error" in str(error):
            cause = str(error).partition("Out of Memory Error: ")[2].partition("\n")[0]
            raise QueryError(
                f"the query was stopped at the memory limit: {cause}. Narrow it, or raise --max-memory"
            ) from None
        message = str(error).removeprefix("Invalid Input Error: ")
        if isinstance(error, duckdb.PermissionException) or _RESULTS_FILE.search(message.partition("\n")[0]):
            message += "\nSQL can reach no file. To store a table of results: graphstore measure import FILE"
        raise QueryError(message) from None


def arrow_table_of(connection: Connection, query: str, parameters: Parameters, limits: Limits) -> Any:
    def run() -> Any:
        relation = connection.sql(query, params=parameters)
        if relation is None:  # a statement such as CREATE TEMP TABLE gives no rows
            return connection.sql("SELECT true AS done").to_arrow_table()
        if limits.max_rows is None:
            return relation.to_arrow_table()
        # A subquery would rename columns that share a name.
        return relation.limit(limits.max_rows + 1).to_arrow_table().rename_columns(relation.columns)

    _require_statement(connection, query)
    table = limits.run(connection, run)
    limits.check_rows(len(table))
    return table


def _require_statement(connection: Connection, query: str) -> None:
    if not connection.extract_statements(query):
        raise QueryError("there is no SQL to run")
