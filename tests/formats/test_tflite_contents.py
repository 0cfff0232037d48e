"""What a TFLite file holds beyond plain operators and weights."""

import pytest

from tests.formats.tflite_files import Subgraph, tflite_bytes
from tests.support import Analysed

WEIGHT_BYTES = 64 * 64 * 4


@pytest.fixture
def read(tmp_path):
    def write_and_read(*subgraphs, **parts):
        (tmp_path / "net.tflite").write_bytes(tflite_bytes(*subgraphs, **parts))
        return Analysed(tmp_path / "net.tflite")

    return write_and_read


def dense(rows, value=1.0, **fields):
    graph = Subgraph()
    weight = graph.tensor((64, 64), **fields) if fields else graph.constant([[value] * 64] * 64, "float32")
    graph.op("FULLY_CONNECTED", graph.input(rows, 64), weight, options="FullyConnected")
    return graph


def test_velas_output_is_stored(read):
    graph = Subgraph()
    commands, weights = (graph.constant([1] * size, "uint8") for size in (596, 1120))
    scratch = graph.tensor((41_344,), "uint8")
    graph.op("ethos-u", commands, weights, scratch, scratch, graph.input(1, 32, 32, 3, dtype="int8"))
    model = read(graph)
    assert (model.weight_bytes, model.params, model.macs) == (596 + 1120, None, None)
    assert model.roles[f"t{scratch}"] == "buffer"


def test_compiled_program_counts_as_weights(read):
    graph = Subgraph()
    graph.op("edgetpu-custom-op", graph.input(1, 64, dtype="uint8"), custom=bytes(2**21))
    model = read(graph)
    assert (model.weight_bytes, model.params) == (2**21, None)


def test_signatures_share_a_weight_in_another_file(read):
    model = read(*(dense(rows, ExternalBuffer=0x80000001) for rows in (8, 1)), signatures=["prefill", "decode"])
    assert (model.params, model.weight_bytes) == (64 * 64, WEIGHT_BYTES)


def test_signatures_run_one_at_a_time(read):
    assert read(dense(8), dense(8), signatures=["a", "b"]).peak_activation_bytes == 2 * 8 * 64 * 4


def test_signatures_share_their_cache(read):
    def step(rows):
        graph = Subgraph()
        new, place = graph.input(1, 2, rows, 8), graph.input(4, dtype="int32")
        keys, values = (graph.op("DYNAMIC_UPDATE_SLICE", graph.input(1, 2, 16, 8), new, place) for _ in range(2))
        scores = graph.op("BATCH_MATMUL", graph.input(1, 2, rows, 8), keys, options="BatchMatMul", AdjY=True)
        graph.outputs = [graph.op("BATCH_MATMUL", graph.op("SOFTMAX", scores), values), keys, values]
        return graph

    assert read(step(4), step(1), signatures=["prefill", "decode"]).kv_cache_bytes == 2 * (2 * 16 * 8 * 4)


@pytest.mark.parametrize("branches", [2, 3])
def test_every_branch_of_a_case_is_stored(branches, read):
    main = Subgraph()
    numbers = list(range(1, branches + 1))
    main.op("STABLEHLO_CASE", main.input(dtype="int32"), main.input(1, 64), branches=numbers)
    model = read(main, *(dense(1, number) for number in numbers))
    assert (model.params, model.weight_bytes) == (branches * 64 * 64, branches * WEIGHT_BYTES)
    assert model.macs == (64 * 64 if branches == 2 else None)
    assert "STABLEHLO_CASE" in model.op_counts


def test_subgraph_that_nothing_calls_takes_room(read):
    model = read(dense(1), dense(1, 2.0))
    assert (model.params, model.weight_bytes) == (64 * 64, 2 * WEIGHT_BYTES)
    assert "does not use" in model.graph.assumptions[0]


def test_subgraph_that_an_unknown_operator_may_call_has_no_count(read):
    main = Subgraph()
    main.op("Mine", main.input(1, 64))
    model = read(main, dense(1))
    assert (model.params, model.weight_bytes) == (None, WEIGHT_BYTES)


def test_compressed_weight_counts_its_indices_and_its_table(read):
    graph = Subgraph()
    indices = graph.tensor((64, 64), "int8", bytes(64 * 64 // 2))
    graph.op("FULLY_CONNECTED", graph.input(1, 64, dtype="int8"), indices, results=("int8",))
    model = read(graph, metadata={"COMPRESSION_METADATA": b"metadata"}, more_buffers=[bytes(range(16))])
    assert (model.params, model.weight_bytes) == (64 * 64, 64 * 64 // 2 + 16)
