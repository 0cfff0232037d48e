import pytest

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
