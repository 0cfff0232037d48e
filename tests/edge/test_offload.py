import json
import os
from contextlib import suppress
from importlib.util import find_spec

import pytest
from onnx import TensorProto

from graphstore import GraphstoreError
from graphstore.edge.conversion import converted
from graphstore.edge.facts import OPERAND_FACTS
from graphstore.edge.micro import allocate
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.edge.offload import place_kernels
from graphstore.edge.plan import plan_arena
from graphstore.edge.target import load_target
from tests.durability.fuzzing import byte_mutants, text_mutants, try_each
from tests.edge.limits import CASES, random_windows
from tests.edge.networks import KERNELS, SAME, Network, analysis_of, one_layer, random_network
from tests.edge.test_micro_interpreter import NETWORKS, disagreements, written
from tests.edge.vela import compiled, cpu_operators
from tests.support import ROOT, onnx_model, save, weight

needs_vela = pytest.mark.skipif(
    not (find_spec("ethosu") and find_spec("tflite_micro")), reason="needs Vela and tflite-micro"
)
# By default, one case in so many is compiled.
SAMPLE = 1 if "GRAPHSTORE_NETWORKS" in os.environ else 20
# A `~` is where the fuzzer may cut.
OWN_TARGET = """name~ = ~"mine"~
dtypes~ = ~[~"int8"~]~
[[operator]]~
names~ = ~[~"Conv"~]~
max~ = ~{~ strides~ = ~2~, ~"kernel_shape[0]"~ = ~3~ }~
either~ = ~[~{ one_of = { activation = ~["Relu", "Clip", "none"]~ } }~]~
"""


def strided(net, x):
    """A depthwise stride of 4, between two convolutions."""
    x = net.conv(x, (3, 3), (1, 1), SAME, filters=8)
    return net.conv(net.depthwise(x, (3, 3), (4, 4), SAME), (1, 1), (1, 1), filters=2)


@pytest.fixture
def net(tmp_path):
    return written(tmp_path, {"net": one_layer(strided, "int8", (1, 16, 16, 3))})[0]


def test_the_report(store, run, net):
    store.ingest(net)
    printed = run("offload", "net", "--target", "ethos-u55", "--format", "json")
    assert [(row["runs_on"], row["crossing_bytes"], row["reason"]) for row in json.loads(printed.stdout)] == [
        ("ethos-u55", 16 * 16 * 8, None),
        ("cpu", 4 * 4 * 8, "strides is [4, 4], over 3"),
        ("ethos-u55", 0, None),
    ]
    assert "2 of 3 kernels" in printed.stderr
    found = store.offload("net", target="ethos-u55")
    macs = [16 * 16 * 8 * 27, 4 * 4 * 8 * 9, 4 * 4 * 2 * 8]
    assert (found.macs_share, found.segments) == ((macs[0] + macs[2]) / sum(macs), 2)


def test_a_users_target_takes_any_formats_name(tmp_path, net):
    (path := tmp_path / "mine.toml").write_text(OWN_TARGET.replace("~", ""), "utf-8-sig", newline="\r\n")
    placements = place_kernels(analysis_of(net), load_target(path))
    assert [each.runs_on for each in placements] == ["mine", "cpu", "mine"]
    assert placements[1].reason == "strides is [4, 4], over 2"


def test_a_qdq_file_is_offloaded_as_integer_kernels(tmp_path):
    text = """g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) f = DequantizeLinear(w, s, z) c = Conv(d, f)
        r = Relu(c) p = QuantizeLinear(r, s, z) y = DequantizeLinear(p, s, z) }"""
    analysis = analysis_of(
        save(onnx_model(text, [weight("w", 4, 4, 1, 1, dtype=TensorProto.INT8)]), tmp_path / "q.onnx")
    )
    placements = place_kernels(analysis, load_target("ethos-u55"))
    assert [(each.op_type, each.runs_on, each.crossing_bytes) for each in placements] == [
        ("QuantizeLinear", "cpu", 256),
        ("Conv", "ethos-u55", 256),
        ("DequantizeLinear", "cpu", 0),
    ]
    assert plan_arena(analysis, "tflm").planned_bytes == 4 * 256 + 2 * 256


