"""A database of every released format opens whole. Each format_NNNN.sql holds the rows of one, and is never edited."""

import hashlib
import shutil

import duckdb
import pytest

from graphstore import DatabaseError, Store, metadata
from graphstore.db.migrate import build
from tests.durability.victims import become_later_release, later_migrations, released_format
from tests.support import ROOT, dense, save, summary_of

RELEASED = {
    "0001_first_format.py": "1a6c51c16fb83ab3778e8b2db89f0c3dde0ddab930e217e3547c9c475ae3bb95",
    "0002_assumptions_and_variants.py": "895ee628f3562fe3d72b32e8020cd2237beed073bb396e8fd1a0659eb2bc2683",
}
COLUMNS = """SELECT table_name, column_name, data_type
    FROM duckdb_columns() SEMI JOIN duckdb_tables() USING (table_oid)"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return released_format(tmp_path_factory.mktemp("released") / "old.duckdb")


@pytest.fixture
def said():
    return []


@pytest.fixture
def old(released, tmp_path, said):
    return Store(shutil.copy(released, tmp_path / "old.duckdb"), notify=said.append)


def rows_of(store):
    with store.snapshot():
        rows = {table: store.sql(f"FROM {table} ORDER BY ALL") for table in metadata.tables if table != "_graphstore"}
    return {table: result.to_arrow() for table, result in rows.items()}


def assert_whole(store):
    """The dump holds a loop of 3 trips over [batch, 8] x [8, 8], timed at batch 2 and then costed at batch 5."""
    assert not store.doctor()
    summary = summary_of(store, "loop")
    assert (summary["macs"], summary["params"], summary["tags"]) == (3 * 5 * 64, 64, ["kept"])
    assert store.sql("SELECT dims['batch'], macs FROM sweeps").rows == [(2**62, 3 * 2**62 * 64)]
    assert store.query("critical_path", "loop").to_dicts()[-1]["cumulative"] == 2 * 3 * 5 * 64
    store.cost(dims={"batch": 2})
    assert summary_of(store, "loop")["macs"] == 3 * 2 * 64
    assert store.sql("SELECT max(execution_time_us) FROM nodes").scalar() == 7
    assert store.sql("SELECT peak_flops_per_second FROM devices WHERE device = 'mine'").scalar() == 1e9


@pytest.fixture(scope="module")
def second_format(tmp_path_factory):
    return released_format(tmp_path_factory.mktemp("released") / "second.duckdb", "0002")


def test_variants_plans_and_profiles_open_whole(second_format, tmp_path):
    """The dump holds 2 layers of [batch, 8] x [8, 8] at batch 2, its fused int8 variant and its training step."""
    old = Store(shutil.copy(second_format, tmp_path / "old.duckdb"))
    shown = rows_of(old)
    old.tag("net", add="kept")
    assert rows_of(old) == shown
    assert not old.doctor()
    plan = "SELECT runtime, planned_bytes = arena_bytes, persistent_bytes FROM plans"
    assert old.sql(plan).rows == [("ideal", True, 0)]
    assert old.sql("SELECT sum(execution_time_us) FROM profiles WHERE model = 'net'").scalar() == 7 + 5 + 3
    old.cost(dims={"batch": 10})
    macs = dict(old.sql("SELECT model, macs FROM model_summary"))
    # The backward pass has both weights' gradients, and that of the second layer's input.
    assert macs == {"net": 2 * 640, "net@q": 2 * 640, "net@train": 5 * 640}
    old.cost("net", dims={"batch": 2})
    assert old.sql("SELECT matched_time_us, unmatched_time_us FROM profile_totals").rows == [(7 + 5, 3)]


def test_it_opens_whole(old):
    assert_whole(old)


def test_reading_and_merging_show_todays_shape_and_change_nothing(old, store, tmp_path):
    old.path.chmod(0o444)
    before = old.path.read_bytes()
    with old.snapshot():
        assert set(old.summary().columns) == set(store.summary().columns)
        assert old.sql("SELECT DISTINCT phase, kernel_id, link_bytes FROM nodes").rows == [("forward", None, 0)]
        # x until the loop has run, and y from the product on: 5 x 8 floats each.
        assert old.sql("SELECT max(live_bytes) FROM live_bytes('loop')").scalar() == 2 * 160
        assert old.sql("SELECT count(*) FROM roofline('loop', 'h200') WHERE op = 'MatMul'").scalar() == 1
        assert len(old.load("loop").nodes) == 4
    store.merge(old.path)
    assert_whole(store)
    assert old.backup(tmp_path / "copy.duckdb").read_bytes() == old.path.read_bytes() == before


def test_a_write_migrates_says_so_and_loses_nothing(old, said):
    shown = rows_of(old)
    old.tag("loop", add="kept")
    old.tag("loop", add="kept")
    assert [message.partition(". ")[0] for message in said] == [f"Upgraded {old.path} from format 0001 to 0003"]
    assert rows_of(old) == shown
    with duckdb.connect(old.path, read_only=True) as client:
        assert client.sql("SELECT count(*) FROM tensor_lifetimes('loop')").fetchall() != [(0,)]
        assert not client.sql("FROM duckdb_columns() WHERE NOT internal AND comment IS NULL").fetchall()


def test_older_rules_are_pointed_out_until_cost_refreshes_them(old, store, run):
    shutil.copy(old.path, store.path)
    commands = (["doctor"], ["check", "--max", "flops=1G"], ["report"], ["report", "--format", "html"])
    for command in commands:
        assert "older rules: loop. To refresh the numbers: graphstore cost" in run(*command).output
    run("cost")
    assert not any("older rules" in run(*command).output for command in commands[:3])
    assert store.sql("SELECT dims['batch'], macs FROM sweeps").rows == [(2**62, 3 * 2**62 * 64)]


def test_it_opens_whole_through_a_later_migration(old, tmp_path, monkeypatch):
    become_later_release(later_migrations(tmp_path / "migrations"), monkeypatch.setattr)
    added = "SELECT (SELECT sum(energy) FROM nodes), buffer_count FROM _buffers"
    shown = old.sql(added).rows
    old.tag("loop", add="kept")
    assert old.sql("FROM alembic_version").scalar() == "later"
    assert old.sql(added).rows == shown == [(0, len(old.query("tensor_lifetimes", "loop")))]


def test_failed_migration_changes_nothing(old, tmp_path, monkeypatch):
    migrations = later_migrations(tmp_path / "migrations")
    with open(migrations / "versions/later_format.py", "a") as revision:
        revision.write('    apply_changes({}, {}, ["models", "absent"])\n')
    become_later_release(migrations, monkeypatch.setattr)
    with pytest.raises(DatabaseError, match="It is unchanged"):
        old.tag("loop", add="new")
    monkeypatch.undo()
    assert old.sql("FROM alembic_version").scalar() == "0001"
    assert_whole(old)


def test_retired_macros_go_and_the_users_own_stay(store):
    with duckdb.connect(store.path) as client:
        client.execute("""
            CREATE MACRO _retired() AS 1; CREATE MACRO _retired_rows() AS TABLE SELECT 1; CREATE MACRO _mine() AS 7;
            UPDATE _graphstore SET value = if(key = 'library', '0.0.1-0', value || ' _retired _retired_rows')""")
    store.remove([])
    assert not store.sql("FROM duckdb_functions() WHERE starts_with(function_name, '_retired')")
    assert store.sql("SELECT _mine()").scalar() == 7


def test_a_later_releases_library_is_left_alone(store, tmp_path):
    with duckdb.connect(store.path) as client:
        client.execute("UPDATE _graphstore SET value = '10.0.0-0' WHERE key = 'library'")
        client.execute("CREATE OR REPLACE MACRO exact_sum(amount) AS 'later'")
    store.ingest(save(dense(4), tmp_path / "net.onnx"))
    assert store.sql("SELECT exact_sum(macs) FROM op_totals").scalar() == 16
    with duckdb.connect(store.path) as client:
        assert client.sql("SELECT exact_sum(1)").fetchall() == [("later",)]


@pytest.mark.parametrize("name", RELEASED)
def test_released_migration_is_not_edited(name):
    assert hashlib.sha256((ROOT / "migrations/versions" / name).read_text().encode()).hexdigest() == RELEASED[name]


def test_migrations_build_the_schema_and_every_column_has_a_comment(store, tmp_path):
    with duckdb.connect(tmp_path / "migrated.duckdb") as connection:
        build(connection, "head")
    assert sorted(Store(tmp_path / "migrated.duckdb").sql(COLUMNS)) == sorted(store.sql(COLUMNS))
    assert not store.sql(
        "SELECT table_name, column_name FROM duckdb_columns() WHERE NOT internal AND comment IS NULL"
    ).rows
