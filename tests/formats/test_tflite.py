import json
import random

import numpy as np
import pytest

from graphstore import ModelError
from tests.formats.tflite_files import Subgraph, tflite_bytes
from tests.formats.tflite_operators import IMAGE, OPERATORS, STEP_1, one_operator
from tests.support import Analysed, summary_of


@pytest.fixture
def read(tmp_path):
    def build(*subgraphs, signatures=(), input_shapes=None, **dims):
        path = tmp_path / "model.tflite"
        path.write_bytes(tflite_bytes(*subgraphs, signatures=signatures))
        return Analysed(path, dims, input_shapes)

    return build


@pytest.mark.parametrize("name", OPERATORS)
def test_shapes_are_inferred_and_costed(read, name):
    graph = one_operator(name)
    model = read(graph)
    assert (model.shape(f"t{graph.outputs[0]}"), model.macs, model.reason) == (*OPERATORS[name][2:], None)


def convolution(*shape, **fields):
    g = Subgraph()
    g.op("CONV_2D", g.input(*shape), g.weight(5, 3, 3, 4), g.weight(5), options="Conv2D", **STEP_1, **fields)
    return g


def test_a_fused_activation_is_an_attribute_of_a_shared_operator(read):
    model = read(convolution(*IMAGE, FusedActivationFunction=3))
    (node,) = model.graph.nodes
    assert (node.op_type, model.nodes[0].op, node.attributes["activation"]) == ("CONV_2D", "Conv", "Clip")
    assert (model.flops, model.params) == (2 * 240 * 36 + 240 + 240, 5 * 36 + 5)


def test_open_axes_bind_and_fixed_ones_resize(read):
    assert "--dim height=SIZE --dim width=SIZE" in read(convolution(-1, -1, -1, 4)).reason
    assert read(convolution(-1, -1, -1, 4), batch=2, height=3, width=7).macs == 2 * 3 * 7 * 5 * 36
    assert read(convolution(*IMAGE), input_shapes={"t0": (1, 3, 7, 4)}).macs == 3 * 7 * 5 * 36


def test_shape_arithmetic_is_followed(read):
    g = Subgraph()
    x, whole = g.input(-1, 6, 4), {"results": ["int32"]}
    sizes = g.op("SHAPE", x, options="Shape", OutType=2, **whole)
    bounds = g.constant([0]), g.constant([1]), g.constant([1])
    batch = g.op("STRIDED_SLICE", sizes, *bounds, options="StridedSlice", ShrinkAxisMask=1, **whole)
    rows = g.op("MUL", batch, g.constant(2), options="Mul", **whole)
    y = g.op("RESHAPE", x, g.op("PACK", rows, g.constant(-1), options="Pack", ValuesCount=2, **whole))
    assert read(g, batch=5).shape(f"t{y}") == [10, 12]


def test_weights_count_as_stored(read):
    def dense(weight):
        g = Subgraph()
        g.op("FULLY_CONNECTED", g.input(1, 8), weight(g), -1, options="FullyConnected")
        model = read(g)
        return model.params, model.weight_bytes

    scales = "QuantizationParameters", {"Scale": np.ones(6, np.float32), "ZeroPoint": np.zeros(6, np.int64)}
    rows = {"Format": 1, "ArraySegmentsType": 1, "ArraySegments": ("Int32Vector", {"Values": [0] * 7})}
    rows |= {"ArrayIndicesType": 3, "ArrayIndices": ("Uint8Vector", {"Values": bytes(5)})}
    sparsity = "SparsityParameters", {"DimMetadata": [("DimensionMetadata", rows)]}
    assert dense(lambda g: g.op("DEQUANTIZE", g.weight(6, 8, dtype="float16"))) == (48, 48 * 2)
    assert dense(lambda g: g.weight(6, 8, dtype="int8", Quantization=scales)) == (48, 48 + 6 * 4)
    assert dense(lambda g: g.tensor([6, 8], "int4", bytes(24))) == (48, 24)
    assert dense(lambda g: g.op("DENSIFY", g.tensor([6, 8], data=bytes(20), Sparsity=sparsity))) == (48, 20 + 28 + 5)


def squaring(layers=1):
    g = Subgraph()
    x, w = g.input(1, 4), g.weight(4, 4)
    for _ in range(layers):
        x = g.op("FULLY_CONNECTED", x, w, -1, options="FullyConnected")
    return g


def test_a_branch_is_assumed_until_it_is_given(read):
    g = Subgraph()
    g.op("IF", g.input(1, dtype="bool"), g.input(1, 4), options="If", ThenSubgraphIndex=1, ElseSubgraphIndex=2)
    assert read(g, squaring(1), squaring(3)).macs == 3 * 16
    model = read(g, squaring(1), squaring(3), t0=1)
    assert (model.macs, model.params) == (16, 16)


