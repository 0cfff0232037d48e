import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphstore import GraphstoreError, Store, check, export
from graphstore.analysis.arena import Buffer, offsets_of
from tests.support import EXAMPLES, dense, save, summary_of

CONFIG = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256,
    "num_attention_heads": 8, "num_key_value_heads": 2, "dtype": "bfloat16", "max_position_embeddings": 10**9,
}  # fmt: skip
EVERYTHING = {"serving": True, "tensor_parallel": 2, "weights": "int4", "kv": "fp8", "fuse": True}


@pytest.fixture
def zoo(store, tmp_path):
    (tmp_path / "llm.json").write_text(json.dumps(CONFIG))
    store.ingest([save(dense(8, 2), tmp_path / "net.onnx"), tmp_path / "llm.json"], dims={"seq": 4}, tags="zoo", jobs=1)
    return store


def names(store):
    return [name for (name,) in store.sql("SELECT model FROM model_summary")]


def totals(store, model):
    return {k: v for k, v in summary_of(store, model).items() if k not in ("model_id", "model", "tags", "base_model")}


def test_a_variant_is_an_ordinary_model(zoo, run, tmp_path):
    (tmp_path / "net.onnx").unlink()
    assert "net@f" in run("derive", "net", "--as", "f", "--fuse", "--weights", "fp16").stdout
    row = summary_of(zoo, "net@f")
    assert (row["base_model"], row["recipe"], row["kernel_count"]) == ("net", "--weights float16 --fuse", 2)
    zoo.cost("net@f", dims={"batch": 5})
    assert summary_of(zoo, "net@f")["memory_bytes"] == 2 * (2 * 64 + 2 * 4 * 40)
    assert zoo.sql("SELECT ops, memory_bytes FROM kernels").rows == [(["MatMul", "Relu"], 2 * 64 + 2 * 4 * 40)] * 2
    assert zoo.sql("SELECT max(live_bytes) FROM live_bytes('net@f')").scalar() == 2 * 4 * 40
    zoo.set_device("d", peak_flops_per_second={"fp32": 1e6}, memory_bytes_per_second=1e6)
    assert zoo.sql("SELECT time_us FROM roofline('net@f', 'd')").rows == [(pytest.approx(2 * 5 * 64 + 40),)] * 2
    assert not zoo.doctor()
    assert summary_of(zoo, "net")["base_model"] is None


@pytest.mark.parametrize("steps", [EVERYTHING, {"train": True, "optimizer": "adam", "checkpoint": True, "fuse": True}])
def test_costing_again_equals_deriving_at_those_sizes_and_export_keeps_it(zoo, tmp_path, steps):
    dims = {"batch": 3, "seq": 9, "past": 20}
    zoo.derive("llm", "early", **steps)
    zoo.cost(["llm", "llm@early"], dims=dims, jobs=1)
    zoo.derive("llm", "late", **steps)
    assert totals(zoo, "llm@early") == totals(zoo, "llm@late")
    other = Store(tmp_path / "other.duckdb")
    other.ingest(export(zoo, tmp_path / "llm@early.json", "llm@early"))
    assert totals(other, "llm@early") == totals(zoo, "llm@early")


def test_variants_follow_their_base(zoo, run, tmp_path):
    zoo.derive("net", "f", fuse=True)
    zoo.derive("net@f", "half", weights="fp16")
    assert summary_of(zoo, "net@f@half")["recipe"] == "--weights float16 --fuse"
    assert [outcome.status for outcome in zoo.derive("net", "f", fuse=True)] == ["unchanged"]
    assert "derived again" in run("ingest", save(dense(4, 3), tmp_path / "net.onnx")).stderr
    assert (summary_of(zoo, "net@f")["kernel_count"], summary_of(zoo, "net@f@half")["weight_bytes"]) == (3, 2 * 48)
    assert "net@f" in run("rm", "net").stderr
    assert names(zoo) == ["llm"]


def test_merge_keeps_a_variant_with_its_base(zoo, tmp_path):
    zoo.derive("net", "f", fuse=True)
    zoo.derive("net", "g", fuse=True)
    other = Store(tmp_path / "other.duckdb")
    other.ingest(save(dense(4), tmp_path / "elsewhere/net.onnx"))
    for _ in range(2):
        other.merge(zoo.path)
        assert names(other) == ["llm", "net", "test/net", "test/net@f", "test/net@g"]
    assert (summary_of(other, "test/net@f")["base_model"], summary_of(other, "test/net@f")["params"]) == (
        "test/net",
        128,
    )


