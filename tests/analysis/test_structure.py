"""Blocks and the cache are found by how the nodes are joined, whatever they are called."""

import json

import pytest

from graphstore.analysis import analyse
from graphstore.analysis.blocks import find_blocks
from graphstore.analysis.results import Sizes
from tests.support import EXAMPLES, Analysed, dense, onnx_model, weight

# The number of layers, or of residual blocks, in each architecture's own description.
BLOCKS = {
    "bert_base_dynamo": 12, "bert_base_legacy": 12, "gpt2_dynamo": 4, "llama_gqa_legacy": 4, "llama_kvcache_dynamo": 2,
    "minilm": 6, "minilm_quantized": 6, "minilm_ort_fused": 6, "minilm_nbits4": 6, "resnet50_dynamo": 3 + 4 + 6 + 3,
    "swin_tiny_legacy": 4 * 2, "vit_base_legacy": 12,
}  # fmt: skip


def blocks_of(graph, dims=None):
    return find_blocks(analyse(graph, Sizes(dims or {})))


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_of_exports(shared, name):
    reference = json.loads((shared / "corpus/reference.json").read_text())[name]
    graph = Analysed(shared / "corpus" / reference["file"]).graph
    assert len(blocks_of(graph, reference["cases"][0]["dims"])) == BLOCKS[name]


def test_a_block_is_a_whole_layer_of_a_config():
    graph = Analysed(EXAMPLES / "mixtral_8x7b.json").graph
    modules = [{graph.nodes[n].module.split(".")[2] for n in block} for block in blocks_of(graph, {"seq": 2})]
    assert modules == [{str(layer)} for layer in range(32)]


def test_blocks_with_no_skip_connection(analysed):
    assert blocks_of(analysed(dense(4, 3)).graph) == [[0, 1], [2, 3], [4, 5]]
    assert blocks_of(analysed(dense(4, 1)).graph) == []


ATTENTION = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"


def test_an_output_is_no_cache_for_its_name(analysed):
    model = analysed("g (float[1, 2, 4, 8] past_x) => (representations) { representations = Relu(past_x) }")
    assert model.kv_cache_bytes == 0


def test_a_cache_is_what_attention_reads_once_it_is_extended(analysed):
    text = f"""g (float[1, 2, 3, 8] q, float[1, 2, 10, 8] a, float[1, 2, 10, 8] b) => (y, k, v) {{
        n = MatMul(q, w) k = Concat<axis = 2>(a, n) v = Concat<axis = 2>(b, n) {ATTENTION} }}"""
    model = analysed(text, weight("w", 8, 8))
    assert (model.kv_cache_bytes, model.roles["a"], model.roles["q"]) == (2 * 2 * 13 * 8 * 4, "cache", "input")


def test_a_first_step_returns_a_cache_that_it_was_not_given(analysed):
    text = f"""g (float[1, 2, 3, 8] x) => (y, both) <int64[1] first = {{0}}> {{
        q = MatMul(x, w) k = MatMul(x, w) v = MatMul(x, w) {ATTENTION}
        uk = Unsqueeze(k, first) uv = Unsqueeze(v, first) both = Concat<axis = 0>(uk, uv) }}"""
    assert analysed(text, weight("w", 8, 8)).kv_cache_bytes == 2 * 2 * 3 * 8 * 4


def test_keys_that_are_only_inputs_are_no_cache(analysed):
    text = f"g (float[1, 2, 3, 8] q, float[1, 2, 3, 8] k, float[1, 2, 3, 8] v) => (y) {{ {ATTENTION} }}"
    assert analysed(text).kv_cache_bytes == 0


def test_dynamic_quantisation_computes_in_integers(analysed):
    text = """g (float[4, 8] x) => (y) <float s = {0.1}, int8 z = {0}> {
        y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z) }"""
    assert analysed(text, weight("w", 8, 8, dtype=3)).nodes[0].dtype == "uint8"


def test_max_unpool_needs_an_index_for_each_element(analysed):
    text = """g (float[1, 1, 2, 2] x, int64[1, 1, 3, 3] i) => (y) {
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(x, i) }"""
    model = analysed(onnx_model(text))
    assert model.flops is None and "input 1 must be" in model.reason
