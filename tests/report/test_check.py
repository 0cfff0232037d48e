import json
import shutil

import pytest

from graphstore import GraphstoreError
from graphstore.metrics import TOTALS
from graphstore.report.check import check
from graphstore.report.quantities import COLUMNS, parse_limit
from tests.edge.networks import KERNELS, one_layer
from tests.report import zoo
from tests.support import dense, onnx_model, save

SMALL_FLOPS = 2 * 4 * 8 * 16


@pytest.mark.parametrize(
    ("column", "text", "limit"),
    [
        ("flops", "5G", 5 * 10**9),
        ("flops", "1.5 G", 15 * 10**8),
        ("flops", "4.1M", 4_100_000),  # 4.1 * 1e6 is 4099999.9999999995
        ("flops", "5e9", 5 * 10**9),
        ("flops", 5e22, 5 * 10**22),
        ("flops", "9007199254740993", 2**53 + 1),
        ("params", "1_000k", 10**6),
        ("weight_bytes", "200MiB", 200 * 2**20),
        ("weight_bytes", "200MB", 200 * 10**6),
        ("weight_bytes", "2kB", 2000),
        ("weight_bytes", "0.1KiB", 102),
        ("unknown_nodes", 0, 0),
    ],
)
def test_limits_are_read_exactly(column, text, limit):
    assert parse_limit(column, text) == limit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max flops", "COLUMN=LIMIT"),
        ("--max flops=5GiB", "Did you mean '5G'?"),
        ("--max params=7B", "Did you mean '7G'?"),
        ("--max weight_bytes=5mib", "Did you mean '5MiB'?"),
        ("--max flops=-1", "not an amount"),
        ("--max flops=nan", "not an amount"),
        ("--max flops=1e999999999", "not an amount"),
        ("--max flops=1G --max flops=2G", "given twice"),
        ("--baseline small --max-growth flops=0.1", "Give a percentage"),
        ("--max-growth flops=1%", "needs --baseline"),
        ("--baseline small --max flops=1G", "needs --max-growth"),
        ("--allow-ops-file absent.txt", "cannot read"),
        ("", "nothing to check"),
    ],
)
def test_wrong_usage(run, arguments, message):
    assert message in run("check", *arguments.split(), status=2).stderr


def test_a_budget_is_inclusive_to_the_last_digit(run):
    assert run("check", "huge", "--max", f"macs={zoo.HUGE_MACS}").stderr == "1 model passed\n"
    failed = run("check", "huge", "small", "--max", f"macs={zoo.HUGE_MACS - 1}", status=1)
    assert f"{zoo.HUGE_MACS:,} is over {zoo.HUGE_MACS - 1:,}" in failed.stdout
    assert "small" not in failed.stdout
    assert failed.stderr == "1 of 2 models failed\n"


def test_json_lists_the_offenders(run):
    arguments = ("check", "--tag", "pair", "--format", "json", "--max")
    (found,) = json.loads(run(*arguments, f"flops={SMALL_FLOPS}", status=1).stdout)
    assert list(found.values())[:5] == ["wide", "max", "flops", 3 * SMALL_FLOPS, SMALL_FLOPS]
    assert json.loads(run(*arguments, "flops=1G").stdout) == []


def test_every_column_can_be_limited(store):
    found = {each.subject: each.value for each in check(store, "small", budgets=dict.fromkeys(COLUMNS, "1M"))}
    assert found == {name: None for name, total in TOTALS.items() if total.is_optional}


def test_an_unknown_value_fails(store):
    (found,) = check(store, "partial", budgets={"flops": "1E", "params": "1k"})
    assert (found.subject, found.value) == ("flops", None)
    for model, baseline in (("partial", "small"), ("small", "partial")):
        (found,) = check(store, model, baseline=baseline, max_growth={"flops": "1000%"})
        assert "unknown" in found.problem


def test_growth_is_measured_exactly(store):
    assert check(store, "wide", baseline="small", max_growth={"flops": "200%"}) == []
    (found,) = check(store, "wide", baseline="small", max_growth={"flops": "199.99%"})
    assert (found.value, found.limit) == (3 * SMALL_FLOPS, 3 * SMALL_FLOPS - 1)
    assert check(store, "small", baseline="wide", max_growth={"params": "-66%"}) == []
    assert len(check(store, "small", baseline="wide", max_growth={"params": "-67%"})) == 1


def test_a_baseline_at_other_sizes_does_not_pass(store):
    growth = {"flops": "0%", "params": "0%"}
    (found,) = check(store, "small", baseline="long", max_growth=growth)
    assert found.subject == "flops"
    assert "seq=4, the baseline at seq=1000" in found.problem
    assert check(store, "small", baseline="long", max_growth=growth, ignore_dims=True) == []


def test_a_size_fixed_in_the_file_is_compared_too(store):
    zoo.add(store, "fixed", zoo.linear(16, rows=4))
    assert check(store, "fixed", baseline="small", max_growth={"flops": "0%"}) == []
    (found,) = check(store, "fixed", baseline="long", max_growth={"flops": "0%"})
    assert "1x4x8, the baseline's 1x1000x8" in found.problem


