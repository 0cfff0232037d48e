"""An operator goes by one name, and has one set of attributes, whatever the format."""

import json

import numpy as np
import pytest
from onnx import numpy_helper

import graphstore
from graphstore import GraphstoreError, check
from graphstore.ops import custom
from graphstore.ops.registry import RULES
from tests.formats.tflite_files import Subgraph, tflite_bytes
from tests.support import EXAMPLES, Analysed, onnx_model, save, summary_of

NAMES = ["Conv", "CONV_2D", "tflite::CONV_2D"]
RELU6 = 3
# MobileNetV2's table 2: expansion, channels, repeats and stride.
BOTTLENECKS = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def conv(graph, x, inputs, outputs, kernel=1, stride=1, activation=RELU6, is_depthwise=False):
    settings = {"StrideH": stride, "StrideW": stride, "FusedActivationFunction": activation}
    if is_depthwise:
        filters = graph.weight(1, kernel, kernel, outputs)
        return graph.op("DEPTHWISE_CONV_2D", x, filters, options="DepthwiseConv2D", DepthMultiplier=1, **settings)
    return graph.op("CONV_2D", x, graph.weight(outputs, kernel, kernel, inputs), options="Conv2D", **settings)


def mobilenet_v2(path):
    graph = Subgraph()
    x, width = conv(graph, graph.input(1, 224, 224, 3), 3, 32, 3, 2), 32
    for expansion, channels, repeats, stride in BOTTLENECKS:
        for repeat in range(repeats):
            inner = width * expansion
            y = conv(graph, x, width, inner) if expansion > 1 else x
            y = conv(graph, y, inner, inner, 3, 1 if repeat else stride, is_depthwise=True)
            y = conv(graph, y, inner, channels, activation=0)
            x, width = graph.op("ADD", x, y) if repeat else y, channels
    conv(graph, x, width, 1280)
    path.write_bytes(tflite_bytes(graph))
    return path


@pytest.fixture
def one_conv(tmp_path):
    graph = Subgraph()
    conv(graph, graph.input(1, 8, 8, 3), 3, 4, kernel=3)
    (tmp_path / "one.tflite").write_bytes(tflite_bytes(graph))
    return tmp_path / "one.tflite"


def test_every_spelling_works_everywhere(store, one_conv):
    store.ingest(one_conv)
    for name in NAMES:
        assert len(store.match(f"(:{name})->(:Clip)")) == 1
        assert store.query("offload_summary", [name]).to_dicts()[0]["flops_share"] == 1
        assert not store.query("unsupported_ops", [name]) and not check(store, allowed_ops=[name])
    assert store.query("unsupported_ops", ["DEPTHWISE_CONV_2D"]).rows == [("one", "tflite::CONV_2D", 1)]
    for ask in (
        lambda: store.match("(:CONV_2)"),
        lambda: store.query("offload_summary", ["CONV_2"]),
        lambda: store.query("unsupported_ops", ["CONV_2"]),
        lambda: check(store, allowed_ops=["CONV_2"]),
        lambda: graphstore.cost_rule("CONV_2", replace=True)(lambda op: graphstore.Cost()),
    ):
        with pytest.raises(GraphstoreError, match="Did you mean 'CONV_2D'"):
            ask()


@pytest.fixture
def restored_rules():
    before = dict(RULES)
    yield
    RULES.update(before)
    custom.forget_results()


@pytest.mark.parametrize(("name", "channels"), [("Conv", 1), ("CONV_2D", 3), ("tflite::CONV_2D", 3)])
def test_a_cost_rule_takes_every_spelling(restored_rules, one_conv, name, channels):
    """One for the shared name sees the channels first."""
    graphstore.cost_rule(name, replace=True)(lambda op: graphstore.Cost(macs=op.input(0).shape[channels]))
    assert Analysed(one_conv).macs == 3


def count_both(store, model):
    query = """SELECT count(*) FROM nodes
        WHERE model = ? AND op = 'Conv' AND (canonical_attributes->'kernel_shape') = '[3,3]'"""
    return len(store.match("(:Conv)->(:Relu|Clip)", model)), store.sql(query, [model]).scalar()


