import pytest

import graphstore
from graphstore import ModelError
from tests.support import EXAMPLES, weight

DIMS = {"batch": 2, "seq": 5, "past": 11}


@pytest.mark.parametrize("serving", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True},
        {"model_type": "phi3"},
        {"model_type": "qwen3", "head_dim": 16},
        {"model_type": "qwen2"},
    ],
)
def test_the_ranks_add_up_to_the_whole(variant, llama, changes, serving):
    config = llama | {"num_key_value_heads": 4} | changes
    rank, whole = (variant(config, dims=DIMS, tensor_parallel=ranks, serving=serving) for ranks in (4, 1))
    assert (4 * rank.macs, 4 * rank.kv_cache_bytes) == (whole.macs, whole.kv_cache_bytes)
    assert (rank.op_counts["AllReduce"], rank.op_counts["AllGather"]) == (1 + 2 * 2, 1)
    hidden, logits = 2 * (2 * 5 * 64), 2 * (2 * (1 if serving else 5) * 256)
    assert rank.link_bytes == (5 * 2 * hidden + logits) * 3 // 4


def test_few_kv_heads_are_repeated(variant, llama):
    rank = variant(llama, dims=DIMS, tensor_parallel=8)
    assert 2 * rank.kv_cache_bytes == rank.base["kv_cache_bytes"]
    assert rank.total("macs", module="model.layers.0.self_attn.k_proj") == 10 * 64 * 8


def test_a_fused_projection_repeats_only_its_kv_heads(variant, llama):
    rank = variant(llama | {"model_type": "phi3"}, dims=DIMS, tensor_parallel=4)
    assert 2 * rank.kv_cache_bytes == rank.base["kv_cache_bytes"]
    assert rank.total("macs", module="model.layers.0.self_attn.qkv_proj") == 10 * 64 * (2 + 1 + 1) * 8


def test_a_table_of_positions_may_be_the_largest(variant):
    config = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 1, "vocab_size": 64, "n_positions": 128}
    rank = variant(config, dims=DIMS, tensor_parallel=4)
    assert 4 * rank.macs == rank.base["macs"]


def test_heads_that_are_merged_with_the_batch(variant):
    text = """g (float[3, 5, 32] x) => (float[3, 5, 32] y)
        <int64[4] apart = {3, 5, 4, 8}, int64[3] merged = {12, 5, 8}, int64[4] heads = {3, 4, 5, 8},
         int64[3] flat = {3, 5, 32}> {
        p = MatMul(x, w) a = Reshape(p, apart) t = Transpose<perm = [0, 2, 1, 3]>(a) q = Reshape(t, merged)
        k = Transpose<perm = [0, 2, 1]>(q) s = MatMul(q, k) n = Softmax(s) m = MatMul(n, q)
        h = Reshape(m, heads) u = Transpose<perm = [0, 2, 1, 3]>(h) f = Reshape(u, flat) y = MatMul(f, v) }"""
    rank = variant(text, weight("w", 32, 32), weight("v", 32, 32), tensor_parallel=4)
    assert 4 * rank.macs == 2 * 15 * 32 * 32 + 2 * 12 * 5 * 5 * 8


@pytest.mark.parametrize(("ranks", "heads", "kv_heads"), [(2, 4, 1), (4, 2, 1)])
def test_queries_keys_and_values_in_one_input(ranks, heads, kv_heads, variant):
    text = """g (float[1, 5, 32] x, float[1, 2, 3, 8] past_key, float[1, 2, 3, 8] past_value, int32[1] lengths)
        => (float[1, 5, 32] y, float[1, 2, 8, 8] present_key, float[1, 2, 8, 8] present_value) <int32 total = {8}> {
        p = MatMul(x, w)
        a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 8, kv_num_heads = 2>(
            p, , , past_key, past_value, lengths, total)
        y = MatMul(a, v) }"""
    rank = variant(text, weight("w", 32, (8 + 2 * 2) * 8), weight("v", 64, 32), tensor_parallel=ranks)
    assert rank.params == 32 * (heads + 2 * kv_heads) * 8 + heads * 8 * 32
    assert rank.macs == 5 * rank.params + 2 * heads * 5 * 8 * 8
    assert rank.kv_cache_bytes == 2 * kv_heads * 8 * 8 * 4


def test_experts_are_split_and_the_router_is_not(variant, llama):
    rank = variant(llama | {"model_type": "mixtral", "num_local_experts": 4}, dims=DIMS, tensor_parallel=2)
    router = 2 * 10 * 64 * 4
    assert 2 * rank.macs == rank.base["macs"] + router


def test_a_latent_cache_is_not_split(variant, shared):
    rank = variant(
        shared / "llm/configs/deepseek_v3.json", dims={"seq": 1, "past": 999}, tensor_parallel=8, serving=True
    )
    assert rank.kv_cache_bytes == 70_272 * 1000
    assert rank.total("macs", op="Attention") == 61 * 16 * (512 * 256 + 1000 * (576 + 512))


@pytest.mark.parametrize(
    "name", ["llama_gqa_legacy", "llama_gqa_opset23_dynamo", "llama_kvcache_dynamo", "minilm_nbits4"]
)
def test_exports(corpus, name):
    rank = corpus(name, tensor_parallel=3)
    assert (3 * rank.macs, 3 * rank.kv_cache_bytes) == (rank.base["macs"], rank.base["kv_cache_bytes"])