@pytest.mark.parametrize(
    ("is_counted", "dims", "macs"), [(True, {}, 7 * 16), (False, {}, None), (False, {"WHILE_0_trips": 3}, 48)]
)
def test_a_loop_runs_until_its_condition_fails(read, is_counted, dims, macs):
    main, condition, body = Subgraph(), Subgraph(), Subgraph()
    start = main.constant(0) if is_counted else main.input(dtype="int32")
    subgraphs = {"CondSubgraphIndex": 1, "BodySubgraphIndex": 2, "results": ["int32", "float32", "float32"]}
    main.op("WHILE", start, main.input(1, 4), main.weight(4, 4), options="While", **subgraphs)
    (count, _, _), (step, x, w) = ([g.input(dtype="int32"), g.input(1, 4), g.input(4, 4)] for g in (condition, body))
    condition.op("LESS", count, condition.constant(7), results=["bool"])
    step = body.op("ADD", step, body.constant(1), options="Add", results=["int32"])
    body.outputs = [step, body.op("FULLY_CONNECTED", x, w, -1, options="FullyConnected"), w]
    model = read(main, condition, body, **dims)
    assert (model.macs, model.params) == (macs, 16)


def test_a_composite_is_its_decomposition(read):
    g = Subgraph()
    g.op("STABLEHLO_COMPOSITE", g.input(1, 4), options="StableHLOComposite", Name="twice", DecompositionSubgraphIndex=1)
    assert (read(g, squaring(2)).macs, read(g, squaring(2)).node_count) == (32, 2)


def test_a_variable_is_a_buffer(read):
    g = Subgraph()
    handle = g.op("VAR_HANDLE", options="VarHandle", SharedName="state", results=["resource"])
    state = g.op("READ_VARIABLE", handle)
    g.tensors[state][0].extend([1, 100])
    total = g.op("ADD", g.input(1, 100), state, options="Add")
    g.op("ASSIGN_VARIABLE", handle, total, results=[])
    g.outputs = [total]
    model = read(g)
    assert (model.roles["state"], model.params, model.flops) == ("buffer", 0, 100)
    assert model.footprint_bytes == 400 + 3 * 400


def test_signatures_share_their_weights_and_are_modules(store, tmp_path):
    path = tmp_path / "two.tflite"
    path.write_bytes(tflite_bytes(squaring(1), squaring(2), signatures=["encode", "decode"]))
    store.ingest(path)
    summary = summary_of(store, "two")
    assert (summary["params"], len(summary["assumptions"])) == (16, 1)
    assert dict(store.sql("SELECT module, sum(macs) FROM nodes GROUP BY ALL").rows) == {"encode": 16, "decode": 32}


def test_an_unknown_operator_is_named_with_its_domain(read):
    g = Subgraph()
    g.op("FlexErf", g.input(4))
    assert "cost_rule('FlexErf', domain='tflite')" in read(g).reason


def test_a_subgraph_that_calls_itself_is_refused(read):
    g = Subgraph()
    g.op("IF", g.input(1, dtype="bool"), options="If")
    with pytest.raises(ModelError, match="subgraph 0 calls itself"):
        read(g)


def test_calls_that_multiply_are_refused(read):
    levels = [Subgraph() for _ in range(20)]
    for level, g in enumerate(levels):
        x = g.input(1, 4)
        for _ in range(4):
            x = g.op("CALL", x, options="Call", Subgraph=level + 1)
    with pytest.raises(ModelError, match="more than it has room for"):
        read(*levels, squaring())


def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "damaged.tflite", 0
    wholes = [tflite_bytes(one_operator(name)) for name in OPERATORS]
    for _ in range(600):
        data = bytearray(rng.choice(wholes))
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(data[: rng.choice([len(data), len(data), rng.randrange(1, len(data))])])
        try:
            Analysed(path)
        except ModelError:
            refused += 1
    assert 200 < refused < 600


def test_real_models_match_the_reference(shared, store):
    store.ingest(shared / "tflite")
    for name, expected in json.loads((shared / "tflite/reference.json").read_text()).items():
        summary, model = summary_of(store, name), Analysed(shared / f"tflite/{name}.tflite")
        assert (summary["node_count"], summary["macs"]) == (expected["nodes"], expected["macs"])
        assert (summary["unknown_nodes"], summary["assumptions"]) == (0, [])
        assert [model.shape(model.graph.tensors[t].name) for t in model.graph.outputs] == expected["outputs"]


@pytest.mark.parametrize(("kind", "has_zero_points", "extra"), [(2, False, 16), (2, True, 16 + 8), (1, False, 0)])
def test_blockwise_scales_are_counted_and_custom_ones_are_said_not_to_be(read, kind, has_zero_points, extra):
    g = Subgraph()
    x, scales, zero_points = g.input(1, 64), g.weight(4, 2, dtype="float16"), g.weight(4, 2, dtype="int8")
    details = {"DetailsType": kind, "Details": ("numbers", [scales, zero_points if has_zero_points else -1, 32])}
    weight = g.tensor((4, 64), "int4", bytes(128), Quantization=("QuantizationParameters", details))
    g.op("FULLY_CONNECTED", x, weight, -1, options="FullyConnected")
    model = read(g)
    assert (model.params, model.weight_bytes, len(model.graph.assumptions)) == (256, 128 + extra, kind != 2)
