"""Each head and arena here is what the `tflite-micro` package's interpreter printed for such a file."""

import json
from dataclasses import replace
from itertools import combinations

import pytest

from graphstore import QueryError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.edge.plan import plan_arena
from tests.edge.networks import SAME, Network, analysis_of, one_layer, random_network
from tests.support import dense, onnx_model, save, weight


@pytest.fixture
def file(tmp_path):
    def write(data, name="net"):
        (tmp_path / f"{name}.tflite").write_bytes(data)
        return tmp_path / f"{name}.tflite"

    return write


def flattening(net, x):
    return net.reshape(net.conv(x, (3, 3), (1, 1), SAME, filters=16), 1, 48 * 48 * 16)


def stem(net, x):
    for filters, stride in ((8, 2), (8, 1), (16, 1), (16, 2)):
        x = net.conv(x, (3, 3), (stride, stride), SAME, filters=filters)
    return x


def test_a_reshape_is_a_copy(file):
    plan = plan_arena(analysis_of(file(one_layer(flattening, "int8", (1, 48, 48, 1)))))
    assert (plan.runtime, plan.planned_bytes) == ("tflm", 2 * 48 * 48 * 16)
    assert plan.better_planned_bytes == 48 * 48 * (16 + 1)
    assert [buffer.bytes for buffer in plan.at_peak] == [48 * 48 * 16] * 2


def test_its_planner_is_not_the_best(file):
    plan = plan_arena(analysis_of(file(one_layer(stem, "int8", (1, 96, 96, 3)))))
    assert (plan.planned_bytes, plan.better_planned_bytes) == (73_728, 48 * 48 * (8 + 16))


def test_a_kernels_scratch_is_planned(file):
    analysis = analysis_of(file(one_layer(lambda net, x: net.transposed(x, strides=(2, 2)), "int8", (1, 16, 16, 16))))
    scratch, output, image = plan_arena(analysis).at_peak
    assert (scratch.role, scratch.tensor_id, scratch.bytes) == ("scratch", None, 4 * output.bytes)
    assert plan_arena(analysis, "ideal").arena_bytes == output.bytes + image.bytes


def test_state_is_persistent(file):
    plan = plan_arena(analysis_of(file(one_layer(Network.variable, "float32", (1, 99, 64)))))
    assert plan.state_bytes == 99 * 64 * 4 < plan.persistent_bytes < 99 * 64 * 4 + 2048
    # The nodes are CALL_ONCE, VAR_HANDLE, READ_VARIABLE, ADD and ASSIGN_VARIABLE.
    assert [(buffer.first_step, buffer.last_step) for buffer in plan.placed] == [(0, 3), (2, 3), (3, 4)]


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_do_not_overlap(file, seed):
    plan = plan_arena(analysis_of(file(random_network(seed))))
    assert all(buffer.offset_bytes % 16 == 0 for buffer in plan.placed)
    for low, high in combinations(sorted(plan.placed, key=lambda buffer: buffer.offset_bytes), 2):
        if low.first_step <= high.last_step and high.first_step <= low.last_step:
            assert low.offset_bytes + low.bytes <= high.offset_bytes


def test_an_open_batch_is_planned_at_its_bound_size(file):
    net = Network(0, "float32")
    x = net.input(-1, 64)
    path = file(net.finish(net.op("RELU", [x])))
    assert plan_arena(analysis_of(path)).planned_bytes == 2 * 64 * 4
    assert plan_arena(analysis_of(path, batch=5)).planned_bytes == 5 * 2 * 64 * 4


def test_unknown_scratch_makes_the_arena_unknown(file):
    analysis = analysis_of(file(one_layer(lambda net, x: net.op("Mine", [x]), "int8")))
    with pytest.raises(UnknownArenaError, match="scratch memory of the operator Mine"):
        plan_arena(analysis, "tflm")
    assert plan_arena(analysis).runtime == "ideal"
    assert "Mine" in plan_arena(analysis).not_tflm_reason


def test_an_edited_graph_is_not_planned_as_its_file(file):
    graph = analysis_of(file(one_layer(flattening, "int8", (1, 48, 48, 1)))).graph
    shortened = replace(graph, nodes=graph.nodes[:1], outputs=list(graph.nodes[0].outputs))
    plan = plan_arena(analyse(shortened, Sizes()))
    assert plan.planned_bytes == 48 * 48 * (16 + 1)
    assert "as if" in plan.assumptions[0]


def test_another_format_can_ask_for_tflm(store, tmp_path):
    text = """g (float[1, 1, 8, 8] x) => (float[1, 2] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w) r = Relu(c) s = Add(r, x) f = Flatten(s) y = MatMul(f, m) }"""
    store.ingest(save(onnx_model(text, [weight("w", 4, 1, 3, 3), weight("m", 256, 2)]), tmp_path / "net.onnx"))
    store.derive("net", "int8", weights="int8", activations="int8", fuse=True)
    assert store.memory_plan("net").runtime == "ideal"
    # The Add's two operands and its result, since TFLite does not fuse it.
    assert store.memory_plan("net", runtime="tflm").planned_bytes == 4 * (256 + 64 + 256)
    assert store.memory_plan("net@int8", runtime="tflm").planned_bytes == 256 + 64 + 256


def test_a_saved_plan_names_its_runtime(store, run, file):
    store.ingest(file(one_layer(Network.lstm, "int8")))
    assert "TensorFlow Lite Micro needs" in run("plan", "net", "--save").stderr
    assert store.sql("SELECT runtime, alignment, arena_bytes - planned_bytes - persistent_bytes FROM plans").rows == [
        ("tflm", 16, 0)
    ]
    assert store.sql("SELECT count(*) FROM plan_offsets WHERE tensor_id IS NULL").rows == [(4,)]
    assert not store.doctor()
    assert "lower bound" in run("plan", "net", "--runtime", "ideal").stderr


def test_an_absurd_request_is_refused(store, run, tmp_path):
    store.ingest(save(dense(4), tmp_path / "net.onnx"))
    assert "at most" in run("plan", "net", "--alignment", 10**42, "--save", status=1).stderr
    with pytest.raises(QueryError, match="tflm or ideal"):
        store.memory_plan("net", runtime="tflite")


def test_real_models_have_the_reference_heads(shared):
    for name, expected in json.loads((shared / "tflite/reference.json").read_text()).items():
        plan = plan_arena(analysis_of(shared / f"tflite/{name}.tflite"))
        assert (plan.planned_bytes if plan.runtime == "tflm" else None) == expected.get("micro_arena_bytes")
