import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphstore import GraphstoreError
from tests.support import dense, onnx_model, save


def trace(path, *runs):
    """Each run is (batch, {node: microseconds})."""
    events, clock = [], 0
    for batch, times in runs:
        events.append({"cat": "Session", "name": "model_run", "ts": (clock := clock + 1), "dur": 1})
        for name, duration in times.items():
            details = {"op_name": name.partition("_")[0], "provider": "CPU"}
            details["output_type_shape"] = [{"float": [batch, 4]}]
            clock += 1
            events.append({"cat": "Node", "name": f"{name}_kernel_time", "ts": clock, "dur": duration, "args": details})
    path.write_text(json.dumps(events))
    return path


def timings(store):
    return [time for (time,) in store.sql("SELECT execution_time_us FROM nodes ORDER BY node_id")]


@pytest.fixture
def net(store, tmp_path):
    store.ingest(save(dense(4), tmp_path / "net.onnx"))


def test_time_is_the_median_of_the_warm_runs_at_the_models_dims(net, store, tmp_path):
    runs = [(1, {"MatMul_0": time, "Stray_9": 2}) for time in (900, 10, 50, 20)] + [(8, {"MatMul_0": 700})]
    match = store.profile("net", trace(tmp_path / "p.json", *runs))
    assert timings(store) == [20, None]
    assert (match.run_count, match.used_run_count) == (5, 3)
    assert match.unmatched_nodes.rows == [(1, "Relu_1", "Relu")]
    assert match.unmatched_events.rows == [("Stray_9", "Stray", 2)]
    assert store.query("bottlenecks", "net").to_dicts()[0]["flops_per_second"] == 2 * 4 * 4 * 10**6 / 20


def test_timings_are_shown_only_at_their_own_dims(net, store, tmp_path):
    store.profile("net", trace(tmp_path / "p.json", (1, {"MatMul_0": 5, "Relu_1": 1})))
    for batch, expected in [(1, [5, 1]), (2, [None, None]), (1, [5, 1])]:
        store.cost(dims={"batch": batch})
        assert timings(store) == expected
    assert store.query("critical_path", "net", "time").to_dicts()[-1]["cumulative"] == 6000


@pytest.mark.parametrize(
    ("run_", "message"), [((8, {"MatMul_0": 5}), r"gave \[8, 4\], not \[1, 4\]"), ((1, {"Conv_7": 5}), "another model")]
)
def test_profile_that_does_not_fit_changes_nothing(run_, message, net, store, tmp_path):
    with pytest.raises(GraphstoreError, match=message):
        store.profile("net", trace(tmp_path / "p.json", run_))
    assert timings(store) == [None, None]


@pytest.mark.parametrize("text", ["", "[{", "[]", "7", '{"a": 1}', '[{"cat": "Node", "name": "a_kernel_time"}]'])
def test_bad_file_is_named(text, net, run, tmp_path):
    (tmp_path / "p.json").write_text(text)
    assert "p.json" in run("profile", "net", tmp_path / "p.json", status=1).stderr


def test_corpus_profile_with_fused_nodes(shared, store, run):
    store.ingest(shared / "corpus/graphs/conv3d_legacy.onnx", dims={"frames": 16})
    path = shared / "corpus/profiles/conv3d_legacy.optimised.json"
    assert "/2/Relu, /5/Relu" in run("profile", "conv3d_legacy", path).stderr
    second_run = [event["dur"] for event in json.loads(path.read_text()) if event["name"] == "/0/Conv_kernel_time"][1]
    found = store.sql("SELECT execution_time_us, device, exec_order FROM nodes WHERE name = '/0/Conv'").rows
    assert found == [(second_run, "CPUExecutionProvider", 0)]


def test_real_run_with_every_optimisation(store, tmp_path):
    filters = onnx.numpy_helper.from_array(np.ones((16, 16, 3, 3), np.float32), "w")
    text = "g (float[1, 16, 8, 8] x) => (float[1, 16, 6, 6] y) { [conv] c = Conv(x, w) [act] y = Relu(c) }"
    path = save(onnx_model(text, [filters]), tmp_path / "net.onnx")
    session = session_of(path, optimised=True)
    for _ in range(3):
        session.run(None, {"x": np.ones((1, 16, 8, 8), np.float32)})
    store.ingest(path)
    match = store.profile("net", session.end_profiling())
    assert match.used_run_count == 2
    assert store.sql("SELECT name FROM nodes WHERE execution_time_us IS NOT NULL").rows == [("conv",)]


def session_of(path, optimised=False):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_name("profile"))
    if not optimised:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options)


def test_unnamed_nodes_are_numbered_without_constants_and_in_each_body(store, tmp_path):
    text = """g (float[2, 4] x, bool c) => (float[2, 4] y) {
        k = Constant<value = float {2}>() a = Mul(x, k) b = Mul(a, k)
        y = If(c) <
          then_branch = t () => (float[2, 4] u) {
            j = Constant<value = float {3}>() s = Mul(b, j) u = Mul(s, j) },
          else_branch = e () => (float[2, 4] v) { v = Mul(b, b) }> }"""
    store.ingest(path := save(onnx_model(text), tmp_path / "net.onnx"))
    session = session_of(path)
    session.run(None, {"x": np.ones((2, 4), np.float32), "c": np.array(True)})
    profile = Path(session.end_profiling())
    events = [event for event in json.loads(profile.read_text()) if event["name"].endswith("_kernel_time")]
    assert [event["name"][:-12] for event in events] == ["Mul_0", "Mul_1", "Mul_0", "Mul_1", "If_2"]
    a, b, s, u, whole_if = (event["dur"] for event in events)
    store.profile("net", profile)
    query = """SELECT t.name, execution_time_us FROM nodes JOIN tensors t ON producer_node_id = node_id
        WHERE execution_time_us IS NOT NULL"""
    assert dict(store.sql(query).rows) == {"a": a, "b": b, "s": s, "u": u, "y": whole_if - s - u}


