import io
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphstore import GraphstoreError, ModelError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.db.rows import rows_of
from graphstore.formats import read_graph
from graphstore.formats.onnx.modules import module_of
from graphstore.formats.onnx.strip_weights import strip_weights
from graphstore.formats.source import LocalFile, ReadOptions
from tests.analysis.test_control_flow import BRANCHES, FUNCTIONS, STEADY, W
from tests.support import EXAMPLES, Analysed, onnx_model, save, weight

LINEAR = "g (float[1,512] x) => (y) { y = MatMul(x, w) }"
BIG = np.zeros((512, 512), np.float32)


class CountingStream(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


def as_constant():
    proto = onnx_model(LINEAR)
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(BIG)))
    return proto


def in_a_branch():
    branch = "() => (float[1,512] a) { a = MatMul(x, w) }"
    branches = f"then_branch = t {branch}, else_branch = e () => (float[1,512] b) {{ b = Relu(x) }}"
    proto = onnx_model(f"g (float[1,512] x, bool c) => (y) {{ y = If<{branches}>(c) }}")
    proto.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(BIG, "w"))
    return proto


@pytest.mark.parametrize(
    "build",
    [
        lambda: onnx_model(LINEAR, [numpy_helper.from_array(BIG, "w")]),
        lambda: onnx_model(LINEAR, [helper.make_tensor("w", TensorProto.FLOAT, BIG.shape, BIG.ravel())]),
        as_constant,
        in_a_branch,
    ],
)
def test_embedded_weights_are_counted_but_never_read(analysed, build):
    stream = CountingStream(build().SerializeToString())
    strip_weights(stream)
    assert stream.bytes_read < BIG.nbytes / 100
    model = analysed(build())
    assert (model.params, model.weight_bytes, model.macs) == (BIG.size, BIG.nbytes, BIG.size)


def test_a_sparse_weight_has_its_dense_count_and_its_stored_bytes(analysed):
    proto = onnx_model(LINEAR)
    values, indices = numpy_helper.from_array(np.ones(3, np.float32), "w"), numpy_helper.from_array(np.arange(3))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [512, 4]))
    model = analysed(proto)
    assert (model.params, model.weight_bytes) == (512 * 4, 3 * 4 + 3 * 8)


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_files_list_weights_as_inputs_and_operands_as_attributes(analysed, opset):
    text = """g (float[1,6] x, float[6,4] w) => (y) {
        a = MatMul(x, w)  b = Unsqueeze<axes=[0]>(a)  y = ReduceMean<axes=[2], keepdims=0>(b) }"""
    model = analysed(text, weight("w", 6, 4), opset=opset)
    assert (model.input_count, model.params, model.shape("y")) == (1, 24, [1, 1])


def test_constant_nodes_of_every_kind(analysed):
    text = """g (float[2,6] x) => (y) { t = Constant<value_ints=[3,4]>()  k = Constant<value_float=2.0>()
        s = Constant<value_string="a">()  r = Reshape(x, t)  y = Mul(r, k) }"""
    model = analysed(text)
    assert (model.shape("y"), model.flops, model.params) == ([3, 4], 12, 0)


def test_unnamed_and_repeated_names(analysed):
    proto = onnx_model("g (float[2] x) => (y) { a = Relu(x) b = Neg(a) y = Neg(b) }")
    proto.graph.node[1].name = proto.graph.node[2].name = "twin"
    assert [node.name for node in analysed(proto).graph.nodes] == ["Relu_0", "twin", "twin"]


@pytest.mark.parametrize(
    ("name", "scopes", "module"),
    [
        ("/layer1/layer1.0/conv1/Conv", None, "layer1.0.conv1"),
        ("/encoder/layer.0/output/Add_1", None, "encoder.layer.0.output"),
        ("Constant_12", None, None),
        ("node_view", "['', 'h.0', 'h.0.mlp', 'view_10']", "h.0.mlp"),
        ("node_add", "['', 'add']", None),
    ],
)
def test_module_paths(name, scopes, module):
    assert module_of(name, scopes and {"pkg.torch.onnx.name_scopes": scopes}) == module


@pytest.mark.parametrize("location", ["../outside.bin", "{outside}", "link.bin", "sub/../../outside.bin"])
def test_external_data_never_leads_out_of_the_folder(tmp_path, location):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(np.array([6, 4]).tobytes())
    target = weight("target", 2, dtype=TensorProto.INT64)
    target.external_data[0].value = location.format(outside=outside)
    path = save(onnx_model("g (float[24] x) => (y) { y = Reshape(x, target) }", [target]), tmp_path / "in/m.onnx")
    (path.parent / "link.bin").symlink_to(outside)
    assert Analysed(path).shape("y") == [None, None]


