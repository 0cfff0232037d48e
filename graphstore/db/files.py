"""The files that are made beside a database. None is ever open to more people than the database is."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO


@contextmanager
def draft_beside(path: str, suffix: str) -> Iterator[str]:
    """A name to build a file under, in a private folder that is removed afterwards."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    # DuckDB takes what follows a "?" in a path for options.
    with tempfile.TemporaryDirectory(
        suffix, f"{name.partition('?')[0]}.", folder, ignore_cleanup_errors=True
    ) as private:
        yield os.path.join(private, "draft.duckdb")


@contextmanager
def spill_folder() -> Iterator[str]:
    """Where DuckDB may put what does not fit in memory. With no temporary folder it is empty, which means nowhere."""
    with ExitStack() as closing:
        folder = ""
        with suppress(OSError):
            folder = closing.enter_context(tempfile.TemporaryDirectory("", "graphstore-", ignore_cleanup_errors=True))
        yield folder


def copy_access(original: os.stat_result, path: str) -> None:
    """Gives `path` the original's owner, group and permissions. Where the group cannot be had, it gets none."""
    mode = stat.S_IMODE(original.st_mode) | stat.S_IWUSR
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, original.st_gid)
            os.chown(path, original.st_uid, -1)
        if os.stat(path).st_gid != original.st_gid:
            mode &= ~stat.S_IRWXG
    os.chmod(path, mode)


def write_copy(content: BinaryIO, path: str) -> None:
    with open(path, "wb") as copy:
        content.seek(0)
        shutil.copyfileobj(content, copy)
        copy.flush()
        os.fsync(copy.fileno())


@contextmanager
def log_beside(database: str) -> Iterator[None]:
    """For the holder of the write lock. DuckDB would create the log, which holds whole rows, by the umask alone."""
    log = f"{database}.wal"
    with suppress(OSError):
        os.close(os.open(log, os.O_CREAT | os.O_EXCL | os.O_WRONLY, stat.S_IRUSR | stat.S_IWUSR))
        copy_access(os.stat(database), log)
    try:
        yield
    finally:
        with suppress(OSError):
            if not os.path.getsize(log):
                os.unlink(log)


def publish(draft: str, path: str) -> None:
    """Unlike a rename, a link never replaces a file that another process has just made."""
    try:
        os.link(draft, path)
    except OSError:
        if not os.path.exists(path):  # a file system with no links
            os.rename(draft, path)
