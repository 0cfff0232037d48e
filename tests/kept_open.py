"""Keeps a database open from one read to the next, since starting DuckDB takes longer than most tests' own work.

It is closed before anything else could need the file. The tests of locking and of crashes open it for each read, as
users do, and so does every test when GRAPHSTORE_TEST_ALL is set.
"""

import os
import subprocess
from contextlib import ExitStack

import duckdb
import pytest

from graphstore.db.connection import Database
from graphstore.db.sharing import Turns

FOLDERS = {"analysis", "diff", "edge", "formats", "ops", "pipeline", "prediction", "queries", "report", "rewrites"}


class LastRead:
    def __init__(self):
        self._reader, self._state = ExitStack(), None

    def keep(self, database):
        """A test may have copied another file over it meanwhile."""
        if database._memory_limit or not database.exists():
            self.close()
            return
        status = os.stat(database._file)
        state = (database._file, status.st_ino, status.st_size, status.st_ctime_ns)
        if state != self._state:
            self.close()
            self._reader.enter_context(database._turns.reading(database._open))
            self._state = state

    def close(self, *_):
        self._state = None
        self._reader.close()

    def close_for_file(self, path=None, *_):
        if path:
            self.close()


@pytest.fixture(scope="module", autouse=True)
def kept_open(request):
    last = LastRead()
    with pytest.MonkeyPatch.context() as patch:

        def before(owner, name, step):
            original = getattr(owner, name)

            def both(*arguments, **options):
                step(*arguments)
                return original(*arguments, **options)

            patch.setattr(owner, name, both)

        if request.path.parent.name in FOLDERS and not os.environ.get("GRAPHSTORE_TEST_ALL"):
            before(Database, "_cursors", last.keep)
            before(Turns, "writing", last.close)
            before(subprocess.Popen, "__init__", last.close)
            before(duckdb, "connect", last.close_for_file)
        yield
    last.close()
