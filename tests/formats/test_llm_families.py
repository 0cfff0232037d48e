"""Today's large models, built from their configs with no torch."""

import json

import pytest

from graphstore import ModelError
from graphstore.formats import llm
from tests.formats.test_llm_configs import LATENT, SMALL, assert_same_weights, built, transformers_model  # noqa: F401
from tests.support import SHARED, Analysed

CONFIGS = sorted((SHARED / "measured/configs").glob("*.json"))
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
SPARSE = SMALL | LATENT | EXPERTS | {"q_lora_rank": 8, "index_topk": 4, "index_n_heads": 3, "index_head_dim": 8}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5, "chunk_size": 4, "head_dim": 8}
MAMBA |= SMALL | EXPERTS | {"num_key_value_heads": 2, "moe_shared_expert_intermediate_size": 24}


@pytest.fixture(autouse=True)
def without_tracing(monkeypatch):
    monkeypatch.setattr(llm, "can_trace", lambda: False)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_published_config_has_the_weights_of_transformers(path):
    model = Analysed(path, {"seq": 2, "past": 5})
    assert model.macs and model.footprint_bytes
    assert not [text for text in model.graph.assumptions if "match no module" in text]
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    keys = json.loads(path.read_text())
    config = transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(keys)
    auto = transformers.AutoModelForImageTextToText if "vision_config" in keys else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert_same_weights(model, auto.from_config(config, trust_remote_code=False))


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("deepseek_v2", SMALL | LATENT | EXPERTS | {"q_lora_rank": None, "first_k_dense_replace": 1}),
        ("deepseek_v32", SPARSE | {"first_k_dense_replace": 1}),
        ("glm_moe_dsa", SPARSE | {"mlp_layer_types": ["sparse", "dense"], "index_topk_pattern": "FS"}),
        ("glm_moe_dsa", SPARSE | {"num_hidden_layers": 5, "index_topk_freq": 2}),
        ("glm4_moe_lite", SMALL | LATENT | EXPERTS | {"q_lora_rank": 8}),
        ("glm4", SMALL | {"head_dim": 8}),
        ("minimax_m2", SMALL | {"num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4, "num_local_experts": 8}),
        ("nemotron", SMALL | {"num_key_value_heads": 2}),
        ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M*-EM"}),
        ("nemotron_h", MAMBA | {"layers_block_type": ["mamba", "attention", "moe"], "moe_latent_size": 16}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_steps_cost_what_torch_counts(model_type, keys, built):  # noqa: F811
    module = transformers_model(model_type, keys | {"experts_implementation": "eager"}, "cpu").requires_grad_(False)
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from graphstore.formats.trace.cache import cached_in

    cache, past = None, 0
    for seq in (7, 1, 3):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            cache = module(torch.ones(2, seq, dtype=torch.long), cache=cache, use_cache=True).cache
        model = built({"batch": 2, "seq": seq, "past": past}, model_type, **keys)
        rotary = sum(sum(ops.values()) for name, ops in counter.get_flop_counts().items() if "rotary" in name)
        assert 2 * model.macs == counter.get_total_flops() - rotary
        assert model.kv_cache_bytes == sum(tensor.nbytes for tensor in cached_in(cache).values())
        past += seq
    assert_same_weights(model, module)


def test_indexer_holds_no_scores(built):  # noqa: F811
    model = built({"seq": 8192}, "deepseek_v32", **SPARSE | {"index_n_heads": 64})
    assert model.shape("model.layers.0.self_attn.indexer:0") == [1, 8192, 4]
    assert model.peak_activation_bytes < 8192 * 8192


def test_type_of_its_own_goes_by_its_class(built):  # noqa: F811
    keys = SMALL | LATENT | {"architectures": ["DeepseekV3ForCausalLM"]}
    assert built(model_type="kimi_k2", **keys).params == built(model_type="deepseek_v3", **keys).params


def test_searched_layers_differ(built):  # noqa: F811
    blocks = [
        {"attention": {"n_heads_in_group": 2, "no_op": False}, "ffn": {"ffn_mult": 13.0, "no_op": False}},
        {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": 1.0}},
    ]
    keys = SMALL | {"intermediate_size": None, "architectures": ["DeciLMForCausalLM"]}
    model = built(model_type="nemotron-nas", **keys, block_configs=blocks)
    # Two thirds of ffn_mult x 32, rounded up to a multiple of 256.
    layers = (2 * 32 * 32 + 2 * 32 * 16 + 32) + (3 * 32 * 512 + 32) + (3 * 32 * 256 + 32)
    assert (model.params, model.kv_cache_bytes) == (layers + 2 * 50 * 32 + 32, 2 * 16 * 4)


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}, "first layer shares"),
        ("glm_moe_dsa", {"index_topk_pattern": "F"}, "1 entries for 2 layers"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
    ],
)
def test_bad_list_of_layers_is_named(model_type, keys, message, built):  # noqa: F811
    with pytest.raises(ModelError, match=message):
        built(model_type=model_type, **SMALL | keys)


def served(store, tmp_path, dims, **keys):
    (tmp_path / "net.json").write_text(json.dumps({"dtype": "bfloat16"} | keys))
    store.ingest(tmp_path / "net.json", dims=dims)
    store.derive(["net"], "s", serving=True, fuse=True, jobs=1)


def test_served_sparse_attention_reads_only_the_chosen_keys(store, tmp_path):
    served(store, tmp_path, {"seq": 1, "past": 131_071}, model_type="deepseek_v32", num_hidden_layers=4)
    query = "SELECT sum(macs), sum(bytes_read) FROM nodes WHERE model = 'net@s' AND op = 'Attention'"
    ((macs, read),) = store.sql(query).rows
    # In the absorbed form: 2,048 keys of 576 and values of 512 for each of 128 heads, and kv_b_proj once.
    assert macs == 4 * (128 * 2048 * (576 + 512) + 512 * 128 * 256)
    assert read == pytest.approx(4 * 2 * (2048 * 576 + 512 * 128 * 256), rel=0.01)


def test_latent_attention_stays_in_16_bits(store, tmp_path):
    keys = SMALL | LATENT | {"quantization_config": {"quant_method": "fp8"}}
    served(store, tmp_path, {"seq": 64}, model_type="deepseek_v3", **keys)
    assert store.sql("SELECT DISTINCT dtype FROM nodes WHERE op = 'Attention'").rows == [("bfloat16",)]


def test_kimis_experts_alone_have_four_bits(shared):
    model = Analysed(shared / "measured/configs/kimi_k2_5.json")
    matrices = 60 * 384 * 3
    values = matrices * 7168 * 2048
    # A 16-bit scale for each 32 values, and each matrix's shape as two int64.
    assert model.weight_bytes == values // 2 + 2 * values // 32 + 16 * matrices + 2 * (model.params - values)
