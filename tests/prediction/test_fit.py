import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphstore import GraphstoreError, export
from graphstore.prediction.search import Point, largest
from tests.edge.networks import Network, one_layer
from tests.prediction.decoders import GIB, LLAMA_8B, LLAMA_8B_TOKEN_BYTES, TINY, add, only
from tests.support import EXAMPLES, dense, save


@given(st.integers(0, 10**6), st.integers(1, 100), st.integers(0, 3), st.sampled_from([1, 4, 32]))
def test_the_search_finds_the_largest_valid_size(spare, slope, curve, multiple):
    def measure(size):
        return Point(size, None if size % multiple else slope * size + curve * size**2, {}, None)

    capacity = measure(multiple).needed + spare
    best, _ = largest(measure, measure(multiple), capacity)
    assert best.needed <= capacity < measure(best.size + multiple).needed


def test_with_no_runtime_it_is_the_largest_footprint(store):
    add(store, TINY)
    store.derive("llm", "s", serving=True, tensor_parallel=2, weights="int4", kv="fp8", fuse=True)
    for solve, dims in [("batch", {"seq": 1, "past": 100}), ("past", {"seq": 1}), ("seq", {})]:
        rows = store.fit(solve=solve, capacity=2**24, reserve="50%", runtime="none", dims=dims, jobs=1).to_dicts()
        for row in rows:
            swept = store.sweep(row["model"], dims=dims | {solve: [row[solve], row[solve] + 1]}).to_dicts()
            assert row["footprint_bytes"] == swept[0]["footprint_bytes"] <= 2**23 < swept[1]["footprint_bytes"]
            assert row["weight_bytes"] + row["kv_cache_bytes"] + row["activation_bytes"] == row["footprint_bytes"]
            assert row["overhead_bytes"] == 2**23


def test_by_arithmetic(store, run):
    store.ingest(save(dense(8, 2), store.path.with_name("net.onnx")), tags="a")
    weights, each = 4 * 128, 2 * 4 * 8
    assert only(store.fit("net", capacity=weights + 10 * each))["batch"] == 10
    assert only(store.fit("net", capacity=1e1 * each, weights_elsewhere=True))["batch"] == 10
    assert "76 B too large" in run("fit", "net", "--capacity", weights + each - 76).stderr
    assert "no decoder" in only(store.fit("net", device="t4", runtime="sglang"))["note"]
    with pytest.raises(GraphstoreError, match="whole number of bytes"):
        store.fit("net", capacity=10**6, reserve=0.1)
    with pytest.raises(GraphstoreError, match="matches no model"):
        store.fit("net", device="t4", solve="bach")
    store.ingest(save(dense(4, 1), store.path.with_name("other.onnx")), tags="b")
    assert "all of the tags a, b" in run("fit", "--tag", "a", "--tag", "b", "--device", "t4", status=1).stderr


def test_it_finds_a_size_that_the_model_accepts(store):
    store.ingest(EXAMPLES / "unet.onnx", dims={"height": 64, "width": 64})
    row = only(store.fit(solve="height", capacity=5 * 2**20))
    swept = store.sweep(dims={"height": range(row["height"], row["height"] + 9)}).to_dicts()
    assert [s["dims"]["height"] for s in swept if s["macs"] and s["footprint_bytes"] <= 5 * 2**20] == [row["height"]]


def test_the_cache_is_that_of_vllms_logs_and_of_throughput(store):
    add(store, LLAMA_8B)
    store.derive("llm", "tp2", serving=True, fuse=True, tensor_parallel=2)
    for model, cards, logged in [("llm", 1, 53.29), ("llm@tp2", 2, 58.97)]:  # vllm-project/vllm, pull request 10511
        row, smaller = store.fit(model, device=["h100-sxm", "l40s"], dims={"past": 8191}).to_dicts()
        assert row["cache_tokens"] * LLAMA_8B_TOKEN_BYTES / cards / GIB == pytest.approx(logged, rel=0.01)
        assert row["batch"] == row["cache_tokens"] // 8192 > smaller["batch"]
        assert row["dims"] == {"batch": row["batch"], "seq": 1, "past": 8191}
    batches = [row["batch"], row["batch"] + 1]
    served = store.throughput(model, device="h100-sxm", prompt=7936, generate=256, batch=batches).to_dicts()
    assert [(each["fits"], each["overhead_bytes"]) for each in served] == [
        (f, row["overhead_bytes"]) for f in (True, False)
    ]
    reserved = only(store.fit(model, device="h100-sxm", dims={"past": 8191}, reserve=GIB))
    assert (reserved["overhead_bytes"], reserved["batch"]) == (row["overhead_bytes"] + GIB, row["batch"] - 2)


def test_a_pipeline_holds_what_its_fullest_stage_does(store):
    add(store, TINY | {"num_hidden_layers": 7})
    store.derive("llm", "pp", serving=True, fuse=True, pipeline_parallel=2)
    row = only(store.fit("llm@pp", device="l4", dims={"past": 99_999}))
    # Four of the seven layers, each with keys and values of 2 heads of 8.
    assert row["kv_cache_bytes"] == row["batch"] * 100_000 * 4 * (2 * 2 * 8 * 2)


def test_a_variant_without_its_base_says_so(store, tmp_path):
    add(store, TINY)
    store.derive("llm", "s", serving=True, fuse=True)
    export(store, tmp_path / "s.json", ["llm@s"])
    store.remove("llm")
    store.ingest(tmp_path / "s.json", name="alone")
    for row in (only(store.fit(device="l4", dims={"past": 9})), only(store.throughput(device="l4"))):
        assert "base is not in the database" in row["note"] and row["fits"] is None
    assert only(store.fit(device="l4"))["fits"]


def test_a_microcontroller_must_hold_the_interpreters_arena(store, tmp_path):
    (tmp_path / "net.tflite").write_bytes(one_layer(Network.conv, "int8"))
    store.ingest(tmp_path / "net.tflite")
    for asked, runtime in [(None, "tflm"), ("ideal", "ideal")]:
        arena = store.memory_plan("net", runtime=runtime).arena_bytes
        exact, short = (only(store.fit(capacity=c, weights_elsewhere=True, runtime=asked)) for c in (arena, arena - 1))
        assert (exact["runtime"], exact["fits"], short["fits"], short["excess_bytes"]) == (runtime, True, False, 1)