def test_ops_inside_a_branch_count(run, store, tmp_path):
    text = """g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] p) { p = Relu(x) },
                   else_branch = b () => (float[2] q) { q = Erf(x) }> }"""
    zoo.add(store, "branching", onnx_model(text))
    (tmp_path / "ops.txt").write_text("If\r\nRelu  # not yet: Erf\r\n")
    arguments = ("check", "branching", "--allow-ops-file", tmp_path / "ops.txt")
    (found,) = json.loads(run(*arguments, "--format", "json", status=1).stdout)
    assert (found["subject"], found["value"]) == ("Erf", 1)
    run(*arguments, "--allow-ops", "Conv,Erf")
    (tmp_path / "ops.txt").write_text("Relu\n" * 2**18)
    assert "past the limit" in run(*arguments, status=2).stderr


def test_a_custom_op_does_not_pass_under_a_standard_name(store):
    assert [found.subject for found in check(store, "partial", allowed_ops=["MatMul", "Relu"])] == ["custom::Relu"]
    assert check(store, "partial", allowed_ops=["MatMul", "custom::Relu"]) == []
    assert check(store, "partial", allowed_ops=["ai.onnx::*", "custom::*"]) == []


def test_an_empty_op_list_allows_nothing(run):
    assert "MatMul" in run("check", "small", "--allow-ops", "", status=1).stdout


def test_no_model_or_no_rule_is_never_a_pass(run, store, empty_database):
    with pytest.raises(GraphstoreError, match="nothing to check"):
        check(store)
    assert "only model" in run("check", "small", "--baseline", "small", "--max-growth", "flops=0", status=1).stderr
    run("check", "long", "--tag", "pair", "--max", "flops=1G", status=1)
    shutil.copy(empty_database, store.path)
    assert "graphstore demo" in run("check", "--max", "flops=1G", status=1).stderr
    store.path.unlink()
    assert "graphstore demo" in run("check", "--max", "flops=1G", status=1).stderr


def test_hostile_names_stay_text(run, store, hostile_store):
    shutil.copy(hostile_store.path, store.path)
    printed = run("check", "--allow-ops", "Conv", status=1, color=True).stdout
    assert "\x1b" not in printed
    assert "custom::\\x1b[31mred" in printed


@pytest.fixture
def flattening(tmp_path):
    """A reshape of 4,096 bytes, which TFLite Micro copies."""
    path = tmp_path / "flat.tflite"
    path.write_bytes(one_layer(lambda net, x: net.reshape(x, 1, 4096), "int8", (1, 32, 32, 4)))
    return path


def test_a_file_is_checked_with_no_database(run, store, flattening):
    store.path.unlink()
    size = flattening.stat().st_size
    budgets = ("--max", "arena_bytes=8KiB", "--max", f"flash_bytes={size - 1}")
    arena, flash = json.loads(run("check", flattening, *budgets, "--format", "json", status=1).stdout)
    assert 2 * 4096 < arena["value"] < 2 * 4096 + 2048
    assert (flash["model"], flash["value"]) == (str(flattening), size)
    assert "no such file" in run("check", "absent.tflite", *budgets, status=1).stderr
    assert list(store.path.parent.glob("*.duckdb*")) == []


def test_a_file_is_compared_with_a_stored_baseline(store, tmp_path):
    path = str(save(zoo.linear(48), tmp_path / "new.onnx"))
    (found,) = check(store, path, baseline="small", max_growth={"flops": "0%"}, dims={"seq": 4})
    assert (found.model, found.value) == (path, 3 * SMALL_FLOPS)


def test_a_saved_lower_bound_does_not_pass_for_the_runtime(store, flattening):
    store.ingest(flattening)
    store.memory_plan("flat", runtime="ideal", save=True)
    assert len(check(store, "flat", budgets={"arena_bytes": 4096})) == 1
    assert check(store, "flat", budgets={"arena_bytes": 4096}, runtime="ideal", exact=True) == []


def test_a_tflite_file_that_would_not_load_fails(store, tmp_path):
    (tmp_path / "gelu.tflite").write_bytes(one_layer(KERNELS["GELU"], "float32"))
    store.ingest(tmp_path / "gelu.tflite")
    (found,) = check(store, "gelu", budgets={"arena_bytes": "1GiB"})
    assert found.value is None
    assert "no kernel for GELU" in found.problem


def test_a_lower_bound_is_named_as_one(run):
    assert "lower bound" in run("check", "small", "--max", "arena_bytes=1MiB").stderr
    assert "lower bound" in run("check", "small", "--max", "arena_bytes=1MiB", "--exact", status=1).stdout


def test_a_saved_plans_alignment_counts(store):
    store.memory_plan("small", alignment=4096, save=True)
    assert [found.value for found in check(store, "small", budgets={"arena_bytes": 4096})] == [2 * 4096]


def test_a_metric_is_held_to_its_measurements(store, run, tmp_path):
    store.ingest([save(dense(4), tmp_path / "timed.onnx"), save(dense(4), tmp_path / "untimed.onnx")])
    (tmp_path / "times.csv").write_text("model,device,runtime,latency_ms\ntimed,pi5,litert,20.4\ntimed,pc,ort,2\n")
    store.measure_import(tmp_path / "times.csv")
    run("check", "timed", "--max", "latency_ms=20.5")
    run("check", "timed", "--max", "latency_ms=3", "--device", "pc")
    output = run("check", "--max", "latency_ms=20.3", status=1).output
    assert "20.4 is over 20.3 on pi5 litert" in output and "not measured" in output
    assert "Did you mean 'flops'?" in run("check", "--max", "flop=5G", status=1).output
    assert "not a total that can be limited" in run("check", "--max", "known_flops=5G", status=1).output