def test_an_nchw_model_is_held_to_the_limits_with_its_channels_last(store, tmp_path):
    text = """g (float[1, 3, 8, 8] x) => (y, z) <int64[2] image = {2, 3}, int64[1] channels = {1}> {
        c = Conv(x, w) y = ReduceMean(c, image) z = ReduceMean(c, channels) }"""
    store.ingest(save(onnx_model(text, [weight("w", 4, 3, 1, 1)]), tmp_path / "net.onnx"))
    store.derive("net", "int8", weights="int8", activations="int8")
    kernels = store.offload("net@int8", target="ethos-u55").kernels.to_dicts()
    assert [row["runs_on"] for row in kernels if row["op_type"] == "ReduceMean"] == ["ethos-u55", "cpu"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[operator]]\nnames = ["CONV2D"]', "Did you mean 'CONV_2D'"),
        ('[[operator]]\nnames = ["Conv"]\nmax = { stride = 2 }', "Did you mean 'strides'"),
        ('[[operator]]\nnames = ["Conv"]\nmax = { strides = "2" }', "must be a number"),
        ('[[operator]]\nnames = ["Conv"]\ndtypes = ["int9"]', "unknown dtype"),
        ('[[operators]]\nnames = ["Conv"]', "Did you mean 'operator'"),
        ('[[operator]]\nnames = "Conv"', "must be a list"),
        ("name = mine", "line 1"),
        ("", "takes no operator"),
        pytest.param("#" * 2**20 + "\n", "the limit", id="long"),
        ('name = "cpu"\n[[operator]]\nnames = ["Conv"]', "Call it something else"),
    ],
)
def test_a_wrong_target_is_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(GraphstoreError, match=message):
        load_target(tmp_path / "mine.toml")


def test_the_manual_has_a_target_that_loads_and_every_fact(tmp_path):
    page = (ROOT / "docs/edge.md").read_text()
    (tmp_path / "npu.toml").write_text(page.split("```toml")[1].split("```")[0])
    assert load_target(tmp_path / "npu.toml").name == "my-npu"
    assert [fact for fact in OPERAND_FACTS if f"`{fact}`" not in page] == []


def test_fuzzed_targets(tmp_path, net):
    analysis, path = analysis_of(net), tmp_path / "mine.toml"

    def use(text):
        path.write_bytes(text.encode(errors="replace"))
        place_kernels(analysis, load_target(path))

    try_each(text_mutants([OWN_TARGET]), use)


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_files_are_planned_and_placed(tmp_path, seed):
    target, layers = load_target("ethos-u55"), ["choice", "loop", "variable", "svdf", "lstm", "reduce", "transposed"]

    def use(data):
        analysis = analysis_of(written(tmp_path, {"net": data})[0])
        place_kernels(analysis, target)
        with suppress(UnknownArenaError):
            plan_arena(analysis, "tflm")
        with suppress(UnknownArenaError):
            allocate(converted(analysis))

    net = Network(seed, "int8")
    x = net.input(1, 2, 2, 1)
    for layer in layers[seed::3]:
        x = getattr(net, layer)(x)
    try_each(byte_mutants(net.finish(x), seed), use)


@needs_vela
def test_ethos_u55_agrees_with_vela(tmp_path):
    files = [one_layer(layer, "int8", shape) for shape, layer in list(CASES.values())[::SAMPLE]]
    files += [one_layer(layer, dtype) for layer in list(KERNELS.values())[::SAMPLE] for dtype in ("int8", "int16")]
    files += [random_network(seed) for seed in range(0, NETWORKS, 2 * SAMPLE)]
    files += [random_windows(seed) for seed in range(0, NETWORKS, SAMPLE)]
    paths, target = written(tmp_path, dict(enumerate(files))), load_target("ethos-u55")
    theirs = {path: cpu_operators(result) for path, result in zip(paths, compiled(paths)) if result}
    ours = {path: place_kernels(analysis_of(path), target) for path in theirs}
    assert {path: sorted(each.op_type for each in found if each.reason) for path, found in ours.items()} == theirs
    assert len(theirs) > 0.8 * len(paths)


@needs_vela
def test_a_file_that_vela_compiled_has_its_own_arena(tmp_path):
    def whole(net, x):
        return net.conv(net.conv(x, (3, 3), (1, 1), SAME, filters=8), (3, 3), (1, 1), SAME, filters=8)

    files = {"0": one_layer(whole, "int8", (1, 32, 32, 3)), "1": random_network(1), "2": random_network(5)}
    on_npu, *on_cpu = compiled(written(tmp_path, files))
    analysis = analysis_of(on_npu)
    scratch = analysis.shapes.specs[analysis.graph.nodes[0].inputs[2]].bytes
    assert plan_arena(analysis).planned_bytes == scratch
    assert [each.runs_on for each in place_kernels(analysis, load_target("ethos-u55"))] == ["ethos-u55"]
    # Float networks stay on the CPU, where the interpreter follows Vela's offsets.
    assert disagreements(on_cpu) == {}
