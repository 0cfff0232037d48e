"""OpenVINO, Core ML, StableHLO and .ort files, as their own converters wrote them. See `converted/generate.py`."""

import random
import re
import tarfile
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest

from graphstore import ModelError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.errors import NotAModelError
from graphstore.formats import read_graph
from graphstore.formats.coreml.schema import model_class
from graphstore.formats.source import LocalFile, ReadOptions
from tests.durability.fuzzing import ROUNDS, byte_mutants, text_mutants
from tests.durability.test_fuzz import fuzz
from tests.support import ROOT, Analysed

PROGRAM = "Data/com.apple.CoreML/model.mlmodel"
MATRICES = 500 * 64 + 2 * (4 * 64 * 64 + 2 * 64 * 256)
OTHER_PARAMS = 32 * 64 + 2 * (4 * 64 + 256 + 64) + 5 * 2 * 64 + 64 * 10 + 10
# MACs, parameters, and the channels of batch normalisation. torchvision publishes the first two's parameters.
MODELS = {
    "resnet18": (1_814_073_344, 11_689_512, 4_800),
    "mobilenet": (300_774_272, 3_504_872, 17_056),
    "transformer": (2 * 32 * (4 * 64 * 64 + 2 * 64 * 256 + 2 * 32 * 64) + 64 * 10, MATRICES + OTHER_PARAMS, 0),
}
FUNCTION = "module @m {{\n  func.func public @main({}) -> tensor<2x4xf32> {{\n{}\n  }}\n}}\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("converted") / "models.tar.xz") as archive:
        archive.extractall(path := tmp_path_factory.mktemp("converted"), filter="data")
    return path


@pytest.fixture
def read(folder):
    def analysed(name, input_shapes=None, **dims):
        return Analysed(folder / name / PROGRAM if name.endswith("mlpackage") else folder / name, dims, input_shapes)

    return analysed


@pytest.mark.parametrize("suffix", ["onnx", "ort", "xml", "mlpackage", "mlir"])
@pytest.mark.parametrize("name", MODELS)
def test_every_format_gives_the_same_counts(read, name, suffix):
    model, (macs, params, normalized) = read(f"{name}.{suffix}"), MODELS[name]
    # All but JAX fold a normalisation's scale into its convolution.
    assert (model.macs, model.params) == (macs, params if suffix == "mlir" else params - normalized)
    assert model.flops and model.peak_activation_bytes
    assert [node.label for node in model.graph.nodes if node.opset is None] == []


@pytest.mark.parametrize("name", ["assorted.ort", "assorted.xml", "assorted.mlpackage", "assorted_open.xml"])
def test_rarer_operators_cost_what_they_do_in_onnx(read, name):
    model = read(name, **{"height": 16, "width": 16} if "open" in name else {})
    assert (model.macs, model.reason) == (read("assorted.onnx").macs, None)


def test_stablehlo_loops_branches_and_transposed_convolutions(read):
    model = read("assorted.mlir")
    transposed, gru, square = 8 * 8 * 3 * 3 * 3 * 6, 32 * 3 * (12 * 5 + 5 * 5), 32 * 5 * 5
    assert (model.macs, model.reason) == (transposed + gru + (1 + 3) * square, None)
    assert model.params == 3 * 3 * 3 * 6 + 6 + 3 * (12 * 5 + 5 * 5) + 4 * 5


def test_open_sizes_are_bound(read):
    assert read("mobilenet_open.xml", batch=3, height=224, width=224).macs == 3 * MODELS["mobilenet"][0]
    assert read("resnet18_open.mlir", b=3).macs == 3 * MODELS["resnet18"][0]
    assert read("transformer_open.mlir", b=3).macs == 3 * MODELS["transformer"][0]
    assert read("transformer_open.mlpackage", {"x": (1, 32)}).macs == MODELS["transformer"][0]
    assert read("transformer_open.mlpackage").shape("x") == [1, 16]