def test_mobilenet_is_the_same_in_onnx_and_tflite(store, tmp_path):
    store.ingest([EXAMPLES / "mobilenet_v2.onnx", mobilenet_v2(tmp_path / "lite.tflite")])
    assert count_both(store, "mobilenet_v2") == count_both(store, "lite") == (35, 18)
    # The example pads in nodes of their own, so its inputs are larger.
    shapes = "SELECT DISTINCT filter_shape, output_shape, strides, group_count FROM conv_shapes_of(?) ORDER BY ALL"
    assert store.sql(shapes, ["lite"]).rows == store.sql(shapes, ["mobilenet_v2"]).rows


def test_mobilenet_from_torch(store):
    torch = pytest.importorskip("torch", reason="needs torch")
    from tests.formats.converted.torch_models import mobilenet

    store.ingest_torch(mobilenet().eval(), torch.zeros(1, 3, 64, 64), name="net")
    # torch keeps each batch normalisation as a node.
    assert count_both(store, "net") == (35, 18)
    assert len(store.match("(:Conv|BatchNormalization)->(:Clip)")) == 35
    assert len(store.match("(:Conv)->(:BatchNormalization)->(:Clip)")) == 35


def qdq_convolutions(path):
    steps = "".join(
        f"""q{i} = QuantizeLinear(c{i}, s, z) d{i} = DequantizeLinear(q{i}, s, z) f{i} = DequantizeLinear(w{i}, s, wz)
        c{i + 1} = Conv<pads = [1, 1, 1, 1]>(d{i}, f{i}) """
        for i in range(3)
    )
    text = f"""g (float[1, 16, 32, 32] c0) => (float[1, 16, 32, 32] y)
        <float s = {{0.1}}, uint8 z = {{0}}, int8 wz = {{0}}> {{
        {steps} q = QuantizeLinear(c3, s, z) y = DequantizeLinear(q, s, z) }}"""
    weights = [numpy_helper.from_array(np.full((16, 16, 3, 3), i + 1, "i1"), f"w{i}") for i in range(3)]
    return save(onnx_model(text, weights), path)


def test_a_qdq_file_is_the_integer_model_that_it_is(store, tmp_path):
    store.ingest(qdq_convolutions(tmp_path / "net.onnx"))
    store.derive("net", "f", fuse=True)
    image = 16 * 32 * 32
    for row in store.query("offload_summary", ["Conv:uint8"]).to_dicts():
        assert (row["islands"], row["supported_islands"]) == (3, 1)
        summary = summary_of(store, row["model"])
        assert (summary["kernel_count"], summary["peak_activation_bytes"]) == (5, 4 * image + image)
        assert summary["memory_bytes"] == 2 * 5 * image + 3 * (2 * image + 16 * 16 * 9 + 5) + 2 * 5 + 3 * 5
    assert store.sql("SELECT DISTINCT dtype FROM roofline('net', 't4') WHERE op = 'Conv'").rows == [("uint8",)]


def test_fusion_candidates_are_what_fusing_saves(store):
    store.ingest(EXAMPLES / "bert_base.onnx", dims={"seq": 16})
    query = "SELECT sum(saved_bytes), count(*) FILTER (fusion = 'attention') FROM fusion_candidates('bert_base')"
    on_demand = store.sql(query).rows
    store.derive("bert_base", "f", fuse=True)
    saved = summary_of(store, "bert_base")["memory_bytes"] - summary_of(store, "bert_base@f")["memory_bytes"]
    assert on_demand == store.sql(query).rows == [(saved, 12)]


def test_doctor_finds_a_variant_that_contradicts_itself(store, tmp_path):
    store.ingest(EXAMPLES / "bert_base.onnx", dims={"seq": 4})
    store.derive("bert_base", "tp", tensor_parallel=2)
    assert not store.doctor()
    (path,) = graphstore.export(store, tmp_path / "tp.json", "bert_base@tp")
    document = json.loads(path.read_text())
    next(t for t in document["tensors"] if t.get("shape") == [768, 384])["shape"] = [768, 768]
    path.write_text(json.dumps(document))
    store.ingest(path, name="broken")
    assert [(model, problem.split(":")[0]) for model, problem, _ in store.doctor()] == [("broken", "is no valid graph")]