@pytest.mark.parametrize("optimised", [False, True])
def test_swapped_sizes_are_refused(optimised, store, tmp_path):
    text = """g (float[batch, seq, 4] x) => (float[batch, seq, 4] y) {
        [n] n = Neg(x) [a] t = Transpose<perm = [1, 0, 2]>(n) [b] r = Relu(t)
        [c] y = Transpose<perm = [1, 0, 2]>(r) }"""
    store.ingest(path := save(onnx_model(text), tmp_path / "net.onnx"), dims={"batch": 1, "seq": 512})
    session = session_of(path, optimised)
    session.run(None, {"x": np.ones((512, 1, 4), np.float32)})
    profile = session.end_profiling()
    with pytest.raises(GraphstoreError, match=r"\[512, 1, 4\], not \[1, 512, 4\]"):
        store.profile("net", profile)
    store.cost(dims={"batch": 512, "seq": 1})
    assert store.profile("net", profile).matched_nodes >= 2


def event(category, name, start, duration, thread=1, **details):
    return {"cat": category, "name": name, "ts": start, "dur": duration, "tid": thread, "args": details}


def node_event(name, start, duration, thread=1, provider="CPUExecutionProvider"):
    details = {"op_name": name.partition("_")[0], "provider": provider}
    return event("Node", f"{name}_kernel_time", start, duration, thread, **details)


def test_runs_of_two_threads_stay_apart(net, store, tmp_path):
    events = [event("Session", "model_run", start, 100, thread) for start, thread in ((0, 1), (200, 1), (201, 2))]
    events += [node_event("MatMul_0", *fields) for fields in ((1, 90, 1), (202, 10, 1), (203, 30, 2))]
    (tmp_path / "p.json").write_text(json.dumps(events))
    assert store.profile("net", tmp_path / "p.json").run_count == 3
    assert timings(store) == [(10 + 30) / 2, None]


def test_time_on_a_gpu_is_that_of_the_kernels_and_the_total_adds_up(net, store, run, tmp_path):
    product, relu = (node_event(n, t, 3, provider="CUDAExecutionProvider") for n, t in (("MatMul_0", 1), ("Relu_1", 5)))
    kernels = [event("Kernel", "gemm", t, 40, -1, parent_name="MatMul_0_kernel_time") for t in (9, 50)]
    start, copy = event("Session", "model_run", 0, 9), event("Kernel", "MemcpyDeviceToHost", 95, 6, -1)
    (tmp_path / "p.json").write_text(json.dumps([product, *kernels, relu, copy, start]))
    store.profile("net", tmp_path / "p.json")
    assert timings(store) == [2 * 40, 0]
    assert store.sql("SELECT name, execution_time_us FROM unmatched_events").rows == [("MemcpyDeviceToHost", 6)]
    assert store.sql("SELECT time_us FROM profile_totals").scalar() == 2 * 40 + 6

    (tmp_path / "p.json").write_text(json.dumps([product, relu, start]))
    assert "launching them" in run("profile", "net", tmp_path / "p.json").stderr
    assert not store.sql("FROM unmatched_events")


@pytest.mark.parametrize("is_sorted_by_start", [False, True])
def test_a_loop_is_timed_without_its_body(is_sorted_by_start, store, tmp_path):
    text = """g (float[4] x) => (float[4] y) { n = Constant<value = int64 {2}>() [Loop_a] y = Loop(n, , x) <
        body = b (int64 i, bool c, float[4] s) => (bool c, float[4] t) { [Relu_b] t = Relu(s) }> }"""
    store.ingest(save(onnx_model(text), tmp_path / "net.onnx"))
    events = [node_event("Relu_b", 2, 10), node_event("Relu_b", 20, 15), node_event("Loop_a", 1, 40)]
    (tmp_path / "p.json").write_text(json.dumps(sorted(events, key=lambda e: e["ts"] * is_sorted_by_start)))
    store.profile("net", tmp_path / "p.json")
    assert list(filter(None, timings(store))) == [10 + 15, 40 - 10 - 15]


def test_each_device_keeps_its_own_profile(net, store, tmp_path):
    for device, time in (("laptop", 9), ("server", 3), ("laptop", 8)):
        store.profile("net", trace(tmp_path / "p.json", (1, {"MatMul_0": time})), device=device)
    assert store.sql("SELECT device, execution_time_us FROM profiles ORDER BY 1").rows == [("laptop", 8), ("server", 3)]
    assert timings(store) == [8, None]


def test_a_profile_of_the_int8_form_is_refused_for_the_float_model(net, store, tmp_path):
    with pytest.raises(GraphstoreError, match="quantised model, since it runs QLinearMatMul"):
        store.profile("net", trace(tmp_path / "p.json", (1, {"QLinearMatMul_0": 2, "Relu_1": 1})))


def test_a_fused_variants_speed_is_that_of_the_whole_kernel(net, store, tmp_path):
    store.derive("net", "fused", fuse=True)
    store.profile("net@fused", trace(tmp_path / "p.json", (1, {"MatMul_0": 2})))
    # The kernel reads 4 inputs and 16 weights, and writes 4 outputs.
    assert store.query("bottlenecks", "net@fused").to_dicts()[0]["bytes_per_second"] == 4 * (4 + 16 + 4) * 10**6 / 2
