"""Measurements come in from a table or a run, and last."""

import shutil

import pytest

from graphstore import GraphstoreError, Store, export
from tests.prediction.conftest import fixed_size, mlp
from tests.support import dense, save

ROWS = "SELECT model, device, runtime, dims, settings, metric, value, note, is_stale FROM measurements ORDER BY ALL"
RESULTS = "model,batch_size,threads,latency_ms,top1,who\nash,8,1,4,70,me\nash,8,4,2,70,\nyew,1,1,9,60,\n"
FLAGS = ("--device", "pi5", "--runtime", "litert")


def test_each_column_has_its_role_and_importing_twice_adds_nothing(forest, run, sheet):
    for counts in ("4 added, 0 replaced, 0 unchanged", "0 added, 0 replaced, 4 unchanged"):
        output = run("measure", "import", sheet(RESULTS), *FLAGS, "--by", "threads").output
        assert counts in output and "'yew', so this is left out: row 4" in output
    owner = ("ash", "pi5", "litert", {"batch": 8})
    assert forest.sql(ROWS).rows == [
        (*owner, {"threads": "1"}, "latency_ms", 4, "who: me", False),
        (*owner, {"threads": "1"}, "top1", 70, "who: me", False),
        (*owner, {"threads": "4"}, "latency_ms", 2, None, False),
        (*owner, {"threads": "4"}, "top1", 70, None, False),
    ]
    assert "measure import" in run("sql", f"FROM '{sheet(RESULTS)}'", status=1).output


def test_rows_of_one_run_are_repeats_only_if_nothing_else_differs(forest, sheet):
    with pytest.raises(GraphstoreError, match=r"row 3: .* --by threads"):
        forest.measure_import(sheet(RESULTS), device="pi5", runtime="litert")
    with pytest.raises(GraphstoreError, match="a latency needs a device"):
        forest.measure_import(sheet(RESULTS), by="threads")
    forest.measure_import(sheet("model,latency_ms\nash,1\nash,2\nash.onnx,9\n"), device="pi5", runtime="litert")
    assert forest.sql("SELECT value, spread FROM measurements").rows == [(2, 5.5 - 1.5)]


def test_they_go_stale_with_their_graph_and_return_with_it(forest, sheet):
    forest.derive("ash", "q", weights="int8")
    forest.measure_import(path := sheet("model,top1\nash,70\nash@q,69\n"))
    stale = "SELECT list(is_stale), (SELECT count(*) FROM model_metrics()) FROM measurements"
    forest.cost(["ash", "ash@q"], dims={"batch": 4})
    assert forest.sql(stale).rows == [([False, False], 2)]
    forest.add(mlp(32), name="ash", replace=True)
    forest.measure_import(path)
    assert forest.sql(stale).rows == [([True, True], 0)]
    forest.add(mlp(64), name="ash", replace=True)
    assert forest.sql(stale).rows == [([False, False], 2)]


def test_merge_and_export_keep_them(forest, sheet, tmp_path, empty_database):
    forest.measure_import(sheet(RESULTS), device="pi5", runtime="litert", by="threads")
    merged, ingested = (Store(shutil.copy(empty_database, tmp_path / name)) for name in ("a.duckdb", "b.duckdb"))
    for _ in range(2):
        merged.merge(forest.path)
        ingested.ingest(export(forest, tmp_path / "ash.json", "ash"))
    assert merged.sql(ROWS).rows == ingested.sql(ROWS).rows == forest.sql(ROWS).rows
    assert tmp_path / "tables/measurements.parquet" in export(forest, tmp_path / "tables", format="parquet")


def test_a_run_makes_up_the_missing_weights_and_takes_other_sizes(store, run, tmp_path):
    pytest.importorskip("onnxruntime")
    store.ingest([fixed_size(tmp_path / "image.onnx"), save(dense(4), tmp_path / "changed.onnx")])
    store.add(mlp(8), name="built")
    save(dense(8), tmp_path / "changed.onnx")
    output = run("measure", "run", "--device", "here", "--threads", 1, "--dim", "batch=2", status=1).output
    assert "is not the graph that is stored" in output and "passed over built" in output
    ((model, _, runtime, dims, settings, _, value, note, _),) = store.sql(ROWS)
    assert (model, runtime, dims, settings) == ("image", "onnxruntime", {"batch": 2}, {"threads": "1"})
    assert value > 0 and "random weights" in note


def test_a_fixed_batch_and_image_size_can_be_changed_where_the_graph_follows(store, run, tmp_path):
    rigid = "s = Constant<value_ints=[1, 8]>() y = Reshape(p, s)"
    store.ingest([fixed_size(tmp_path / "free.onnx"), fixed_size(tmp_path / "rigid.onnx", rigid)])
    swept = store.sweep("free", dims={"batch": [1, 4], "height": 32}).to_dicts()
    assert [(row["dims"]["batch"], row["macs"]) for row in swept] == [(1, 2 * 6144), (4, 8 * 6144)]
    assert "its file fixes batch=1" in run("sweep", "rigid", "--dim", "batch=2,4", status=1).output
    assert "--input-shape" in run("sweep", "free", "--dim", "seq=2,4", status=1).output
    free, rigid = store.predict(device="rtx-4090", runtime="torch", dims={"batch": 4}).to_dicts()
    assert free["latency_ms"] > 0 and rigid["latency_ms"] is None and "fixes batch=1" in rigid["note"]
    assert store.fit("free", capacity=10**6).to_dicts()[0]["batch"] > 1
    assert "not resized: rigid" in run("cost", "--dim", "batch=4").output
    assert store.sql("SELECT dims, macs FROM model_summary").rows == [({"batch": 4}, 4 * 6144), ({}, 6144)]
    store.cost(dims={"batch": 1})
    assert store.sql("SELECT dims, macs FROM model_summary").rows == [({}, 6144), ({}, 6144)]
