"""Commands run in a process of their own, forked ready to go so that a kill lands in the work."""

import multiprocessing
import os
import re
import shutil
import signal
import sys
import time
from contextlib import contextmanager

import duckdb

from graphstore.db.connection import FORMAT_VERSIONS
from tests.support import ROOT, dense, save

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["graphstore.pipeline.ingest", "alembic.command", "duckdb_engine", "pandas", __name__])
LATER_REVISION = f"""
from graphstore.db.migrate import apply_changes

revision, down_revision = "later", "{FORMAT_VERSIONS[-1]}"
NEW_COLUMNS = {{"nodes": {{"energy": ("DOUBLE", "0")}}}}
NEW_TABLES = {{"_buffers": "SELECT model, count(*) AS buffer_count FROM _lifetimes GROUP BY model"}}
DROPPED_TABLES = ()


def upgrade():
    apply_changes(NEW_COLUMNS, NEW_TABLES, DROPPED_TABLES)
"""


def make_zoo(folder, count=8, first_width=2, layers=60):
    for number in range(count):
        save(dense(first_width + number, layers), folder / f"net{number}.onnx")
    return folder


def later_migrations(folder):
    shutil.copytree(ROOT / "migrations", folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "versions/later_format.py").write_text(LATER_REVISION)
    return folder


def released_format(path, version="0001"):
    """As the release of that format left it."""
    from graphstore.db.migrate import build

    with duckdb.connect(path) as connection:
        build(connection, version)
        connection.execute((ROOT / f"tests/releases/format_{version}.sql").read_text())
    return path


def become_later_release(migrations, patch=setattr):
    from graphstore.db import connection as database
    from graphstore.db import migrate

    patch(migrate, "data_dir", lambda name: migrations)
    migrate._changes_of.cache_clear()
    patch(database, "FORMAT_VERSIONS", (*FORMAT_VERSIONS, "later"))


def _command(arguments, log, prepare):
    from graphstore.cli import cli
    from graphstore.pipeline import batch as batching

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored, if the tests run in the background
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    batching._BATCH_BYTES = 100_000  # several commits, even for a small zoo
    if prepare:
        prepare()
    cli(list(map(str, arguments)))


def start(arguments, log, prepare=None):
    log.write_text("")
    process = PROCESSES.Process(target=_command, args=(arguments, log, prepare))
    process.start()
    return process


def finish(arguments, log, prepare=None):
    process = start(arguments, log, prepare)
    process.join()
    return process.exitcode


def pause_after_first_commit(gate):
    """Until the file `gate` exists."""
    from graphstore.pipeline.batch import Batcher

    def report(batcher, outcome, report=Batcher._report):
        while not gate.exists():
            time.sleep(0.01)
        report(batcher, outcome)

    Batcher._report = report


def mark_writes():
    """Logs when each write begins and ends: a locked connection, with any upgrade, or a copy of the file."""
    from graphstore.db.connection import Database

    def marked(method):
        @contextmanager
        def write(*arguments, **options):
            print(f"write begins {time.monotonic()}")
            with method(*arguments, **options) as value:
                yield value
            print(f"write ends {time.monotonic()}")

        return write

    Database.locked, Database.drafting = marked(Database.locked), marked(Database.drafting)


def writes_in(log):
    """When each began, and when each ended."""
    return [list(map(float, re.findall(rf"write {word} (\S+)\n", log.read_text()))) for word in ("begins", "ends")]


def kill_in_a_write(arguments, log, seconds, share):
    """Kills it once `share` of its writes, which last for `seconds` each, is done. False if it was not in one."""
    number, delay = 0, share * sum(seconds)
    while delay > seconds[number]:
        number, delay = number + 1, delay - seconds[number]
    process = start(arguments, log, mark_writes)
    while process.is_alive() and len(writes_in(log)[0]) <= number:
        time.sleep(0.001)
    time.sleep(delay)
    process.kill()
    process.join()
    began, ended = writes_in(log)
    return len(began) > len(ended)
