import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphstore import Store, check, export
from graphstore.analysis.arena import Buffer, offsets_of
from tests.support import dense, save, summary_of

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
