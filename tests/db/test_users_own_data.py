"""Whatever the user makes in the database outlives all that we do to it, and stays as private as the file is."""

import os
import random
import shutil
import stat

import duckdb
import pytest

from graphstore import DatabaseError, Store, export
from tests.durability.victims import released_format
from tests.support import dense, save

TYPES = {"INTEGER": "7", "VARCHAR": "'it''s'", "HUGEINT": str(2**100), "DOUBLE[]": "[1.5]", "DATE": "'2020-02-29'"}
OUR_TABLES = ["models", "nodes", "tensors", "edges", "op_totals"]


def execute(store, sql):
    with duckdb.connect(store.path) as client:
        return client.execute(sql).fetchall()


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return {version: released_format(folder / f"{version}.duckdb", version) for version in ("0001", "0002")}


@pytest.fixture
def said():
    return []


@pytest.fixture
def old(released, tmp_path, said):
    return Store(shutil.copy(released["0002"], tmp_path / "old.duckdb"), notify=said.append)


def random_objects(seed):
    """The statements that make them, and the queries that show them."""
    pick = random.Random(seed)
    made = [
        "CREATE SCHEMA mine; CREATE SEQUENCE mine.ids START 5; CREATE MACRO twice(x) AS 2 * x",
        "CREATE TABLE tree (id INTEGER PRIMARY KEY, parent INTEGER REFERENCES tree (id), double_id AS (2 * id))",
        "INSERT INTO tree VALUES (3, NULL); INSERT INTO tree VALUES (2, 3); INSERT INTO tree VALUES (1, 2)",
        "CREATE TABLE a_leaf (id INTEGER REFERENCES tree (id)); INSERT INTO a_leaf VALUES (1)",
    ]
    shown = [
        "FROM tree ORDER BY id",
        "FROM a_leaf",
        "SELECT twice(4), (SELECT start_value FROM duckdb_sequences())",
        "SELECT index_name, table_name, comment FROM duckdb_indexes() ORDER BY ALL",
        *(
            f"SELECT {name}, comment FROM duckdb_{kind}() WHERE comment LIKE 'my %' ORDER BY ALL"
            for kind, name in (("tables", "table_name"), ("views", "view_name"), ("columns", "column_name"))
        ),
    ]
    for number, ours in enumerate(pick.sample(OUR_TABLES, 4)):
        kind, value = pick.choice(list(TYPES.items()))
        table, column = f'{pick.choice(["main", "mine"])}."My table {number}"', f'"my column {number}"'
        made += [
            f"CREATE TABLE {table} (v {kind}); INSERT INTO {table} VALUES ({value}), (NULL)",
            f"COMMENT ON TABLE {table} IS 'my table'",
            f"ALTER TABLE {ours} ADD COLUMN {column} {kind}; UPDATE {ours} SET {column} = {value} WHERE model_id = 1",
            f"COMMENT ON COLUMN {ours}.{column} IS 'my column'; COMMENT ON COLUMN {ours}.model IS 'my words'",
            f"CREATE VIEW view{number} AS FROM {ours} WHERE model_id = 1; COMMENT ON VIEW view{number} IS 'my view'",
            f"CREATE INDEX index{number} ON {ours} (model); COMMENT ON INDEX index{number} IS 'my index'",
        ]
        shown += [f"FROM {table}", f"SELECT DISTINCT {column} FROM view{number}"]
    return made, shown


@pytest.mark.parametrize(("seed", "version"), [(0, "0001"), (1, "0002"), (2, "0002")])
def test_random_objects_outlive_every_write(released, store, tmp_path, seed, version):
    mine = Store(shutil.copy(released[version], tmp_path / "own.duckdb"))
    made, shown = random_objects(seed)
    with duckdb.connect(mine.path) as client:
        for statement in made:
            client.execute(statement)

    def seen(database):
        with duckdb.connect(database.path, read_only=True) as client:
            return [client.execute(query).fetchall() for query in shown]

    before = seen(mine)
    store.ingest(save(dense(4, layers=2000), tmp_path / "other.onnx"))
    mine.cost(dims={"batch": 3})
    mine.merge(store.path)
    mine.remove("other")
    assert seen(mine) == before
    size_before, size_after = mine.compact()
    assert size_after < size_before
    assert seen(mine) == seen(Store(mine.backup(tmp_path / "copy.duckdb"))) == before
    assert not mine.doctor()


