"""Short-lived connections to one file, which is created or upgraded as need be. Each opens late and closes early."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import BinaryIO

import duckdb
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import FORMAT_VERSIONS, HOW_TO_BEGIN, files, library
from graphstore.db.opening import OFFLINE, Opener, first_line, sandbox
from graphstore.db.ownership import clash_text
from graphstore.db.sharing import OpenFile, Turns, lasting_read_lock
from graphstore.db.statement import interrupts_raised
from graphstore.errors import DatabaseError

DEFAULT_WAIT_SECONDS = 600.0

# Left to itself, a later DuckDB would write files that the oldest one we support cannot read.
STORAGE_VERSION = "v2.0.0"
_WRITE_FAILURES = (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException)
_TURNS: dict[str, Turns] = {}


class _Cursors:
    """One thread's cursors. They are made late and used again, since showing an older format takes a while."""

    def __init__(self, opened: OpenFile, closing: ExitStack) -> None:
        self.opened = opened
        # What the user must rename, if anything.
        self.clash: str | None = None
        self._closing = closing
        self._spare: list[Connection] = []

    @cached_property
    def shared(self) -> Connection:
        return self._take()

    @contextmanager
    def own(self) -> Iterator[Connection]:
        yield (cursor := self._take())
        self._spare.append(cursor)

    def _take(self) -> Connection:
        if self._spare:
            return self._spare.pop()
        cursor, version = self._closing.enter_context(self.opened.connection.cursor()), self.opened.format_version
        if version != FORMAT_VERSIONS[-1] or not library.is_installed(cursor):
            from graphstore.db.migrate import clashes, show_as_current

            taken = clashes(cursor, revisions := _revisions_after(version))
            self.clash = clash_text(taken) if taken else None
            show_as_current(cursor, revisions, taken)
        return cursor


class _Reading(threading.local):
    def __init__(self) -> None:
        self.held: dict[str, _Cursors] = {}
        # The file of each connection that `lending` has open.
        self.lent: list[str] = []


_READING = _Reading()


