"""Damaged files to the parsers that we wrote: a model, or our own error, and nothing else."""

import io
import json
import zipfile
from contextlib import suppress
from functools import partial

import pytest

from graphstore import GraphstoreError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.db.rows import rows_of
from graphstore.formats import llm, read_graph
from graphstore.formats.llm import settings
from graphstore.formats.llm.families import FAMILIES
from graphstore.formats.native import to_document
from graphstore.formats.ort_profile import read_profile
from graphstore.formats.source import LocalFile, ReadOptions
from graphstore.rewrites import Deriver, Recipe
from tests.durability.fuzzing import ROUNDS, byte_mutants, json_mutants, try_each
from tests.formats import test_checkpoints as checkpoints
from tests.formats.tflite_files import Subgraph, tflite_bytes
from tests.formats.tflite_operators import OPERATORS, one_operator
from tests.support import Analysed, dense, derived, onnx_model, save, weight

BRANCHING = """g (float[batch, 8] x, bool c) => (float[batch, 8] y) {
    n = Constant<value = int64[2] {-1, 8}>() r = Reshape(x, n) p = Softmax<axis = 1>(r)
    y = If(c) <then_branch = a () => (float[batch, 8] t) { t = MatMul(p, w) },
               else_branch = b () => (float[batch, 8] e) { e = Transpose<perm = [0, 1]>(p) }> }"""
DECODER = checkpoints.CONFIG | {"dtype": "float16"}
RECIPES = [
    "--serving --tensor-parallel 2 --weights int4 --kv fp8 --fuse",
    "--train --optimizer adam --fuse",
    "--weights q8_0 --activations int8 --fuse",
]
# For a test of many seeds.
FEW_ROUNDS = ROUNDS // 6


@pytest.fixture(autouse=True)
def small_configs(monkeypatch):
    """A config that is not built in would go to transformers, whose parser is not ours. A deep one is only slow."""
    monkeypatch.setattr(settings, "MAX_LAYERS", 16)
    monkeypatch.setattr(llm, "can_trace", lambda: False)


def read_and_cost(path):
    """What is read is also derived from, by a recipe that its bytes choose."""
    graph = read_graph(LocalFile(str(path)), ReadOptions())
    graph.dims = rows_of(analyse(graph, Sizes({"seq": 3, "a": 2, "b": 3, "c": 4}))).binding.dims
    with suppress(GraphstoreError):
        recipe = Recipe.from_text(RECIPES[sum(path.read_bytes()) % len(RECIPES)])
        rows_of(Deriver(graph).variant(recipe, Sizes()))


def fuzz(contents, path, read=read_and_cost):
    def use(content):
        path.write_bytes(content)
        read(path)

    try_each(contents, use)


def test_own_json(tmp_path):
    graph = Analysed(save(onnx_model(BRANCHING, [weight("w", 8, 8)]), tmp_path / "net.onnx")).graph
    fuzz(json_mutants(to_document(graph), "own"), tmp_path / "net.json")


@pytest.mark.parametrize("recipe", RECIPES)
def test_own_json_of_a_variant(recipe, tmp_path):
    (path := tmp_path / "net.json").write_text(json.dumps(DECODER))
    base = Analysed(path if "--serving" in recipe else save(dense(4, 2), tmp_path / "net.onnx")).graph
    fuzz(json_mutants(to_document(derived(base, recipe).graph), recipe), path)


@pytest.mark.parametrize("family", FAMILIES)
def test_llm_config(family, tmp_path):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 16, "modules_to_not_convert": ["gate"]}
    config = FAMILIES[family].defaults | {"model_type": family, "num_hidden_layers": 2, "dtype": "float16"}
    config |= {"quantization_config": scheme, "architectures": ["XModel"]}
    config |= {key: 2 if key == "full_attention_interval" else 1 for key in config if key.endswith(("val", "_replace"))}
    fuzz(json_mutants(config, family, FEW_ROUNDS), tmp_path / "config.json")


@pytest.mark.parametrize("name", ["forgellm", "tensorlogic", "trustformers", "trustformers_visualizer"])
@pytest.mark.parametrize("size", ["tiny", "odd"])
def test_json_graph(name, size, shared, tmp_path):
    document = json.loads((shared / f"formats/samples/{name}_{size}.json").read_text())
    fuzz(json_mutants(document, name), tmp_path / f"{name}.json")


def test_gguf(tmp_path):
    from tests.formats.gguf_files import llama_tensors, write_gguf
    from tests.formats.test_gguf import KINDS

    def mutants():
        for family, (architecture, changes, keys) in KINDS.items():
            path = write_gguf(
                tmp_path / "whole.gguf", llama_tensors(1, **changes), architecture, keys | {"block_count": 1}
            )
            header = path.read_bytes()[:12_000]
            tensors = range(header.index(b"token_embd") - 8, header.rindex(b"blk.") + 60)
            span = [*range(header.index(b"tokenizer") + 60), *tensors]
            # Damage to a name mostly just makes it another one.
            numbers = [place for place in span if header[place] < 32]
            yield from byte_mutants(header, family, span + numbers + [p for p in numbers if header[p]] * 9, FEW_ROUNDS)

    fuzz(mutants(), tmp_path / "net.gguf")


