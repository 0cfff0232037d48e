import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphstore import GraphstoreError
from graphstore.formats import read_graph
from graphstore.formats.source import LocalFile, ReadOptions
from tests.support import EXAMPLES, onnx_model, weight

PAIR_MACS = 2 * 8 * (8 + 8)  # layers x heads x (key + value)


@given(seq=st.integers(1, 40), past=st.integers(0, 40), window=st.sampled_from([None, 2, 7, 32]))
def test_attention_counts_the_pairs_that_its_mask_allows(variant, llama, seq, past, window):
    config = llama | {"model_type": "mistral", "sliding_window": window}
    served = variant(config, dims={"seq": seq, "past": past}, serving=True)
    pairs = sum(min(past + position + 1, window or past + seq) for position in range(seq))
    assert served.total("macs", op="Attention") == pairs * PAIR_MACS
    assert served.kv_cache_bytes == served.base["kv_cache_bytes"]


@given(seq=st.integers(1, 40), past=st.integers(0, 40))
def test_chunked_attention(variant, seq, past):
    text = """g (float[batch, 2, seq, 8] q, float[batch, 2, past, 8] past_key, float[batch, 2, past, 8] past_value)
        => (float[] y, float[] present_key, float[] present_value) {
        y, present_key, present_value = Attention<is_causal = 1, chunk_size = 8>(q, q, q, "", past_key, past_value) }"""
    served = variant(onnx_model(text, opset=23), dims={"seq": seq, "past": past}, serving=True)
    assert served.macs == 2 * 16 * sum((past + position) % 8 + 1 for position in range(seq))


def test_the_cache_is_read_once_and_held_once(variant, llama):
    served = variant(llama, dims={"seq": 1, "past": 1000}, serving=True)
    row, query = 2 * 2 * 16, 2 * 64  # a position's key and value; a token's queries
    assert served.total("bytes_read", op="Attention") == 2 * (1001 * row + query)
    assert served.total("bytes_written", op="Attention") == 2 * (row + query)
    assert served.peak_activation_bytes < served.kv_cache_bytes + 2000


def test_logits_are_for_the_last_position(variant, llama):
    served = variant(llama, dims={"batch": 3, "seq": 10}, serving=True)
    assert served.total("macs", module="lm_head") == 3 * 64 * 256
    assert served.analysis.shapes.specs[served.graph.outputs[0]].shape == (3, 1, 256)


def test_llama_3_decodes_at_its_weights_plus_its_cache(variant):
    served = variant(EXAMPLES / "llama3_8b.json", dims={"batch": 32, "seq": 1, "past": 8192}, serving=True, fuse=True)
    assert served.memory_bytes == pytest.approx(2 * (8_030_261_248 - 128_256 * 4096) + 32 * 8192 * 131_072, rel=0.01)


