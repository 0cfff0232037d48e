"""SQLAlchemy and pandas read through `Store.engine()`."""

import subprocess
import sys

import pytest
import sqlalchemy as sa

import graphstore
from graphstore import DatabaseError
from tests.support import dense, save


@pytest.fixture
def engine(store, tmp_path):
    store.ingest(save(dense(4), tmp_path / "net.onnx"), dims={"batch": 2**62})
    return store.engine()


def test_select_gives_exact_counts_from_tables_and_views(engine):
    nodes = graphstore.metadata.tables["nodes"]
    summary = sa.Table("model_summary", sa.MetaData(), autoload_with=engine)
    with engine.connect() as connection:
        assert connection.scalar(sa.select(sa.func.sum(nodes.c.macs)).where(nodes.c.op == "MatMul")) == 16 * 2**62
        row = connection.execute(sa.select(summary)).one()
        assert (row.macs, row.dims) == (16 * 2**62, {"batch": 2**62})
        for table in graphstore.metadata.tables.values():
            connection.execute(sa.select(table)).all()
        assert connection.execute(sa.select(nodes.c.input_shapes, nodes.c.attributes)).first() == (
            [[2**62, 4], [4, 4]],
            {},
        )


def test_pandas_reads_a_query_or_a_name(engine):
    pd = pytest.importorskip("pandas")
    assert list(pd.read_sql("SELECT op FROM nodes ORDER BY node_id", engine)["op"]) == ["MatMul", "Relu"]
    assert list(pd.read_sql("model_summary", engine)["params"]) == [16]


def test_it_cannot_write_and_frees_the_file_when_closed(engine, store, tmp_path):
    first, second = engine.connect(), engine.connect()
    for statement in ("DELETE FROM nodes", f"COPY nodes TO '{tmp_path}/nodes.csv'"):
        with pytest.raises(sa.exc.DBAPIError):
            first.exec_driver_sql(statement)
        first.rollback()
    first.close()
    with pytest.raises(DatabaseError, match="Close that first"):
        store.tag("net", add="new")
    second.close()
    assert store.tag("net", add="new") == {"net": ["new"]}


def test_everyday_commands_do_not_import_sqlalchemy(store, tmp_path):
    script = f"""
import sys, graphstore
store = graphstore.Store({str(store.path)!r})
store.ingest({str(save(dense(4), tmp_path / "net.onnx"))!r})
store.query("hotspots", "net")
sys.exit("sqlalchemy" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