def test_pt2(shared, tmp_path):
    with zipfile.ZipFile(shared / "corpus/pt2/unet.pt2") as archive:
        program = archive.read("unet/models/model.json")

    def zipped(text, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
            archive.writestr("net/models/model.json", text)
        return data.getvalue()

    fuzz(map(zipped, json_mutants(json.loads(program), "pt2", ROUNDS // 2)), tmp_path / "net.pt2")
    size = len(data := zipped(program, zipfile.ZIP_DEFLATED))
    fuzz(byte_mutants(data, "zip", [*range(80), *range(size - 120, size)], ROUNDS // 2), tmp_path / "net.pt2")


def test_tflite_operators(tmp_path):
    files = {name: tflite_bytes(one_operator(name)) for name in OPERATORS}
    mutants = (mutant for name, data in files.items() for mutant in byte_mutants(data, name, rounds=FEW_ROUNDS))
    fuzz(mutants, tmp_path / "net.tflite")


def test_tflite_subgraphs(tmp_path):
    main, condition, body = Subgraph(), Subgraph(), Subgraph()
    scales = ("QuantizationParameters", {"Scale": [1, 1], "ZeroPoint": [0, 0, 0, 0]})
    x = main.op("FULLY_CONNECTED", main.input(-1, 2), main.weight(2, 2, dtype="int8", Quantization=scales), -1)
    x = main.op("WHILE", x, options="While", CondSubgraphIndex=1, BodySubgraphIndex=2)
    main.op("IF", main.input(1, dtype="bool"), x, options="If", ThenSubgraphIndex=2, ElseSubgraphIndex=2)
    condition.op("LESS", condition.input(1, 2), condition.weight(1), results=["bool"])
    body.op("TANH", body.input(1, 2))
    data = tflite_bytes(main, condition, body, signatures=["run"])
    fuzz(byte_mutants(data, "subgraphs", rounds=4 * ROUNDS), tmp_path / "net.tflite")


@pytest.mark.parametrize("has_graph", [True, False])
@pytest.mark.parametrize("layout", checkpoints.LAYOUTS)
def test_safetensors_header(layout, has_graph, tmp_path):
    config = DECODER | {"quantization_config": checkpoints.LAYOUTS[layout][1]}
    (tmp_path / "config.json").write_text(json.dumps(config | ({} if has_graph else {"model_type": "mamba"})))
    tensors = {name: tensor for name, tensor in checkpoints.tensors_of(layout).items() if "k_proj" in name}
    data = checkpoints.file_of(tensors)
    header = json.loads(text := data[8 : 8 + int.from_bytes(data[:8], "little")])

    def with_fitting_offsets(mutant):
        """Most changes to a shape would otherwise be caught by its bytes."""
        entries = json.loads(mutant)
        try:
            changed = {name: (entries[name]["dtype"], *entries[name]["shape"]) for name in tensors if name in entries}
            return checkpoints.file_of(changed) if checkpoints.bytes_of(changed) < 10**5 else data
        except (LookupError, TypeError, ValueError, ArithmeticError, MemoryError):
            return checkpoints.with_header(mutant)

    mutants = [
        *map(checkpoints.with_header, json_mutants(header, layout, FEW_ROUNDS // 2)),
        *map(with_fitting_offsets, json_mutants(header, f"{layout} shapes", FEW_ROUNDS)),
        *byte_mutants(checkpoints.with_header(text), layout, rounds=FEW_ROUNDS // 2),
    ]
    fuzz(mutants, tmp_path / "model.safetensors")


def test_shard_index(tmp_path):
    files = checkpoints.files_of(dict.fromkeys("abc", ("F16", 2, 2)), None, shards=2)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(text := path.read_bytes()) | {"metadata": {"total_size": 24}}
    fuzz([*json_mutants(index, "index"), *byte_mutants(text, "index")], path)


def profile_of_two_runs():
    records = []
    for start in (0, 100):
        for place, op_type in enumerate(["MatMul", "Relu"]):
            shapes = {f"{side}_type_shape": [{"float": [1, 4]}] for side in ("input", "output")}
            details = {"op_name": op_type, "provider": "CUDAExecutionProvider", "node_index": str(place), **shapes}
            name, span = f"{op_type}_{place}", {"ts": start + 10 * place + 1, "dur": 5, "tid": 1}
            records.append({"cat": "Node", "name": f"{name}_kernel_time", "args": details} | span)
            records.append({"cat": "Kernel", "name": "kernel", "args": {"parent_name": name}} | span)
        records.append({"cat": "Session", "name": "model_run", "ts": start, "dur": 50, "tid": 1})
    return records


def test_profile(store, tmp_path):
    store.ingest(save(dense(4), tmp_path / "net.onnx"), jobs=1)
    records, path = profile_of_two_runs(), tmp_path / "profile.json"
    fuzz(json_mutants(records, "read", 4 * ROUNDS), path, read_profile)
    fuzz(byte_mutants(json.dumps(records).encode(), "read"), path, read_profile)
    fuzz(json_mutants(records, "attach", FEW_ROUNDS), path, partial(store.profile, "net"))