def test_a_step_that_does_not_apply_says_so(zoo, run):
    assert (
        "passed over net@s: --serving does not apply" in run("derive", "--tag", "zoo", "--as", "s", "--serving").stderr
    )
    assert "--kv does not apply" in run("derive", "--as", "k", "--kv", "fp8", "--fuse").output
    assert names(zoo) == ["llm", "llm@k", "llm@s", "net", "net@k"]
    assert "3 ranks" in run("derive", "llm", "--as", "t", "--tensor-parallel", "3", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "nothing to derive"),
        ("--weights int9", "unknown dtype"),
        ("--group-size 32 --weights fp16", "needs a quantised"),
        ("--optimizer adam", "needs --train"),
        ("--train --serving", "cannot go with"),
        ("--activations q4_k", "cannot be q4_k"),
    ],
)
def test_bad_recipes(zoo, run, flags, words):
    assert words in run("derive", "--as", "x", *flags.split(), status=1).stderr


def test_saved_plans_and_arena_budgets(zoo, run):
    before = zoo.path.read_bytes()
    assert [v.value for v in check(zoo, "net", budgets={"arena_bytes": 63})] == [2 * 4 * 8]
    assert zoo.path.read_bytes() == before
    run("plan", "net", "--save", "--alignment", "64")
    assert zoo.sql(
        "SELECT arena_bytes, max(offset_bytes) FROM plans JOIN plan_offsets USING (model) GROUP BY ALL"
    ).rows == [(128, 64)]
    run("check", "net", "--max", "arena_bytes=100B", status=1)
    zoo.cost("net", dims={"batch": 2})
    assert not zoo.sql("FROM plans")


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.integers(0, 100)), max_size=40), st.booleans())
def test_no_two_live_buffers_overlap(spans, is_large):
    buffers = sorted(Buffer(first, first + length, size << 70 * is_large) for first, length, size in spans)
    for least_bytes in (0, 2**200):
        placed = [(b, start, start + b.size) for b, start in zip(buffers, offsets_of(buffers, least_bytes)) if b.size]
        for place, (a, start, end) in enumerate(placed):
            assert all(a.last < b.first or end <= since or until <= start for b, since, until in placed[place + 1 :])


@pytest.mark.parametrize(("solve", "dims"), [("batch", {"seq": 1, "past": 100}), ("past", {"seq": 1}), ("seq", {})])
def test_fit_is_the_largest(zoo, solve, dims):
    zoo.derive("llm", "s", **EVERYTHING)
    for row in zoo.fit(["llm", "llm@s"], solve=solve, capacity=2**24, reserve="50%", dims=dims, jobs=1).to_dicts():
        swept = zoo.sweep(row["model"], dims=dims | {solve: [row[solve], row[solve] + 1]}).to_dicts()
        assert row["footprint_bytes"] == swept[0]["footprint_bytes"] <= 2**23 < swept[1]["footprint_bytes"]
        assert row["weight_bytes"] + row["kv_cache_bytes"] + row["activation_bytes"] == row["footprint_bytes"]


def test_fit_by_arithmetic(zoo, run):
    weights, each = 4 * 128, 2 * 4 * 8
    assert zoo.fit("net", capacity=weights + 10 * each).to_dicts()[0]["batch"] == 10
    assert zoo.fit("net", capacity=1e1 * each, weights_elsewhere=True).to_dicts()[0]["batch"] == 10
    with pytest.raises(GraphstoreError, match="whole number of bytes"):
        zoo.fit("net", capacity=10**6, reserve=0.1)
    assert "76 B too large" in run("fit", "net", "--capacity", weights + each - 76).stderr
    with pytest.raises(GraphstoreError, match="matches no model"):
        zoo.fit("net", device="t4", solve="bach")


def test_fit_finds_a_size_that_the_model_accepts(store):
    store.ingest(EXAMPLES / "unet.onnx", dims={"height": 64, "width": 64})
    (row,) = store.fit(solve="height", capacity=5 * 2**20).to_dicts()
    swept = store.sweep(dims={"height": range(row["height"], row["height"] + 9)}).to_dicts()
    assert [s["dims"]["height"] for s in swept if s["macs"] and s["footprint_bytes"] <= 5 * 2**20] == [row["height"]]


def test_throughput(zoo, run):
    zoo.derive("llm", "s", serving=True, fuse=True)
    zoo.set_device("slow", peak_flops_per_second={"bf16": 1e30}, memory_bytes_per_second=1e6, capacity_bytes=250_000)
    rows = zoo.throughput("llm@s", device="slow", prompt=8, generate=5, batch=[1, 16]).to_dicts()
    for row in rows:
        prefill, _, _, step = zoo.sweep(
            "llm@s", dims={"batch": row["batch"], "seq": [8, 1], "past": [0, 10]}
        ).to_dicts()
        assert row["first_token_ms"] == pytest.approx(prefill["memory_bytes"] / 1000)
        assert row["tokens_per_second"] == pytest.approx(row["batch"] * 1e6 / step["memory_bytes"])
    assert [(row["bound"], row["fits"]) for row in rows] == [("memory", True), ("memory", False)]
    said = run("throughput", "--device", "slow,h100-sxm").stderr
    assert "not measurements" in said and "past: net" in said and "llm@s: It is costed as written" not in said
    assert "no decoder" in run("throughput", "net", "--device", "slow", status=1).stderr
