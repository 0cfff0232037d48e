"""Backups, logs left behind, threads, pagers and failed writes."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from graphstore import DatabaseError, Store
from graphstore.db import definitions, library
from tests.support import COMMAND, dense, save


def crash_with_a_log(path):
    with duckdb.connect(path) as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; CREATE TABLE notes AS SELECT 'mine' AS note")
    assert os.path.exists(f"{path}.wal")


def test_backup_is_one_whole_file_and_overwrites_only_when_told(store, run, tmp_path):
    store.ingest(save(dense(4), tmp_path / "net.onnx"))
    crash_with_a_log(store.path)
    run("backup", copy := tmp_path / "copies/copy.duckdb")
    assert os.listdir(copy.parent) == ["copy.duckdb"]
    assert Store(copy).sql("SELECT macs, note FROM model_summary, notes").rows == [(16, "mine")]
    assert "exists already" in run("backup", copy, status=1).stderr
    assert "itself" in run("backup", store.path, "--replace", status=1).stderr
    store.remove("net")
    assert not Store(store.backup(copy, replace=True)).summary()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a lock that outlasts a close")
def test_copying_inside_a_snapshot_keeps_writers_out(store, tmp_path):
    write = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with store.snapshot():
        store.backup(tmp_path / "a.duckdb")
        shutil.copy(store.path, tmp_path / "b.duckdb")
        assert (
            b"BlockingIOError" in subprocess.run([sys.executable, "-c", write, store.path], capture_output=True).stderr
        )
    subprocess.run([sys.executable, "-c", write, store.path], check=True)


def test_log_of_a_deleted_database_is_set_aside(store, run, tmp_path):
    crash_with_a_log(store.path)
    store.path.unlink()
    assert "log of an earlier database" in run("ingest", save(dense(4), tmp_path / "net.onnx")).stderr
    assert store.sql("SELECT macs FROM model_summary").scalar() == 16
    assert len(list(tmp_path.glob("*.orphaned-wal"))) == 1


def test_storage_version_is_pinned(store):
    store.compact()
    assert store.sql("SELECT tags['storage_version'] FROM duckdb_databases() WHERE NOT internal").scalar() == "v2.0.0+"


def test_threads_read_at_the_same_time_and_write_in_turn(store):
    together = threading.Barrier(3)

    def work(number):
        with store.snapshot():
            together.wait(timeout=30)
            assert not store.summary()
            with pytest.raises(DatabaseError, match="inside snapshot"):
                store.remove([])
        store.set_device(f"chip{number}", peak_flops_per_second={"int8": 1}, memory_bytes_per_second=1)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert store.sql("SELECT count(*) FROM devices WHERE NOT is_shipped").scalar() == 3


def test_an_open_pager_keeps_no_writer_waiting(store):
    command = [*COMMAND, "sql", "FROM range(50000)", "--format", "csv", "--db", store.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\n"
        Store(store.path, wait_seconds=30).remove([])
        assert process.poll() is None
        assert list(map(int, process.stdout)) == list(range(50000))


@pytest.mark.skipif(os.name != "posix", reason="needs ulimit")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_short_is_an_error(unbuffered, store, tmp_path):
    command = [
        "sh",
        "-c",
        'ulimit -f 1; exec "$@"',
        "sh",
        *COMMAND,
        "sql",
        "SELECT repeat('a', 5000)",
        "--db",
        store.path,
    ]
    with open(tmp_path / "out", "w") as out:
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, env=environment)
    assert done.returncode == 1
    assert done.stderr == "Error: cannot write to standard output: File too large. It is cut short\n"


def test_ctrl_c_inside_duckdb_is_an_interruption(run, monkeypatch):
    def interrupted(connection):
        raise RuntimeError("Query interrupted")  # as DuckDB's client reports it

    monkeypatch.setattr(library, "is_installed", interrupted)
    assert "Interrupted" in run("rm", "net", status=130).stderr


def test_library_needs_no_blank_line_between_statements(monkeypatch):
    text = "{0} MACRO a() AS ';';\n-- Two.\n{0} VIEW b AS SELECT 2;\n{0} MACRO c() AS 3;".format("CREATE OR REPLACE")
    monkeypatch.setattr(definitions, "query_files", lambda: {"00_test": text})
    found = definitions.definitions.__wrapped__().values()
    assert [(d.name, d.purpose, d.sql[-3:]) for d in found] == [
        ("a", "", "';'"),
        ("b", "Two.", "T 2"),
        ("c", "", "S 3"),
    ]
