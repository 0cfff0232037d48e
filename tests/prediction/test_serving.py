import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphstore import GraphstoreError, Store
from graphstore.prediction.batching import Constants, Load, times
from graphstore.prediction.steps import Step
from tests.prediction.decoders import GIB, LLAMA_8B, MIXTRAL, TINY, add, only
from tests.support import dense, save

# A machine with no overhead, whose kernels reach its peaks.
IDEAL = Constants(*(1 if name.endswith(("share", "power")) else 0 for name in Constants._fields))


def load(requests, running, prompt=100, generate=50):
    """Reading the weights takes 10 ms, a request's cache 1 ms, and a prompt's attention 30 ms."""
    none, attention = np.zeros(4), np.array([0, 0, 1.0, 0])
    weights, rest = np.array([0.01, 0, 0, 0]), map(np.array, (0, 0, 1, 0, 0, 0))
    decode = Step(none, none, weights, 0.001 * attention, *rest)
    prefill = decode._replace(traffic_seconds=0.03 * attention)
    return Load(prefill, decode, *map(np.float64, (prompt, generate, requests, running, 1)))


def test_times_by_arithmetic():
    decode, mixed = 10 + 8 * 1, 10 + 7 * 1 + 30
    first, further = 1.5 * decode + mixed, decode + 7 * (mixed - decode) / 50
    assert times(IDEAL, load(8, 8)) == pytest.approx((first, further))
    # With three times as many in flight as the cache holds, each waits for two others to finish.
    assert times(IDEAL, load(24, 8)) == pytest.approx((first + 2 * (first + 50 * further), further))


@given(st.integers(1, 500), st.integers(1, 500), st.integers(1, 100_000), st.integers(1, 5000))
def test_more_requests_are_never_quicker(requests, held, prompt, generate):
    fewer, more = (times(Constants(), load(n, min(n, held), prompt, generate)) for n in (requests, requests + 1))
    assert 0 < fewer.first_token_ms < more.first_token_ms and 0 < fewer.next_token_ms <= more.next_token_ms


def test_a_published_run_lies_in_its_interval(store):
    add(store, LLAMA_8B)
    asked = {"runtime": "trtllm", "prompt": 2048, "generate": 512, "batch": 32}
    row, borrowed = store.throughput("llm", device="h100,a100-80gb", **asked).to_dicts()
    # NVIDIA's, from silicon_sample.csv of ai-dynamo/aiconfigurator.
    assert row["next_token_low_ms"] < 12.6 < row["next_token_high_ms"]
    assert row["first_token_low_ms"] < 338 < row["first_token_high_ms"]
    assert (row["device"], row["note"], row["bound"], row["prefill_bound"]) == ("h100-sxm", None, "memory", "compute")
    widths = [each["next_token_high_ms"] / each["next_token_ms"] for each in (row, borrowed)]
    assert "has no runs" in borrowed["note"] and widths[0] < widths[1]


def test_the_ceiling_is_the_roofline_of_a_whole_batch(store, run):
    add(store, TINY)
    store.ingest(save(dense(8, 2), store.path.with_name("net.onnx")))
    store.derive("llm", "s", serving=True, fuse=True)
    store.set_device("slow", peak_flops_per_second={"bf16": 1e30}, memory_bytes_per_second=1e6, capacity_bytes=250_000)
    rows = store.throughput("llm@s", device="slow", prompt=8, generate=5, batch=[1, 16], ceiling=True).to_dicts()
    for row in rows:
        dims = {"batch": row["batch"], "seq": [8, 1], "past": [0, 10]}
        prefill, _, _, step = store.sweep("llm@s", dims=dims).to_dicts()
        assert row["first_token_ms"] == pytest.approx(prefill["memory_bytes"] / 1000)
        assert row["tokens_per_second"] == pytest.approx(row["batch"] * 1e6 / step["memory_bytes"])
    assert [(row["bound"], row["fits"]) for row in rows] == [("memory", True), ("memory", False)]
    said = run("throughput", "--device", "slow,h100-sxm", "--ceiling", "-j", 1).stderr
    assert "ceilings, not measurements" in said and "past: net" in said and "llm@s: It is costed as" not in said
    assert "no decoder" in run("throughput", "net", "--device", "slow", status=1).stderr