@pytest.mark.parametrize(
    ("changes", "ranks", "words"),
    [
        ({}, 3, "8 heads"),
        ({}, 16, "8 heads"),
        ({"intermediate_size": 127}, 2, "127"),
    ],
)
def test_a_size_that_does_not_divide(variant, llama, changes, ranks, words):
    with pytest.raises(ModelError, match=f"{words}.*{ranks} ranks cannot share"):
        variant(llama | changes, tensor_parallel=ranks)


def test_a_convolutional_network_is_not_split(variant):
    with pytest.raises(ModelError, match="does not apply"):
        variant(EXAMPLES / "resnet50.onnx", tensor_parallel=2)


def test_an_odd_vocabulary_is_padded(variant, llama):
    rank = variant(llama | {"vocab_size": 257}, dims=DIMS, tensor_parallel=2)
    assert rank.total("macs", module="lm_head") == 10 * 64 * 320 // 2
    assert rank.analysis.shapes.specs[rank.graph.outputs[0]].shape == (2, 5, 257)
    assert "padded to 320" in rank.graph.assumptions[0]


def test_a_norm_over_all_heads_gathers_them(variant, llama):
    plain, normed = (variant(llama | {"model_type": kind}, dims=DIMS, tensor_parallel=2) for kind in ("llama", "olmo2"))
    assert normed.link_bytes - plain.link_bytes == 2 * 10 * (64 + 16) * 2 // 2
    assert 2 * normed.macs == normed.base["macs"]


def test_a_collective_in_a_loop_counts_on_each_trip(variant):
    text = """g (float[4, 8] x) => (float[4, 8] y) <int64 n = {5}> {
        y = Loop<body = b (int64 i, bool c, float[4, 8] s) => (bool d, float[4, 8] t) {
            d = Identity(c) m = MatMul(s, w) r = Relu(m) t = MatMul(r, v) }>(n, , x) }"""
    rank = variant(text, weight("w", 8, 16), weight("v", 16, 8), tensor_parallel=2)
    assert (rank.macs, rank.link_bytes) == (5 * 4 * 8 * 16, 5 * 4 * 8 * 4)


DELTA = {"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 2, "head_dim": 8}


def test_a_head_is_never_cut_in_half(variant, llama):
    config = llama | DELTA | {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    rank = variant(config, dims=DIMS, serving=True, tensor_parallel=4)
    specs = zip(rank.graph.tensors, rank.analysis.shapes.specs)
    assert [spec.shape[-1] for tensor, spec in specs if tensor.name.endswith("linear_attn.split:0")] == [16]
    with pytest.raises(ModelError, match="4 heads, which 8 ranks"):
        variant(config, dims=DIMS, tensor_parallel=8)


@pytest.mark.parametrize(("experts", "is_cut"), [(None, True), (2, False)])
def test_a_share_that_cuts_fp8_blocks_is_an_assumption(variant, llama, experts, is_cut):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    sizes = {
        "hidden_size": 256,
        "head_dim": 128,
        "num_experts": 8,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 2,
    }
    config = llama | {"model_type": "qwen3_moe", "quantization_config": scheme} | sizes
    rank = variant(config, dims=DIMS, tensor_parallel=4, expert_parallel=experts)
    assert any("share of 192 cuts" in text for text in rank.graph.assumptions) == is_cut


@pytest.mark.parametrize(("ranks", "experts"), [(4, 4), (4, 2), (None, 4)])
def test_expert_parallelism(variant, llama, ranks, experts):
    config = llama | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    rank = variant(config, dims=DIMS, tensor_parallel=ranks, expert_parallel=experts)
    stacks = [t.declared_shape for t in rank.graph.tensors if t.name.endswith("0.mlp.experts.down_proj")]
    assert stacks == [(8 // experts, 64, 128 * experts // 4)]
    # Alone, a rank's experts also take the other ranks' tokens.
    assert rank.total("macs", op="MoE") == 2 * 10 * 2 * 3 * 64 * 128 // (ranks or 1)
    if ranks:
        assert rank.link_bytes == variant(config, dims=DIMS, tensor_parallel=ranks).link_bytes


def test_a_served_stage_has_its_own_layers_and_their_cache(variant, llama):
    stage = variant(llama | {"num_hidden_layers": 6}, dims=DIMS, serving=True, pipeline_parallel=3)
    assert 3 * stage.kv_cache_bytes == stage.base["kv_cache_bytes"]
    layers = (stage.base["params"] - 2 * 256 * 64 - 64) // 3
    assert stage.params - layers in (256 * 64, 256 * 64 + 64)


def test_an_operator_of_the_users_own_stays_whole(variant):
    @graphstore.shape_rule("Mix", domain="custom")
    def mixed_shape(op):
        return [(op.input(0).dtype, op.input(0).shape)]

    @graphstore.cost_rule("Mix", domain="custom", family="matmul", layers=2, weights=[1, 2])
    def mixed_cost(op):
        return graphstore.Cost(macs=op.input(0).shape[0] * (op.input(1).elements + op.input(2).elements))

    text = (
        "g (float[4, 8] x) => (float[4, 8] y) { c = custom.Mix(x, a, b) m = MatMul(c, w) r = Relu(m) y = MatMul(r, v) }"
    )
    weights = weight("a", 8, 2), weight("b", 2, 8), weight("w", 8, 16), weight("v", 16, 8)
    assert variant(text, *weights, tensor_parallel=2).macs == 4 * 32 + 4 * 8 * 16
