"""The other views and macros, on graphs small enough to work out by hand."""

import json

import duckdb
import pytest

from graphstore import QueryError
from graphstore.db import library
from graphstore.db.definitions import public_definitions
from tests.support import dense, onnx_model, save, weight


@pytest.fixture
def add(store, tmp_path):
    def add(name, text, *weights):
        store.ingest(save(onnx_model(text, weights) if isinstance(text, str) else text, tmp_path / f"{name}.onnx"))

    return add


def columns(result, *names):
    return [tuple(row[name] for name in names) for row in result.to_dicts()]


@pytest.mark.parametrize("name", public_definitions())
def test_definition_is_documented_and_its_example_runs(name, demo_store):
    definition = public_definitions()[name]
    assert definition.purpose and name in definition.example
    with demo_store.snapshot():
        demo_store.sql(definition.example)
        if definition.kind != "VIEW":
            query = "SELECT parameters FROM duckdb_functions() WHERE function_name = ?"
            assert demo_store.sql(query, [name]).scalar() == list(definition.arguments)
        if definition.kind != "MACRO":
            samples = {"model": "resnet50", "device": "t4", "supported": ["Conv"], "measure": "flops"}
            samples |= {"tag": "demo", "variants": True, "ignore_folded": True}
            samples["pattern"] = ["Conv"] if name == "match_chains" else "conv"
            samples |= {"runtime": None, "settings": None, "models": None, "x": "params", "y": "flops"}
            samples["device"] = "rtx-4090" if name.startswith("predicted") else "t4"
            result = demo_store.query(name, **{key: samples.get(key, 3) for key in definition.arguments})
            assert result.columns == list(definition.columns)


def test_library_works_from_a_plain_client(demo_store):
    with duckdb.connect(demo_store.path, read_only=True) as connection:
        stored = connection.sql("SELECT depth FROM model_summary WHERE model = 'unet'").fetchall()
        assert connection.sql("SELECT max(depth) + 1 FROM node_depths('unet')").fetchall() == stored


def test_old_library_is_refreshed(store, add):
    add("net", dense(4))
    with duckdb.connect(store.path) as connection:
        connection.execute("DROP MACRO TABLE hotspots; UPDATE _graphstore SET value = 'old' WHERE key = 'library'")
    assert len(store.query("hotspots", "net")) == 2
    store.tag("net", add="any")
    with duckdb.connect(store.path, read_only=True) as connection:
        assert library.is_installed(connection)
        assert len(connection.sql("FROM hotspots('net')").fetchall()) == 2


def test_diamond(store, add):
    add("d", "g (float[4] x) => (float[4] y) { [a] a = Relu(x) [b] b = Relu(a) [c] c = Relu(b) [d] y = Add(c, a) }")
    assert columns(store.query("ancestors", "d", "d"), "name", "depth") == [("a", 0), ("b", 1), ("c", 2)]
    assert columns(store.query("shortest_path", "d", "a", "d"), "name") == [("a",), ("d",)]
    assert columns(store.query("cut_points", "d"), "name", "crossing_bytes") == [("a", 4 * 4)]
    assert columns(store.query("cut_points", "d", 2), "name", "crossing_bytes") == [("a", 16), ("b", 32), ("c", 32)]


def test_two_branches_could_run_at_once(store, add):
    add("p", "g (float[8] x) => (float[8] y) { a = Relu(x) b = Tanh(x) y = Add(a, b) }")
    (row,) = store.query("parallelism", "p").to_dicts()
    assert (row["max_width"], row["flops"], row["critical_path_flops"], row["speedup"]) == (2, 24, 16, 1.5)


def test_unknown_cost_is_never_hidden(store, add):
    add("u", "g (float[8] x) => (float[8] y) { a = Relu(x) y = custom.Mystery(a) }")
    assert columns(store.query("cost_by_dtype", "u"), "flops", "known_flops", "flops_share") == [(None, 8, None)]
    assert set(columns(store.query("critical_path", "u"), "is_exact")) == {(False,)}
    assert columns(store.query("parallelism", "u"), "speedup") == [(None,)]
    assert columns(store.query("roofline_totals", "t4"), "time_us") == [(None,)]
    assert columns(store.query("unknown_costs", "u"), "node_count", "ops") == [(1, ["Mystery"])]


def test_roofline_takes_the_longer_of_arithmetic_and_traffic(store, add):
    add("net", dense(100))
    store.set_device("toy", peak_flops_per_second={"fp32": 1e6}, memory_bytes_per_second=4e6)
    product, relu = (2 * 100 * 100, 4 * (100 + 100 * 100 + 100) / 4), (100, 4 * 200 / 4)
    found = columns(store.query("roofline", "net", "toy"), "compute_us", "memory_us", "bound")
    assert found == [(*product, "compute"), (*relu, "memory")]
    assert columns(store.query("roofline_totals", "toy"), "time_us") == [(product[0] + relu[1],)]

    store.set_device("toy", peak_flops_per_second={"int8": 1e6}, memory_bytes_per_second=4e6)
    assert columns(store.query("roofline_totals", "toy"), "time_us", "missing_dtypes") == [(None, ["float32"])]
    with pytest.raises(QueryError, match="no device named 'absent'"):
        store.query("roofline", "net", "absent")