def test_every_usual_precision_and_link_has_a_time(store):
    add(store, TINY)
    store.derive("llm", "fp8", serving=True, fuse=True, weights="fp8")
    store.derive("llm", "tp", serving=True, tensor_parallel=2)
    for model, devices in {"llm@fp8": "mi300x,a100-80gb", "llm@tp": "mi300x,rtx-4090", "llm": "m2-ultra"}.items():
        for ceiling in (False, True):
            rows = store.throughput(model, device=devices, prompt=512, generate=8, ceiling=ceiling).to_dicts()
            assert all(row["first_token_ms"] > 0 and row["next_token_ms"] > 0 for row in rows)
    rate = "SELECT DISTINCT round(flops / compute_us / 1e6) FROM roofline('llm@fp8', ?) WHERE name LIKE '%q_proj%'"
    assert [store.sql(rate, [device]).scalar() for device in ("mi300x", "a100-80gb")] == [2615, 312]


def test_sixteen_ranks_cross_the_network(store):
    add(store, TINY | {"num_attention_heads": 16, "hidden_size": 128})
    store.derive("llm", "tp", serving=True, fuse=True, tensor_parallel=16)
    assert "A node has 8 cards" in only(store.throughput("llm@tp", device="h100-sxm"))["note"]
    sent = store.sql("SELECT link_bytes FROM model_summary WHERE model = 'llm@tp'").scalar()
    link_us = store.sql("SELECT sum(link_us) FROM roofline('llm@tp', 'h100-sxm')").scalar()
    assert link_us == pytest.approx(sent / (8 * 50e9) * 1e6)  # eight adapters of 400 Gbit/s
    assert "no rate for links between nodes" in only(store.throughput("llm@tp", device="rtx-4090"))["note"]


def test_a_token_reads_only_the_experts_that_it_chooses(store):
    add(store, MIXTRAL | {"intermediate_size": 2**16})
    store.set_device("slow", peak_flops_per_second={"bf16": 1e30}, memory_bytes_per_second=1e6)
    one, many = store.throughput("llm", device="slow", prompt=1, generate=100, batch=[1, 2]).to_dicts()
    # A second token chooses each of the experts that the first left with a chance of 2 in 8.
    assert many["next_token_ms"] / one["next_token_ms"] == pytest.approx(1 + 6 / 8, rel=0.01)