def test_mistral_prefill(variant, shared):
    served = variant(shared / "llm/configs/mistral_7b.json", dims={"seq": 32_768}, serving=True)
    assert served.total("macs", op="Attention") == 32 * 32 * 256 * (4096 * 4097 // 2 + (32_768 - 4096) * 4096)


@pytest.mark.parametrize(("seq", "past", "is_absorbed"), [(1, 8191, True), (4096, 0, False)])
def test_latent_attention_takes_the_cheaper_form(variant, shared, seq, past, is_absorbed):
    served = variant(shared / "llm/configs/deepseek_v3.json", dims={"seq": seq, "past": past}, serving=True)
    pairs, weight = 128 * sum(range(past + 1, past + seq + 1)), 512 * 128 * (128 + 128)
    expected = seq * weight + pairs * (576 + 512) if is_absorbed else (seq + past) * weight + pairs * (192 + 128)
    assert served.total("macs", op="Attention") == 61 * expected
    assert (served.params, served.kv_cache_bytes) == (served.base["params"], 70_272 * (seq + past))


def test_experts_are_read_as_often_as_expected(variant, llama):
    config = llama | {"model_type": "mixtral", "num_local_experts": 128, "num_experts_per_tok": 8}
    served = variant(config, dims={"batch": 16, "seq": 1}, serving=True)
    read = served.total("bytes_read", op="MoE") / 2 - 2 * 16 * (64 + 128)
    assert read / (2 * 3 * 64 * 128) == pytest.approx(82.4, abs=0.05)
    assert "uniformly" in served.analysis.assumptions[0]


def test_onnx_decoders(variant, corpus):
    served = corpus("llama_gqa_opset23_dynamo", serving=True)
    assert served.total("macs", op="Attention") == 4 * 9 * 128 * (128 * 129 // 2)
    text = """g (float[1, 6, 64] q, float[1, 6, 32] k, float[1, 2, 10, 16] past_key, float[1, 2, 10, 16] past_value,
        int32[1] lengths) => (float[] y, float[] present_key, float[] present_value) <int32 total = {16}> {
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2,
        local_window_size = 12>(q, k, k, past_key, past_value, lengths, total) }"""
    assert variant(text, serving=True).macs == 4 * 32 * (11 + 5 * 12)


def test_an_encoder_is_not_served(variant):
    with pytest.raises(GraphstoreError, match="no decoder"):
        variant(EXAMPLES / "bert_base.onnx", serving=True)


MODELS = {
    "mistral": {"sliding_window": 16},
    "deepseek_v3": {
        "num_key_value_heads": 8, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
        "moe_intermediate_size": 32, "first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 24,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
}  # fmt: skip


@pytest.mark.parametrize("family", MODELS)
def test_a_trace_is_rewritten_as_the_built_in_graph_is(variant, llama, tmp_path, family):
    pytest.importorskip("torch", reason="needs torch")
    pytest.importorskip("transformers", reason="needs transformers")
    config, dims = llama | {"model_type": family} | MODELS[family], {"batch": 2, "seq": 3, "past": 40}
    (path := tmp_path / "traced.json").write_text(json.dumps(config))
    traced = read_graph(LocalFile(str(path)), ReadOptions(trace=True, dims=dims))
    for steps in ({"serving": True, "kv": "fp8"}, {"serving": True, "tensor_parallel": 4}, {"train": True}):
        ours, built = variant(traced, dims=dims, **steps), variant(config, dims=dims, **steps)
        for total in ("macs", "kv_cache_bytes", "link_bytes"):
            assert getattr(ours, total) == getattr(built, total), (steps, total)


def test_quantised_attention_is_causal_when_it_says_so(variant):
    text = """g (uint8[1, 6, 32] x) => (float[] y) <float s = {0.1}> {
        y = com.microsoft.QAttention<num_heads = 4, unidirectional = 1>(x, w, b, s, s) }"""
    served = variant(text, weight("w", 32, 96, dtype=3), weight("b", 96), serving=True)
    assert served.macs == 6 * 32 * 96 + 4 * 21 * (8 + 8)


@pytest.mark.parametrize(("name", "heads", "kv_heads"), [("gpt2_dynamo", 12, 12), ("llama_gqa_legacy", 9, 3)])
def test_written_out_attention_is_served(corpus, name, heads, kv_heads):
    served = corpus(name, serving=True)
    batch, seq = (served.analysis.shapes.binding.standard_dims[name] for name in ("batch", "seq"))
    assert served.total("macs", op="Attention") == 4 * batch * heads * 128 * seq * (seq + 1) // 2
    assert served.total("bytes_read", op="Attention") == 4 * batch * seq * (heads + 2 * kv_heads) * 64 * 4


SPARSE = {
    "model_type": "deepseek_v32", "num_hidden_layers": 1, "first_k_dense_replace": 1, "num_attention_heads": 4,
    "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64,
    "v_head_dim": 64, "index_topk": 64, "index_n_heads": 64, "index_head_dim": 128,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"},
}  # fmt: skip


def test_sparse_attention_reads_only_the_keys_that_it_chooses(variant, llama):
    served = variant(llama | SPARSE, dims={"seq": 1, "past": 4095}, serving=True, fuse=True)
    (cost,) = [cost for _, cost in served.rows if cost.op == "Attention"]
    assert (cost.macs, cost.dtype) == (4 * (128 + 64 + 128) * 64 + 4 * 128 * (64 + 64), "bfloat16")
    assert cost.bytes_read < 4 * 128 * 128 + 2 * 64 * (128 + 64) + 2048
    prefill = variant(llama | SPARSE, dims={"seq": 8192}, serving=True, fuse=True)
    assert prefill.peak_activation_bytes < 2**30
    assert prefill.total("macs", op="SparseIndexer") == 8192 * 8193 // 2 * 64 * 129