@pytest.mark.parametrize(
    ("made", "read", "remedy"),
    [
        ("CREATE TABLE Measurements AS SELECT 7", "FROM measurements", 'TABLE "Measurements" RENAME TO'),
        ("CREATE VIEW kernels AS SELECT 7", "FROM kernels", 'VIEW "kernels" RENAME TO'),
        ("CREATE TABLE plans AS SELECT 7", "FROM plans", 'TABLE "plans" RENAME TO'),
        ("ALTER TABLE nodes ADD phase INTEGER DEFAULT 7", "SELECT max(phase) FROM nodes", 'COLUMN "phase" TO'),
    ],
)
def test_a_name_that_we_need_stays_the_users_until_they_rename_it(released, tmp_path, made, read, remedy):
    old = Store(shutil.copy(released["0001"], tmp_path / "old.duckdb"))
    execute(old, made)
    before = old.path.read_bytes()
    assert old.sql(read).scalar() == 7
    with pytest.raises(DatabaseError, match=remedy) as refusal:
        old.tag("loop", add="new")
    assert old.path.read_bytes() == before and list(tmp_path.iterdir()) == [old.path]
    execute(old, str(refusal.value).rpartition("client: ")[2])
    assert old.tag("loop", add="new") == {"loop": ["kept", "new"]}


def test_an_upgrade_keeps_the_old_file_with_its_permissions(old, said):
    old.path.chmod(0o640)
    before = old.path.read_bytes()
    old.tag("net", add="new")
    (kept,) = old.path.parent.glob("*.bak")
    assert (kept.read_bytes(), mode_of(kept)) == (before, 0o640)
    assert str(kept) in said[0]


def test_what_is_made_beside_a_private_database_is_private(store, tmp_path):
    store.path.chmod(0o600)
    with store._database.locked() as connection:
        connection.execute("CREATE TABLE secret AS SELECT 1")
        assert os.path.getsize(f"{store.path}.wal") and mode_of(f"{store.path}.wal") == 0o600
    with store.snapshot():
        spill = store.sql("SELECT current_setting('temp_directory')").scalar()
        assert mode_of(spill) == 0o700
    assert not os.path.exists(spill) and str(os.getpid()) not in os.path.basename(spill)
    assert mode_of(store.backup(tmp_path / "copy.duckdb")) == 0o600
    store.ingest(save(dense(4), tmp_path / "net.onnx"))
    (tmp_path / "net.json").touch(0o600)
    assert mode_of(export(store, tmp_path / "net.json", "net")[0]) == 0o600


def test_merge_brings_the_users_columns_and_names_their_tables(old, store, said):
    execute(old, "ALTER TABLE models ADD owner VARCHAR DEFAULT 'me'; CREATE TABLE scores AS SELECT 1")
    Store(store.path, notify=said.append).merge(old.path)
    assert store.sql("SELECT DISTINCT owner FROM models").rows == [("me",)]
    assert "not copied: scores." in said[0]


def test_merging_twice_equals_merging_once_and_a_variant_keeps_its_sizes(store, tmp_path):
    other = Store(shutil.copy(store.path, tmp_path / "other.duckdb"))
    for database in (store, other):
        database.ingest(save(dense(4), tmp_path / "m.onnx"))
        database.derive("m", "q", weights="int8")
    other.cost("m@q", dims={"batch": 8})
    for _ in range(2):
        store.merge(other.path)
        rows = store.sql("SELECT model, base_model, macs FROM model_summary").rows
        assert rows == [("m", None, 16), ("m@q", "m", 16), ("other/m@q", "m", 8 * 16)]


@pytest.mark.parametrize(("width", "base"), [(4, "m"), (8, None)])
def test_an_exported_variant_binds_only_to_the_graph_that_it_came_from(store, tmp_path, width, base):
    other = Store(shutil.copy(store.path, tmp_path / "other.duckdb"))
    store.ingest(save(dense(4), tmp_path / "m.onnx"))
    store.derive("m", "q", weights="int8")
    other.ingest(save(dense(width), tmp_path / "m.onnx"))
    other.ingest(export(store, tmp_path / "q.json", "m@q"))
    assert other.sql("SELECT base_model FROM models WHERE model = 'q'").scalar() == base
    other.ingest(save(dense(16), tmp_path / "m.onnx"))
    assert other.sql("SELECT base_model FROM models WHERE model = 'q'").scalar() is None
    other.remove("m")
    assert other.sql("SELECT model, macs FROM model_summary").rows == [("q", 16)]


def test_a_macro_of_an_attached_database_never_answers_for_the_current_one(store, tmp_path):
    store.ingest(save(dense(4), tmp_path / "m.onnx"))
    Store(store.backup(tmp_path / "b.duckdb")).ingest(save(dense(4, layers=3), tmp_path / "m.onnx"))
    shutil.copy(tmp_path / "b.duckdb", tmp_path / "c.duckdb")
    with duckdb.connect(store.path, read_only=True) as client:
        client.execute(f"ATTACH '{tmp_path}/b.duckdb' AS b")
        for query in ("FROM b.node_depths('m')", "FROM b.find_nodes('m', 'x')", "SELECT b.node_id_of('m', 'Relu_1')"):
            with pytest.raises(duckdb.Error, match="Run USE first"):
                client.execute(query).fetchall()
        assert len(client.execute("USE b; FROM b.node_depths('m')").fetchall()) == 6
        with pytest.raises(duckdb.Error, match="copies of one file"):
            client.execute(f"ATTACH '{tmp_path}/c.duckdb' AS c; FROM c.node_depths('m')").fetchall()