def test_a_row_of_size_is_what_its_flags_give(store, run, tmp_path):
    add(store, LLAMA_8B | {"num_hidden_layers": 8})
    traffic = {"prompt": 4096, "generate": 512}
    asked = {"device": ["l4", "h200"], "users": 48, "first_token_ms": 1500, "next_token_ms": 40, "max_cards": 4}
    rows = store.size("llm", **asked, **traffic).to_dicts()
    assert [row["cards"] for row in rows] == sorted(row["cards"] for row in rows) and rows[0]["device"] == "h200"
    priced = store.size("llm", **asked, **traffic, price={"l4": 1, "h200": 10}, weights="fp8").to_dicts()
    assert (priced[0]["device"], priced[0]["price"]) == ("l4", priced[0]["cards"])
    row = next(row for row in priced if row["replicas"] > 1)
    assert store.sql("SELECT count(*) FROM models").scalar() == 1
    run("derive", "llm", "--as", "x", *row["derive_flags"].split())
    batches = [-(-48 // replicas) for replicas in (row["replicas"], row["replicas"] - 1)]
    same, fewer = store.throughput("llm@x", device="l4", batch=batches, **traffic).to_dicts()
    assert same["fits"] and same["next_token_ms"] == pytest.approx(row["next_token_ms"]) and row["next_token_ms"] <= 40
    assert fewer["next_token_ms"] > 40 or fewer["first_token_ms"] > 1500 or not fewer["fits"]


def test_size_says_what_fails_and_draws_it(store, run, tmp_path):
    add(store, MIXTRAL, "a<b>")
    flags = ["size", "a<b>", "--device", "h200", "--max-cards", 2, "--weights", "bf16"]
    said = run(*flags, "--next-token", "0.01ms", "-o", tmp_path / "size.html").stderr
    assert "No layout" in said and "next token:" in said and "over 0.01 ms" in said
    page = (tmp_path / "size.html").read_text("utf-8")
    assert "Serving a&lt;b&gt;" in page and "--expert-parallel 2" in page
    assert "such as 40ms" in run(*flags, "--next-token", "40", status=2).stderr
    store.set_device("small", peak_flops_per_second={"bf16": 1e12}, memory_bytes_per_second=1e9, capacity_bytes=GIB)
    assert only(store.size("a<b>", device="small", weights="bf16"))["shortfall"].startswith("memory")
    with pytest.raises(GraphstoreError, match="small has no price"):
        store.size("a<b>", device="small,h200", price={"h200": 3})


def test_own_times_calibrate_a_server(store, run, tmp_path, empty_database):
    add(store, LLAMA_8B | {"num_hidden_layers": 4})
    asked = {"device": "l40s", "runtime": "sglang"}
    slower = store.throughput("llm", **asked, batch=[1, 4, 16, 64]).to_dicts()
    lines = [f"llm,1024,256,{row['batch']},{2 * row['first_token_ms']},{2 * row['next_token_ms']}" for row in slower]
    (tmp_path / "runs.csv").write_text(
        "\n".join(["model,prompt,generate,concurrency,first_token_ms,next_token_ms", *lines])
    )
    before = only(store.throughput("llm", **asked, batch=32, prompt=2000))
    assert store.measure_import(tmp_path / "runs.csv", **asked).added == 8
    assert "now use it" in run("calibrate").stderr
    after = only(store.throughput("llm", **asked, batch=32, prompt=2000))
    for name in ("first_token_ms", "next_token_ms"):
        assert after[name] == pytest.approx(2 * before[name], rel=0.1)
    assert after["note"] is None and "has no runs" in only(store.throughput("llm", device="l40s"))["note"]
    other = Store(tmp_path / "other.duckdb")
    other.merge(store.path)
    assert only(other.throughput("llm", **asked, batch=32, prompt=2000)) == after


def test_the_result_of_vllm_bench_serve(store, run, tmp_path):
    add(store, TINY)
    result = {
        "date": "20250101-120000", "backend": "openai", "label": None, "model_id": "owner/llm", "num_prompts": 80,
        "request_rate": "inf", "max_concurrency": 8, "duration": 40.0, "completed": 80, "total_input_tokens": 81_840,
        "total_output_tokens": 16_080, "request_throughput": 2.0, "mean_ttft_ms": 500.0, "mean_tpot_ms": 10.0,
        "p99_ttft_ms": 900.0, "itls": [[0.01, 0.01]],
    }  # fmt: skip
    at_a_rate = result | {"request_rate": 2.0, "max_concurrency": None}
    path = tmp_path / "result.json"
    path.write_text("\n".join(map(json.dumps, [result, at_a_rate])))
    run("measure", "import", path, "--device", "h200")
    found = store.sql("SELECT runtime, dims, value FROM measurements ORDER BY dims['batch'], metric").rows
    # Two requests arrive in a second, and each stays for 0.5 + 200 x 0.01 seconds.
    sizes = [{"batch": batch, "generate": 201, "prompt": 1023} for batch in (5, 8)]
    assert found == [("vllm", dims, time) for dims in sizes for time in (500, 10)]
    store.derive("llm", "s", serving=True)
    assert store.measure_import(path, device="box", model="llm@s").added == 4
    assert "Add 'box'" in run("calibrate").stderr
    # Half a second is far from what so small a model takes elsewhere, but the user's runs count.
    row = only(store.throughput("llm", device="h200", prompt=1023, generate=201, batch=8))
    assert row["first_token_ms"] == pytest.approx(500, rel=0.2)
    path.write_text(json.dumps(result | {"completed": 0}))
    assert "did not run" in run("measure", "import", path, "--device", "h200", status=1).stderr