def nested_ifs(levels):
    body = "y = Relu(x)"
    for _ in range(levels):
        body = f"y = If<then_branch = t () => (y) {{ {body} }}, else_branch = e () => (y) {{ y = Neg(x) }}>(c)"
    return onnx_model(f"g (float[1] x, bool c) => (y) {{ {body} }}")


def doubling_functions(levels):
    header = '<domain: "custom", opset_import: ["": 21, "custom": 1]>'
    functions = [f"{header} F{i} (a) => (c) {{ b = custom.F{i + 1}(a) c = custom.F{i + 1}(b) }}" for i in range(levels)]
    return onnx_model("g (float[1] x) => (y) { y = custom.F0(x) }\n" + "\n".join(functions))


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (lambda: nested_ifs(28), "nested"),
        (lambda: doubling_functions(23), "nodes"),
        (lambda: onnx_model(f"g (float[{','.join('1' * 33)}] x) => (y) {{ y = Relu(x) }}"), "axes"),
    ],
)
def test_input_past_a_limit_is_refused(analysed, build, what):
    with pytest.raises(ModelError, match=f"too many .*{what}"):
        analysed(build())


def test_a_huge_constant_is_sized_but_not_made(analysed):
    text = "g () => (y) <int64[2] size = {1000000, 1000000}> { y = ConstantOfShape(size) }"
    assert analysed(text).specs["y"].bytes == 4 * 10**12


def fuzz_seeds():
    flow = f"""g (float[1,8] x, bool flag) => (y) <int64 ten = {{10}}, bool yes = {{1}}, int64[2] t = {{2, -1}}> {{
        a = If{BRANCHES}(flag)  b, rows = Loop{STEADY}(ten, yes, a)  d = custom.Twice(b, w)  y = Reshape(d, t) }}"""
    return [onnx_model(flow + FUNCTIONS, [W]).SerializeToString(), (EXAMPLES / "bilstm.onnx").read_bytes()]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        if rng.random() < 0.9:
            data[at] = rng.choice([0, 1, 2, 7, 127, 255, data[at] ^ 1, rng.randrange(256)])
        else:
            data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
    return bytes(data)


def survives(path):
    try:
        rows_of(analyse(read_graph(LocalFile(str(path)), ReadOptions()), Sizes({"seq": 3})))
    except GraphstoreError:
        return False
    return True


def test_damaged_files_raise_only_our_error(tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "m.onnx", set()
    for seed in fuzz_seeds():
        for _ in range(400):
            path.write_bytes(mutated(seed, rng))
            outcomes.add(survives(path))
    assert outcomes == {True, False}


def test_every_truncation_is_refused(tmp_path):
    data = onnx.load(EXAMPLES / "bilstm.onnx", load_external_data=False).SerializeToString()
    for length in [*range(0, len(data), 97), *range(len(data) - 8, len(data))]:
        (tmp_path / "m.onnx").write_bytes(data[:length])
        assert not survives(tmp_path / "m.onnx"), length


def test_gathered_scales_are_no_parameters(tmp_path):
    text = """g (int64[1,5] ids) => (y) <int64[1] last = {-1}, int64[3] sizes = {1, 5, 128}> {
        rows = Gather(table, ids) floats = Cast<to = 1>(rows) picked = Gather(scales, ids)
        column = Unsqueeze(picked, last) blocks = Mul(floats, column) hidden = Reshape(blocks, sizes)
        y = com.microsoft.MatMulNBits<K = 128, N = 512, bits = 8, block_size = 32>(hidden, table, scales) }"""
    weights = [weight("table", 512, 4, 32, dtype=TensorProto.UINT8), weight("scales", 512, 4)]
    assert Analysed(save(onnx_model(text, weights), tmp_path / "net.onnx")).params == 512 * 128


@pytest.mark.parametrize(("kind", "params"), [("int64", 0), ("float", 8)])
def test_rotary_frequencies_are_told_by_what_they_multiply(kind, params, tmp_path):
    text = f"g ({kind}[5,1] x) => (a, b) {{ at = Cast<to = 1>(x) angle = Mul(at, w) a = Sin(angle) b = Cos(angle) }}"
    assert Analysed(save(onnx_model(text, [weight("w", 8)]), tmp_path / "net.onnx")).params == params


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("saved_model.pb", b"\x08\x01\x12\x02\x0a\x00", "SavedModel"),
        ("frozen.pb", b"\x0a\x03\x0a\x01x", "tf2onnx"),
        ("net.keras", b"PK\x05\x06" + bytes(18), "a Keras model"),
        ("net.zip", b"PK\x03\x04" + bytes(26) + b'metadata.json{"keras_version": "3"}', "a Keras model"),
        ("net.pte", b"\x1c\0\0\0ET12" + bytes(8), "ExecuTorch"),
    ],
)
def test_another_frameworks_file_gets_its_own_advice(name, content, advice, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=advice):
        Analysed(tmp_path / name)
