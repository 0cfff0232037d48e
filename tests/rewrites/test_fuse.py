import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphstore import GraphBuilder
from tests.analysis.test_control_flow import BRANCHES, STEADY, W
from tests.rewrites.conftest import Variant
from tests.support import EXAMPLES, Analysed, onnx_model, save, sweep_size, weight


def assert_sound(fused):
    nodes, topology = fused.graph.nodes, fused.analysis.topology
    waits = nx.DiGraph()
    for node, reads in zip(nodes, topology.reads):
        writers = [nodes[p].kernel for t in reads if (p := topology.producers[t]) is not None]
        waits.add_edges_from((kernel, node.kernel) for kernel in writers if kernel != node.kernel)
    assert nx.is_directed_acyclic_graph(waits)
    assert {node.kernel for node in nodes} == set(range(fused.kernel_count))
    for total in ("macs", "flops", "params", "weight_bytes", "node_count"):
        assert getattr(fused, total) == fused.base[total]
    for total in ("memory_bytes", "peak_activation_bytes"):
        assert fused.base[total] is None or getattr(fused, total) <= fused.base[total]


def test_a_contraction_takes_its_bias_activation_and_residual(variant):
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        m = MatMul(x, w) a = Add(m, b) s = Sigmoid(a) t = Mul(a, s) y = Add(t, x) }"""
    fused = variant(text, weight("w", 8, 8), weight("b", 8), fuse=True)
    assert fused.kernels() == ["MatMul Add Sigmoid Mul Add"]
    assert fused.memory_bytes == 4 * (32 + 64 + 8 + 32)  # x once, the weights, y
    assert fused.peak_activation_bytes == 4 * (32 + 32)


def test_an_element_wise_kernel_runs_in_place(variant):
    fused = variant("g (float[1, 1000] x) => (float[1, 1000] y) { a = Relu(x) b = Relu(a) y = Relu(b) }", fuse=True)
    assert (fused.kernel_count, fused.memory_bytes, fused.peak_activation_bytes) == (1, 8000, 4000)


SPELLINGS = {
    "layer norm": """m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, two)
        s = Sqrt(e) n = Div(d, s) g = Mul(n, w) y = Add(g, w)""",
    "layer norm of tf2onnx": """m = ReduceMean(x, last) d = Sub(x, m) p = Mul(d, d) v = ReduceMean(p, last)
        e = Add(v, two) s = Sqrt(e) r = Reciprocal(s) g = Mul(r, w) a = Mul(x, g) b = Mul(m, g) c = Sub(w, b)
        y = Add(a, c)""",
    "RMS norm": "p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, two) s = Sqrt(e) n = Div(x, s) y = Mul(w, n)",
    "GELU": "d = Div(x, two) e = Erf(d) a = Add(e, two) m = Mul(x, a) y = Mul(m, two)",
    "rotary": """a = Mul(x, w) l = Slice(x, zero, half, last) h = Slice(x, half, end, last) n = Neg(h)
        c = Concat<axis = -1>(n, l) b = Mul(c, w) y = Add(a, b)""",
    "attention of torch": """t = Transpose<perm = [0, 2, 1]>(x) q = Mul(x, two) k = Mul(t, two) s = MatMul(q, k)
        p = Softmax(s) n = IsNaN(p) z = Where(n, two, p) y = MatMul(z, x)""",
    "attention of Keras": """q = Mul(x, two) s = Einsum<equation = "bkd,bqd->bqk">(x, q) p = Softmax(s)
        y = Einsum<equation = "bqk,bkd->bqd">(p, x)""",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_written_out_operator_is_one_kernel(variant, name):
    constants = "<int64[1] last = {-1}, int64[1] zero = {0}, int64[1] half = {4}, int64[1] end = {8}, float two = {2}>"
    fused = variant(
        f"g (float[2, 16, 8] x) => (float[2, 16, 8] y) {constants} {{ {SPELLINGS[name]} }}", weight("w", 8), fuse=True
    )
    assert fused.kernel_count == 1
    assert fused.total("bytes_written") == 4 * 2 * 16 * 8


def test_a_classifier_is_no_attention(variant):
    text = "g (float[4, 8] x) => (float[4, 8] y) { m = MatMul(x, w) p = Softmax(m) y = MatMul(p, w) }"
    assert variant(text, weight("w", 8, 8), fuse=True).kernels() == ["MatMul", "Softmax", "MatMul"]


@pytest.mark.parametrize(
    "text",
    [
        f"g (float[1,8] x) => (float[] y, float[] z) <int64 n = {{3}}> {{ r = Relu(x) y, z = Loop{STEADY}(n, , r) }}",
        f"g (float[1,8] x, bool c) => (float[] y) {{ i = If{BRANCHES}(c) r = Relu(i) y = Add(r, x) }}",
    ],
)
def test_bodies_are_fused_apart(variant, text):
    assert_sound(variant(text, W, fuse=True))


def test_resnet_has_a_kernel_for_each_layer(variant):
    fused = variant(EXAMPLES / "resnet50.onnx", dims={"height": 224, "width": 224}, fuse=True)
    assert fused.kernel_count == 53 + 3  # its convolutions, two pools and the classifier


def test_corpus(corpus):
    for name in corpus.names:
        assert_sound(fused := corpus(name, fuse=True))
        if any(word in name for word in ("bert", "gpt", "llama", "minilm", "vit", "swin")):
            assert all(c.bytes_read == c.bytes_written == 0 for _, c in fused.rows if c.op == "Softmax"), name


def test_minilm_is_as_lean_as_onnx_runtime_makes_it(corpus):
    ours, theirs = corpus("minilm", fuse=True), corpus("minilm_ort_fused", fuse=True).base
    assert ours.memory_bytes <= 1.2 * theirs["memory_bytes"]
    assert ours.kernel_count <= 1.5 * theirs["node_count"]


NETWORKS = [
    """g (float[1, 8, 16, 16] x) => (float[1, 8] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) r = Relu(a) b = Conv<pads = [1, 1, 1, 1]>(r, v) s = Add(b, r) t = Relu(s)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t) q = GlobalAveragePool(p)
        f = Flatten(q) y = Gemm(f, u) }""",
    """g (float[1, 8, 16, 16] x) => (float[1, 16, 14, 14] y) {
        a = Conv(x, w) b = Conv(x, v) s = Sigmoid(a) m = Mul(a, s) y = Concat<axis = 1>(m, b) }""",
]


@pytest.mark.parametrize("text", NETWORKS)
def test_a_qdq_group_is_one_integer_kernel(variant, text, tmp_path):
    from onnx import numpy_helper
    from onnxruntime import quantization

    random = np.random.default_rng(0)
    shapes = {"w": (8, 8, 3, 3), "v": (8, 8, 3, 3), "u": (8, 8)}
    weights = [numpy_helper.from_array(random.normal(size=s).astype("float32"), n) for n, s in shapes.items()]
    source = save(onnx_model(text, weights), tmp_path / "float.onnx")

    def quantized(form):
        samples = iter([{"x": random.normal(size=(1, 8, 16, 16)).astype("float32")}])
        reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
        quantization.quantize_static(source, path := tmp_path / f"{form}.onnx", reader, quant_format=form)
        return path

    assert_sound(fused := variant(quantized(quantization.QuantFormat.QDQ), fuse=True))
    assert fused.peak_activation_bytes <= Analysed(quantized(quantization.QuantFormat.QOperator)).peak_activation_bytes
    assert {cost.dtype for _, cost in fused.rows if cost.macs} == {"int8"}
    live = [fused.analysis.shapes.specs[t].dtype for t in fused.analysis.costs.lifetimes]
    assert live.count("float32") == 2  # the input and the output
    first = next(cost for _, cost in fused.rows if cost.macs)
    assert first.bytes_read == 8 * 16 * 16 + 8 * 8 * 3 * 3 + 4 + 1  # its input, its weight, a scale and a zero point


@st.composite
def random_graphs(draw):
    b = GraphBuilder()
    tensors = [b.input(f"x{i}", [4, draw(st.sampled_from([4, 16]))]) for i in range(draw(st.integers(1, 3)))]
    for step in range(draw(st.integers(1, 25))):
        x = draw(st.sampled_from(tensors[-6:]))
        alike = draw(st.sampled_from([t for t in tensors if t.shape == x.shape]))
        kind = draw(st.sampled_from("Relu Add Mul MatMul Softmax Transpose norm Reshape Concat attention".split()))
        if kind == "MatMul":
            y = b.op(kind, x, b.weight(f"w{step}", [x.shape[1], draw(st.sampled_from([1, 4, 64]))]))
        elif kind == "norm":
            y = b.op("Sub", x, b.op("ReduceMean", x, [-1]))
        elif kind == "Reshape":
            y = b.op(kind, x, b.op("Shape", alike))
        elif kind == "attention":
            y = b.op("MatMul", b.op("Softmax", b.op("MatMul", x, b.op("Transpose", alike))), alike)
        elif kind == "Concat":
            y = b.op(kind, x, alike, axis=1)
        else:
            y = b.op(kind, x, alike) if kind in ("Add", "Mul") else b.op(kind, x)
        tensors.append(y)
    b.output(*dict.fromkeys([tensors[-1], *draw(st.lists(st.sampled_from(tensors), max_size=2))]))
    return b.build()


@settings(max_examples=sweep_size(40, 200))
@given(random_graphs())
def test_kernels_are_an_acyclic_partition_and_cost_no_more(graph):
    assert_sound(Variant(graph, {}, {"fuse": True}))