def test_roofline_takes_the_vector_rate_for_elementwise_work_and_adds_the_link(store, add, run):
    add("net", dense(100))
    with duckdb.connect(store.path) as connection:
        connection.execute("UPDATE nodes SET link_bytes = 3000 WHERE op = 'Relu'")
    figures = ["--peak", "fp32=1M", "--vector", "fp32=100k", "--bandwidth", "4MB"]
    run("device", "toy", *figures)
    assert columns(store.query("roofline_totals", "toy"), "time_us") == [(None,)]
    run("device", "toy", *figures, "--link-bandwidth", "1MB/s")
    found = columns(store.query("roofline", "net", "TOY"), "compute_us", "link_us", "time_us", "bound")
    assert found == [(2 * 100 * 100, 0, 2 * 100 * 100, "compute"), (100 * 10, 3000, 100 * 10 + 3000, "link")]
    query = "SELECT sum(time_us) FROM models m, roofline(m.model, 'toy')"
    assert store.sql(query).rows == columns(store.query("roofline_totals", "toy"), "time_us") == [(24_000,)]


def test_shipped_devices_have_their_sources_and_real_capacities(store):
    assert not store.sql("FROM devices WHERE source IS NULL OR vector_flops_per_second > peak_flops_per_second")
    gibibytes = dict(store.sql("SELECT DISTINCT device, round(capacity_bytes / 2 ** 30, 2) FROM devices").rows)
    assert (gibibytes["l40s"], gibibytes["rtx-4090"], gibibytes["h100-sxm"]) == (
        44.42,
        23.64,
        79.22,
    )  # as CUDA has them


def test_own_device_replaces_a_shipped_one_until_removed(run, store):
    peak = "SELECT peak_flops_per_second FROM devices WHERE device = 't4' AND dtype = 'float16'"
    run("device", "t4", "--peak", "fp16=1.5T", "--bandwidth", "100GB/s")
    assert store.sql(peak).scalar() == 1.5e12
    run("device", "t4", "--remove")
    assert store.sql(peak).scalar() == 65e12
    assert "not removed" in run("device", "t4", "--remove", status=1).stderr


def test_chains_and_fusions(store, add, run):
    text = """g (float[2, 8] x) => (float[2, 8] y, float[2, 8] n) {
        m = MatMul(x, w) s = Add(m, b) g = Gelu(s) n = MatMul(g, w) t = Add(n, b) y = Gelu(t) }"""
    add("f", text, weight("w", 8, 8), weight("b", 8))
    each = 2 * (2 * 8 * 4)  # written, then read
    found = store.query("match_chains", "f", ["MatMul", "Add", "Gelu"])
    assert columns(found, "node_ids", "is_fusable", "saved_bytes") == [
        ([0, 1, 2], True, 2 * each),
        ([3, 4, 5], False, 0),
    ]
    assert columns(store.query("fusion_candidates", "f"), "node_ids", "saved_bytes") == [
        ([0, 1, 2], 2 * each),
        ([4, 5], each),
    ]
    printed = run("query", "match_chains", "f", "activation,*,Sub|Add", "--format", "json").stdout
    assert [row["node_ids"] for row in json.loads(printed)] == [[2, 3, 4]]


def test_waste(store, add):
    text = """g (float[2, 3] x) => (float[2, 3] y) {
        [first] a = Relu(x) [again] b = Relu(x) r = RandomNormalLike(x) s = RandomNormalLike(x)
        [fold] v = Transpose(w) [same] c = Cast<to = 1>(a)
        t = Transpose<perm = [1, 0]>(b) [back] u = Transpose(t)
        h = Cast<to = 10>(r) [lossy] i = Cast<to = 1>(h)
        y = Sum(c, u, v, i, s) }"""
    add("w", text, weight("w", 3, 2))
    assert columns(store.query("duplicate_computations", "w"), "name", "same_as_node_id") == [("again", 0)]
    assert columns(store.query("foldable_nodes", "w"), "name") == [("fold",)]
    assert columns(store.query("no_op_nodes", "w"), "name") == [("same",), ("back",)]


def test_across_models(store, add):
    add("a", dense(4, 2))
    add("copy", dense(4, 2))
    text = """g (float[1, 3, 8, 8] x, float[5, 2, 6] q, float[5, 6, 7] k) => (float[] y, float[] z) {
        c = Conv<strides = [2, 2]>(x, w) y = com.microsoft.Gelu(c) z = MatMul(q, k) }"""
    add("other", text, weight("w", 4, 3, 2, 2))
    assert columns(store.query("matmul_shapes"), "batch_count", "m", "k", "n", "macs", "model_count") == [
        (5, 2, 6, 7, 5 * 2 * 6 * 7, 1),
        (1, 1, 4, 4, 4 * 16, 2),
    ]
    assert columns(store.query("conv_shapes"), "filter_shape", "strides", "dilations", "macs") == [
        ([4, 3, 2, 2], [2, 2], [1, 1], (4 * 4 * 4) * (3 * 2 * 2))
    ]
    assert columns(store.query("same_structure"), "models") == [(["a", "copy"],)]
    assert store.query("nearest_models", "a").rows == [("copy", 1), ("other", pytest.approx(6**-0.5, abs=1e-6))]
    assert columns(store.query("op_inventory"), "op_type", "model_count", "node_count")[0] == ("MatMul", 3, 5)
    assert store.query("unsupported_ops", ["MatMul", "Relu", "Conv", "Gelu"]).rows == [
        ("other", "com.microsoft::Gelu", 1)
    ]
    assert not store.query("unsupported_ops", ["MatMul", "Relu", "Conv", "com.microsoft::*"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hotspot"], "Did you mean 'hotspots'"),
        (["hotspots"], "needs model"),
        (["hotspots", "nett"], "Did you mean 'net'"),
        (["dead_nodes", "net", "3"], "too many"),
        (["hotspots", "net", "measure=joy"], "must be flops"),
        (["critical_path", "net", "time"], "no timings"),
    ],
)
def test_wrong_call_says_what_to_do(arguments, message, run, add):
    add("net", dense(4))
    assert message in run("query", *arguments, status=1).stderr
