"""A command that is killed inside a write leaves each model, plan, copy and format wholly old or wholly new.

GRAPHSTORE_KILLS is the number of kills that must land in a write, for each command. With -s, each test says more.
"""

import os
import random
import shutil

import duckdb
import pytest

from graphstore import Store
from graphstore.db import FORMAT_VERSIONS
from graphstore.db.migrate import upgrade
from tests.durability.test_interruptions import models_in
from tests.durability.victims import finish, kill_in_a_write, make_zoo, mark_writes, released_format, writes_in
from tests.support import contents_of, sweep_size

KILLS = int(os.environ.get("GRAPHSTORE_KILLS", sweep_size(1, 2)))
OFFLINE = {"autoinstall_known_extensions": False}
PLANS = """
SELECT model, (alignment, arena_bytes, count(offset_bytes), sum(hash(tensor_id, offset_bytes)))::VARCHAR
FROM plans FULL JOIN plan_offsets USING (model) GROUP BY model, alignment, arena_bytes
"""


@pytest.fixture
def survives(tmp_path):
    """Kills a command on copies of `base`. `state` gives the parts of a database that must each be whole."""

    def check(base, arguments, state):
        log, path = tmp_path / "log", tmp_path / "work" / base.name
        command = [*arguments, "--db", path]

        def reset():
            shutil.rmtree(path.parent, ignore_errors=True)
            shutil.copytree(base.parent, path.parent)

        reset()
        before = state(path)
        assert finish(command, log, mark_writes) == 0
        seconds, after = [end - start for start, end in zip(*writes_in(log))], state(path)
        assert after != before

        rng, kills, landed, unchanged, finished = random.Random(arguments[0]), 0, 0, 0, 0
        while landed < KILLS:
            kills += 1
            assert kills < 3 * KILLS + 30, "the kills do not land in a write"
            reset()
            if kill_in_a_write(command, log, seconds, (landed + rng.random()) / KILLS):
                landed += 1
            else:
                seconds = [0.85 * length for length in seconds]  # it was quicker this time
            found = state(path)
            assert all(found.get(key) in (before.get(key), after.get(key)) for key in {*found, *before})
            unchanged, finished = unchanged + (found == before), finished + (found == after)
            if found != after and kills % 4 == 1:
                assert finish(command, log) == 0 and state(path) == after
        print(f"\n{arguments[0]}: {landed} of {kills} kills in a write; {unchanged} left all old, {finished} all new")

    return check


@pytest.fixture
def zoo(empty_database, tmp_path):
    (tmp_path / "base").mkdir()
    store = Store(shutil.copy(empty_database, tmp_path / "base/zoo.duckdb"))
    store.ingest(make_zoo(tmp_path / "zoo", count=4), jobs=1)
    return store


def test_derive(survives, zoo):
    zoo.derive(["net0", "net1"], "small", weights="fp16", jobs=1)
    survives(zoo.path, ["derive", "--as", "small", "--weights", "int8", "--fuse", "--jobs", 1], models_in)


def test_saved_plan(survives, zoo):
    def state(path):
        return models_in(path) | {f"plan of {model}": plan for model, plan in Store(path).sql(PLANS)}

    zoo.memory_plan("net0", save=True)
    survives(zoo.path, ["plan", "net0", "net1", "--alignment", 64, "--save"], state)


def test_backup_over_an_older_one(survives, zoo, tmp_path):
    def state(path):
        return {"source": models_in(path), "copy": models_in(path.with_name("copy.duckdb"))}

    zoo.backup(tmp_path / "base/copy.duckdb")
    # The database is left as by a crash, with a log that the copy must take in.
    with duckdb.connect(zoo.path, config=OFFLINE) as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; UPDATE nodes SET name = name || '.new'")
    survives(zoo.path, ["backup", tmp_path / "work/copy.duckdb", "--replace"], state)


def _results(tmp_path, scale):
    rows = (f"net{number},{batch},{scale * batch * (1 + number)}" for number in range(6) for batch in (1, 2, 4))
    (path := tmp_path / f"{scale}.csv").write_text("\n".join(["model,batch,latency_ms", *rows]))
    return path


def _rows_of(table, columns):
    return lambda path: {table: Store(path).sql(f"SELECT {columns} FROM {table} ORDER BY ALL").rows}


def test_measure_import(survives, zoo, tmp_path):
    zoo.measure_import(_results(tmp_path, 1), device="d", runtime="r")
    command = ["measure", "import", _results(tmp_path, 2), "--device", "d", "--runtime", "r"]
    survives(zoo.path, command, _rows_of("measurements", "* EXCLUDE (measured_at)"))


def test_calibrate(survives, zoo, tmp_path):
    zoo.ingest(make_zoo(tmp_path / "zoo", count=6), jobs=1)
    zoo.measure_import(_results(tmp_path, 1), device="rtx-4090", runtime="torch")
    survives(zoo.path, ["calibrate", "--jobs", 1], _rows_of("calibrations", "* EXCLUDE (calibrated_at)"))


@pytest.mark.parametrize(("version", "model"), [("0001", "loop"), ("0002", "net")])
def test_migration(survives, tmp_path, version, model):
    def state(path):
        with duckdb.connect(path, read_only=True, config=OFFLINE) as connection:
            columns = "SELECT table_name, column_name, comment FROM duckdb_columns() WHERE NOT internal ORDER BY ALL"
            layout = [connection.sql(query).fetchall() for query in (columns, "FROM alembic_version", "FROM nodes")]
        return {"layout": layout} | models_in(path)

    (tmp_path / "base").mkdir()
    survives(released_format(tmp_path / "base/old.duckdb", version), ["tag", model, "kept"], state)


def test_migration_that_is_committed_but_only_in_the_log(tmp_path):
    """The moment is too short for a few kills to find."""

    crashed, whole = (released_format(tmp_path / name) for name in ("crashed.duckdb", "whole.duckdb"))
    for path in (crashed, whole):
        with duckdb.connect(path, config=OFFLINE) as connection:
            upgrade(connection, FORMAT_VERSIONS[1:])
            if path == crashed:
                connection.execute("PRAGMA disable_checkpoint_on_shutdown")
    assert (tmp_path / "crashed.duckdb.wal").exists()
    for store in (Store(crashed), Store(whole)):
        assert not store.doctor()
        store.tag("loop", add="kept")
    assert contents_of(Store(crashed)) == contents_of(Store(whole))