@pytest.mark.parametrize(
    ("name", "matrix_bytes"),
    [
        ("int8", MATRICES + 2 * (500 + 2 * (4 * 64 + 256 + 64))),
        ("int4", MATRICES // 2 + 2 * MATRICES // 32),
        ("palette", MATRICES // 2 + 13 * 2 * 16),
        ("palette_ios16", MATRICES // 2 + 13 * 2 * 16),
        ("sparse", 2 * MATRICES // 4 + MATRICES // 8),
    ],
)
def test_compressed_core_ml_weights_have_their_files_bytes(folder, read, name, matrix_bytes):
    model = read(f"transformer_{name}.mlpackage")
    assert (model.macs, model.params) == MODELS["transformer"][:2]
    # Pruning also drops the few weights that tie with its threshold.
    assert model.weight_bytes == pytest.approx(matrix_bytes + 2 * OTHER_PARAMS, abs=128 if name == "sparse" else 0)
    files = (folder / f"transformer_{name}.mlpackage/Data").rglob("*.*")
    assert model.flash_bytes == sum(path.stat().st_size for path in files if path.is_file())


def test_compressed_openvino_weights_have_their_files_bytes(folder, read):
    model = read("quantized.xml")
    assert (model.macs, model.params) == (8 * 64, 8 * 64)
    # All but the Reshape's two sizes.
    assert model.weight_bytes == (folder / "quantized.bin").stat().st_size - 2 * 8


@pytest.mark.parametrize(("name", "input_name"), [("resnet18", "x"), ("resnet18_unnamed", "arg102")])
def test_which_arguments_are_weights_is_an_assumption(folder, read, name, input_name):
    graph = read(f"{name}.mlir").graph
    assert [graph.tensors[t].name for t in graph.inputs] == [input_name]
    assert "--inputs" in graph.assumptions[0]
    for given in (input_name, "102", "-1"):
        settled = read_graph(LocalFile(str(folder / f"{name}.mlir")), ReadOptions(inputs=(given,)))
        assert (settled.inputs, settled.assumptions) == (graph.inputs, [])
        assert analyse(settled, Sizes()).costs.totals["params"] == MODELS["resnet18"][1]
    with pytest.raises(ModelError, match="not one of its arguments"):
        read_graph(LocalFile(str(folder / f"{name}.mlir")), ReadOptions(inputs=("image",)))


def test_weights_that_a_function_closes_over_are_constants(read):
    model = read("transformer_closed.mlir")
    assert (model.macs, model.params, model.graph.assumptions) == (*MODELS["transformer"][:2], [])


def test_the_input_may_come_before_the_weights(tmp_path):
    product = """%0 = "stablehlo.dot_general"(%arg0, %arg1) {dot_dimension_numbers = #stablehlo.dot<
        lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>}
        : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>""".replace("\n", "")
    text = FUNCTION.format("%arg0: tensor<2x3xf32>, %arg1: tensor<3x4xf32>", f"{product}\nreturn %0 : tensor<2x4xf32>")
    (tmp_path / "net.txt").write_text(text, newline="\r\n", encoding="utf-8-sig")
    model = Analysed(tmp_path / "net.txt")
    assert (model.macs, model.params) == (2 * 3 * 4, 3 * 4)


def test_they_are_matched_predicted_and_derived_like_any_other(store, folder):
    for suffix in ("ort", "xml", "mlpackage", "mlir"):
        store.ingest(folder / f"mobilenet.{suffix}", name=suffix)
    assert {row["matches"] for row in store.match("(:Conv)", count=True).to_dicts()} == {52}
    query = "SELECT count(*) FROM nodes WHERE canonical_attributes->>'kernel_shape' = '[3,3]' GROUP BY model"
    assert store.sql(query).rows == [(18,)] * 4
    assert len(store.predict(device="rtx-4090", runtime="torch")) == 4
    store.derive(label="int8", weights="int8", activations="int8", fuse=True)
    for row in store.sql("FROM model_summary WHERE model LIKE '%@int8'").to_dicts():
        assert row["macs"] == MODELS["mobilenet"][0]
        assert row["params"] < row["weight_bytes"] < 1.1 * row["params"]
        assert 54 <= row["kernel_count"] <= 55


def test_an_openvino_model_of_tokens_has_a_seq(folder, tmp_path):
    tree = ElementTree.parse(folder / "transformer.xml")
    tree.findall(".//layer[@type='Parameter']//dim")[1].text = "-1"
    tree.write(tmp_path / "net.xml")
    (tmp_path / "net.bin").write_bytes((folder / "transformer.bin").read_bytes())
    assert Analysed(tmp_path / "net.xml", {"seq": 32}).macs == MODELS["transformer"][0]


def test_other_xml_and_mlir_are_no_models(tmp_path):
    for name, text in (("pom.xml", "<project><net a='1'/></project>"), ("a.mlir", "module {\n}\n")):
        (tmp_path / name).write_text(text)
        with pytest.raises(NotAModelError):
            Analysed(tmp_path / name)


def test_entities_are_never_expanded(tmp_path):
    (tmp_path / "net.xml").write_text('<!DOCTYPE net SYSTEM "a.dtd"><net version="11">&a;</net>')
    with pytest.raises(ModelError, match="DTD"):
        Analysed(tmp_path / "net.xml")


def test_calls_that_multiply_are_refused_before_they_are_inlined(tmp_path):
    def function(name, callee):
        return f"func.func @{name}() {{\n" + f"call @{callee}() : () -> ()\n" * 10 + "return\n}\n"

    text = function("main", "f0") + "".join(function(f"f{n}", f"f{n + 1}") for n in range(12))
    (tmp_path / "net.mlir").write_text(text + "func.func @f12() {\nreturn\n}\n")
    with pytest.raises(ModelError, match="once calls are inlined"):
        Analysed(tmp_path / "net.mlir")


@pytest.mark.parametrize("name", ["assorted.xml", "assorted.mlir", "assorted.ort", f"assorted.mlpackage/{PROGRAM}"])
def test_a_truncated_file_is_refused(folder, tmp_path, name):
    data = (folder / name).read_bytes()
    (path := tmp_path / Path(name).name).write_bytes(data[: len(data) // 3])
    with pytest.raises(ModelError, match="truncated"):
        Analysed(path)


@pytest.mark.parametrize(
    "name", ["assorted.ort", f"assorted.mlpackage/{PROGRAM}", f"transformer_palette.mlpackage/{PROGRAM}"]
)
def test_fuzzed_bytes(folder, tmp_path, name):
    fuzz(byte_mutants((folder / name).read_bytes(), name, rounds=ROUNDS // 2), tmp_path / Path(name).name)


@pytest.mark.parametrize(
    ("name", "joints"), [("assorted_open.xml", '"'), ("quantized.xml", '"'), ("assorted.mlir", " []<>,")]
)
def test_fuzzed_text(folder, tmp_path, name, joints):
    text = "".join(line for line in (folder / name).read_text().splitlines(True) if not line.startswith("#loc"))
    if name.endswith("xml"):
        (tmp_path / name).with_suffix(".bin").write_bytes((folder / name).with_suffix(".bin").read_bytes())
    pieces = text.translate({ord(joint): f"~{joint}~" for joint in joints})
    fuzz((mutant.encode(errors="replace") for mutant in text_mutants([pieces], ROUNDS // 2)), tmp_path / name)


def names_known_to(reader):
    """Every word of its tables, and so every operator that it maps."""
    return sorted(set(re.findall(r"\w{3,}", (ROOT / f"graphstore/formats/{reader}/operators.py").read_text())))


def test_openvino_layers_of_the_wrong_type(folder, tmp_path):
    def mutants():
        rng, names = random.Random(0), names_known_to("openvino")
        tree = ElementTree.parse(folder / "assorted.xml").getroot()
        values = [value for data in tree.iter("data") for value in data.attrib.values()]
        for _ in range(ROUNDS // 2):
            layer = rng.choice([each for each in tree.iter("layer") if each.get("type") not in ("Const", "Convert")])
            holder = layer if rng.random() < 0.7 or layer.find("data") is None else layer.find("data")
            key = "type" if holder is layer else rng.choice(sorted(holder.attrib))
            before = holder.get(key)
            holder.set(key, rng.choice([name for name in names if name[0].isupper()] if holder is layer else values))
            yield ElementTree.tostring(tree)
            holder.set(key, before)

    (tmp_path / "net.bin").write_bytes((folder / "assorted.bin").read_bytes())
    fuzz(mutants(), tmp_path / "net.xml")


def test_core_ml_operations_with_the_wrong_operands(folder, tmp_path):
    def mutants():
        rng, names = random.Random(0), names_known_to("coreml")
        for _ in range(ROUNDS // 2):
            model = model_class().FromString((folder / "assorted.mlpackage" / PROGRAM).read_bytes())
            operations = model.program.functions[0].value.blocks[0].value.operations
            place, operation = rng.choice([pair for pair in enumerate(operations) if pair[1].inputs])
            operand = rng.choice(operation.inputs)
            if rng.random() < 0.5:
                operation.type = rng.choice(names)
            elif rng.random() < 0.5:
                operand.key = rng.choice(names)
            else:
                operand.value.bindings[0].name = rng.choice(operations[:place]).outputs[0].name
            yield model.SerializeToString()

    fuzz(mutants(), tmp_path / "model.mlmodel")


def test_stablehlo_operations_of_the_wrong_name(folder, tmp_path):
    rng, names, text = random.Random(0), names_known_to("stablehlo"), (folder / "assorted.mlir").read_text()
    places = rng.choices(list(re.finditer(r"(?<=stablehlo\.)\w+", text)), k=ROUNDS // 4)
    fuzz(((text[: at.start()] + rng.choice(names) + text[at.end() :]).encode() for at in places), tmp_path / "net.mlir")


@pytest.mark.parametrize(("reader", "suffix"), [("openvino", "xml"), ("coreml", "mlpackage"), ("stablehlo", "mlir")])
def test_each_reader_lists_the_operators_that_it_maps(read, reader, suffix):
    used = {node.op_type for node in read(f"assorted.{suffix}").graph.nodes if node.domain}
    assert used - import_module(f"graphstore.formats.{reader}.operators").OPERATOR_NAMES == set()