class Database:
    def __init__(
        self,
        path: Path,
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
        notify: Callable[[str], None] | None = None,
        memory_limit: str | None = None,
    ) -> None:
        self.path = path
        self._file = os.path.realpath(path)
        self._wait_seconds = wait_seconds
        self.notify = notify or (lambda message: None)
        self._opener = Opener(path, self._file, wait_seconds, self.notify)
        self._turns = _TURNS.setdefault(self._file, Turns())
        self._is_checked = self._has_warned = False
        self._memory_limit = memory_limit

    def like(self, path: Path) -> "Database":
        """Another file, waited for in the same way."""
        return Database(path, self._wait_seconds, self.notify)

    def within(self, memory_limit: str | None) -> "Database":
        """The same file, read with at most this much memory."""
        if memory_limit in (None, self._memory_limit):
            return self
        if self._file in _READING.held or self._file in _READING.lent:
            raise DatabaseError(
                "a memory limit cannot be set inside snapshot(), stream() or engine(). Leave that first"
            )
        return Database(self.path, self._wait_seconds, self.notify, memory_limit)

    def exists(self) -> bool:
        return os.path.exists(self._file)

    @contextmanager
    def reading(self, shared: bool = True) -> Iterator[Connection]:
        """A sandboxed read-only connection, which shows any format as today's and never changes the file.

        Nested uses see one state, and unless told share one cursor.
        """
        with self._held() as cursors, nullcontext(cursors.shared) if shared else cursors.own() as connection:
            if cursors.clash and not self._has_warned:
                self._has_warned = True
                self.notify(f"Warning: in {self.path}, {cursors.clash}")
            try:
                yield connection
            except (duckdb.BinderException, duckdb.CatalogException):
                if cursors.clash:
                    raise DatabaseError(f"in {self.path}, {cursors.clash}") from None
                raise

    def require_no_clash(self) -> None:
        """For a reader that must not take the user's tables for ours."""
        with self._held() as cursors:
            if cursors.shared and cursors.clash:
                raise DatabaseError(f"in {self.path}, {cursors.clash}")

    @contextmanager
    def lending(self) -> Iterator[Connection]:
        """Like `reading`, for a connection that the user closes: in any order, and from any thread."""
        with self._cursors() as cursors, ExitStack() as closing:
            _READING.lent.append(self._file)
            closing.callback(_READING.lent.remove, self._file)
            yield cursors.shared

    @contextmanager
    def content(self) -> Iterator[BinaryIO]:
        """The file itself, which nobody can change until the block ends."""
        with self._held() as cursors:
            yield cursors.opened.content

    @contextmanager
    def writing(self, create: bool = True) -> Iterator[Connection]:
        """One transaction: committed if the block ends normally, otherwise without a trace."""
        with self.locked(create) as connection:
            connection.begin()
            self._refresh_library(connection)
            yield connection
            connection.commit()

    @contextmanager
    def locked(self, create: bool = True) -> Iterator[Connection]:
        """The only connection to the file, outside any transaction. An older format is upgraded first."""
        if not create:
            self._require()
        if self._file in _READING.held:
            raise DatabaseError(f"cannot write to {self.path} inside snapshot() or stream(). Leave that first")
        if self._file in _READING.lent:
            raise DatabaseError(f"cannot write to {self.path} while a connection of engine() is open. Close that first")
        self.prepare()
        # Closing any descriptor of the file drops DuckDB's lock, so ours is closed last.
        with self._turns.writing(), self.write_errors(), ExitStack() as last, self._opener.connect(False) as connection:
            if (version := self._format_version(connection)) != FORMAT_VERSIONS[-1]:
                self._upgrade(connection, version, last.enter_context(open(self._file, "rb")))
            with files.log_beside(self._file):
                yield connection

    def prepare(self) -> None:
        """Creates the file if need be. Anyone else's is refused before it is ever opened for writing."""
        if not self.exists():
            self._create()
            self._is_checked = True
        elif not self._is_checked and self._file not in _READING.held:
            with self._turns.reading(self._open):
                self._is_checked = True

    @contextmanager
    def write_errors(self) -> Iterator[None]:
        try:
            with interrupts_raised():
                yield
        except (*_WRITE_FAILURES, OSError) as error:
            raise DatabaseError(
                f"cannot write to {self.path}: {first_line(error)}. What was stored before is intact. "
                "Check the free space and the permissions, then run the command again"
            ) from None
        except duckdb.ConstraintException as error:
            raise DatabaseError(
                f"a constraint that was added to {self.path} refuses the write: {first_line(error)}. "
                "What was stored before is intact"
            ) from None

    @contextmanager
    def drafting(self, replace: bool = False) -> Iterator[str]:
        """A name to build the file under, so that a crash never leaves half a database in its place."""
        with self.write_errors(), files.draft_beside(self._file, ".new") as draft:
            yield draft
            if os.path.exists(f"{self._file}.wal") and (replace or not self.exists()):
                self._set_log_aside()
            (os.replace if replace else files.publish)(draft, self._file)

    def _set_log_aside(self) -> None:
        """DuckDB would replay it into the new file. It is kept, since its database may only have been moved."""
        aside = f"{self._file}.{uuid.uuid4().hex[:8]}.orphaned-wal"
        with suppress(FileNotFoundError):
            os.rename(f"{self._file}.wal", aside)
            self.notify(
                f"{self.path}.wal was the log of an earlier database, and is now {aside}. "
                "If that database was moved, put the log beside it as NAME.wal; otherwise delete it"
            )

    def _require(self) -> None:
        if not self.exists():
            raise DatabaseError(f"there is no database at {self.path}. {HOW_TO_BEGIN}")

    @contextmanager
    def _held(self) -> Iterator[_Cursors]:
        if self._file in _READING.held:
            yield _READING.held[self._file]
            return
        with self._cursors() as cursors:
            try:
                yield _READING.held.setdefault(self._file, cursors)
            finally:
                del _READING.held[self._file]

    @contextmanager
    def _cursors(self) -> Iterator[_Cursors]:
        self._require()
        self._opener.yield_to_writers()
        with interrupts_raised(), self._turns.reading(self._open, self._memory_limit) as opened, ExitStack() as closing:
            yield _Cursors(opened, closing)

    @contextmanager
    def _open(self) -> Iterator[OpenFile]:
        with (
            self._opener.connect(read_only=True) as connection,
            open(self._file, "rb") as file,
            lasting_read_lock(file),
        ):
            version = self._format_version(connection)
            sandbox(connection, self._memory_limit)
            yield OpenFile(connection, version, file)

    def _refuse_clashes(self, connection: Connection, revisions: Sequence[str]) -> None:
        from graphstore.db.migrate import clashes

        if taken := clashes(connection, revisions):
            raise DatabaseError(f"{self.path} is unchanged, since {clash_text(taken)}")

    def _refresh_library(self, connection: Connection) -> None:
        if library.is_installed(connection):
            return
        if library.is_later(connection):
            library.install_temporarily(connection)
        else:
            self._refuse_clashes(connection, ())
            library.install(connection)

    def _upgrade(self, connection: Connection, version: str, content: BinaryIO) -> None:
        from graphstore.db.migrate import upgrade

        self._refuse_clashes(connection, revisions := _revisions_after(version))
        connection.execute("CHECKPOINT")  # folds in the log of a crashed writer
        names = (f"{self._file}.format-{version}{'' if number == 1 else f'.{number}'}.bak" for number in count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        with files.draft_beside(kept, ".new") as draft:
            files.write_copy(content, draft)
            files.copy_access(os.stat(self._file), draft)
            files.publish(draft, kept)
        try:
            with interrupts_raised(), files.log_beside(self._file):
                upgrade(connection, revisions)
        except duckdb.Error as error:
            if isinstance(error, _WRITE_FAILURES):
                advice = "Check the free space and the permissions"
            else:
                os.unlink(kept)
                advice = "If that names something of your own, rename or drop it in a DuckDB client"
            raise DatabaseError(
                f"{self.path} is in an older format and could not be upgraded ({first_line(error)}). "
                f"It is unchanged. {advice}"
            ) from None
        self.notify(
            f"Upgraded {self.path} from format {version} to {FORMAT_VERSIONS[-1]}. "
            f"Older releases of graphstore can no longer open it, so the file as it was is kept as {kept}"
        )

    def _create(self) -> None:
        from graphstore.db.schema import creation_sql

        config = {**OFFLINE, "storage_compatibility_version": STORAGE_VERSION}
        with self.drafting() as draft, duckdb.connect(draft, config=config) as connection:
            connection.begin()
            connection.execute(creation_sql())
            library.install(connection)
            connection.commit()
            connection.execute("CHECKPOINT")

    def _format_version(self, connection: Connection) -> str:
        try:
            connection.execute("FROM _graphstore LIMIT 0")
            ((version,),) = connection.execute("SELECT version_num FROM alembic_version").fetchall()
        except (duckdb.CatalogException, duckdb.BinderException, ValueError):
            raise DatabaseError(
                f"{self.path} is a DuckDB database, but not graphstore's. It is left as it is; choose another --db"
            ) from None
        if version not in FORMAT_VERSIONS:
            raise DatabaseError(
                f"{self.path} was written by a newer graphstore (format {version}; this one reads up to "
                f"{FORMAT_VERSIONS[-1]}). Upgrade graphstore to open it"
            )
        return version


def _revisions_after(version: str) -> Sequence[str]:
    return FORMAT_VERSIONS[FORMAT_VERSIONS.index(version) + 1 :]
