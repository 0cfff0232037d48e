import json
from functools import partial

import pytest

from graphstore import ModelError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.formats import llm
from graphstore.formats.fields import Field
from graphstore.formats.llm.families import FAMILIES
from graphstore.formats.llm.wrappers import WRAPPERS
from graphstore.rewrites import Deriver, Recipe
from tests.support import SHARED, Analysed, dense, save, summary_of

REFERENCE = json.loads((SHARED / "llm/reference.json").read_text()) if SHARED.is_dir() else {"absent": None}
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def built(tmp_path):
    def build(dims=None, model_type="llama", **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **keys}))
        return Analysed(tmp_path / "config.json", dims or {"seq": 1})

    return build


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_counts(name, shared):
    reference = REFERENCE[name]
    for case in reference["cases"] or [{"dims": {"seq": 3}}]:
        model = Analysed(shared / "llm" / reference["file"], case["dims"])
        assert model.params == reference["params"]
        assert model.footprint_bytes is not None
        assert "macs" not in case or model.macs == case["macs"]
        assert "active_params" not in reference or model.active_params == reference["active_params"]


@pytest.mark.parametrize(
    ("keys", "bytes_a_token"),
    [
        ({"num_key_value_heads": 8}, 131_072),
        (
            {"model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "num_attention_heads": 16}
            | {"num_key_value_heads": 8},
            114_688,
        ),
        ({"model_type": "deepseek_v3"}, 70_272),
    ],
)
def test_cache_bytes(keys, bytes_a_token, built):
    model = built({"batch": 3, "seq": 2, "past": 5}, torch_dtype="float16", **keys)
    assert model.kv_cache_bytes == 3 * (5 + 2) * bytes_a_token


def test_sliding_layers_cache_only_their_window(built):
    keys = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 16, "dtype": "bfloat16"}
    assert built({"seq": 1, "past": 99}, "gemma2", **keys).kv_cache_bytes == (16 + 100) * (2 * 2 * 8 * 2)
    assert built({"seq": 1, "past": 99}, "qwen2", **keys).kv_cache_bytes == (100 + 100) * (2 * 2 * 8 * 2)


def test_experts_are_all_stored_and_few_run(built):
    model = built(
        model_type="mixtral", hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=8
    )
    by_name = {node.name: place for place, node in enumerate(model.graph.nodes)}
    experts, router = by_name["model.layers.0.mlp.experts"], by_name["model.layers.0.mlp.gate"]
    assert (model.node_params[experts], model.nodes[experts].macs, model.nodes[router].macs) == (12_288, 3_072, 128)
    assert model.params - model.active_params == 12_288 * 6 // 8


def transformers_model(model_type, keys, device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, pad_token_id=0, **keys)
    auto = transformers.AutoModel if model_type == "bert" else transformers.AutoModelForCausalLM
    with torch.device(device):
        return auto.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name != "nemotron-nas"])
def test_defaults_and_weight_names_are_those_of_transformers(model_type, built):
    keys = {"num_key_value_heads": 8} if model_type == "nemotron" else {}  # transformers cannot build its own default
    theirs = transformers_model(model_type, keys, "meta")
    assert_same_weights(built(model_type=model_type, **keys), theirs)
    assert FAMILIES[model_type].defaults["max_position_embeddings"] == theirs.config.max_position_embeddings


def assert_same_weights(model, module):
    ours = {name: model.shape(name) for name, role in model.roles.items() if role == "weight"}
    assert ours == {name: list(weight.shape) for name, weight in module.named_parameters()}


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "task", ["MaskedLM", "PreTraining", "SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_berts_heads(task, is_tied, built):
    transformers = pytest.importorskip("transformers")
    keys = SMALL | {"architectures": [f"BertFor{task}"], "tie_word_embeddings": is_tied}
    module = getattr(transformers, f"BertFor{task}")(transformers.BertConfig(**keys))
    assert_same_weights(built(model_type="bert", **keys), module)


LATENT = {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 10, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True}),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 4}),
        ("qwen2", {"num_key_value_heads": 1, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2}),
        ("phi3", {"num_key_value_heads": 2}),
        (
            "stablelm",
            {"num_key_value_heads": 2, "use_qkv_bias": True, "qk_layernorm": True, "use_parallel_residual": True},
        ),
        ("gpt2", {"n_inner": 48, "n_positions": 20}),
        ("deepseek_v3", LATENT | {"q_lora_rank": 8, "attention_bias": True}),
        ("deepseek_v3", LATENT | {"q_lora_rank": None}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_prefill_and_decode_cost_what_torch_counts(model_type, keys, built):
    module = transformers_model(model_type, SMALL | keys, "cpu")
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    cache, past = None, 0
    for seq in (7, 1):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            cache = module(torch.ones(2, seq, dtype=torch.long), past_key_values=cache).past_key_values
        model = built({"batch": 2, "seq": seq, "past": past}, model_type, **SMALL | keys)
        rotary = sum(sum(ops.values()) for name, ops in counter.get_flop_counts().items() if "rotary" in name)
        assert 2 * model.macs == counter.get_total_flops() - rotary
        past += seq
    assert model.params == sum(weight.numel() for weight in module.parameters())


def test_quantization_config_gives_the_checkpoints_bytes_or_none(built):
    def projection_bytes(**scheme):
        model = built(**SMALL, dtype="float16", quantization_config=scheme)
        return model.specs["model.layers.0.mlp.up_proj.weight"].bytes

    values, groups = 48 * 32, 48 * 2
    assert projection_bytes(quant_method="awq", bits=4, group_size=16) == values // 2 + groups // 2 + groups * 2
    assert projection_bytes(quant_method="fp8", weight_block_size=[32, 32]) == values + 2 * 1 * 4
    assert projection_bytes(quant_method="bitsandbytes") is None


def test_dtype_flag_quantises_only_the_projections(store, tmp_path):
    (tmp_path / "net.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **SMALL}))
    store.ingest(tmp_path / "net.json", dtype="int4", dims={"seq": 1})
    projections, others = 2 * (4 * 32 * 32 + 3 * 32 * 48), 2 * 50 * 32 + 5 * 32
    assert summary_of(store, "net")["weight_bytes"] == projections // 2 + others * 2


def test_other_heads(built):
    body = built(**SMALL, architectures=["LlamaModel"]).params
    assert built(**SMALL).params == body + 50 * 32
    assert built(**SMALL, architectures=["LlamaForSequenceClassification"], num_labels=3).params == body + 3 * 32


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "no_such_family"}, "'no_such_family'"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be from 1"),
        ({"num_key_value_heads": 5}, "cannot share 5"),
        ({"num_hidden_layers": 10**9}, "too many layers"),
    ],
)
def test_bad_config_names_the_cause(keys, message, built):
    with pytest.raises(ModelError, match=message):
        built(**keys)


def test_folder_is_one_model_and_an_export_wins(store, tmp_path):
    config = {"model_type": "llama", **SMALL}
    for folder in ("plain", "both"):
        (tmp_path / "zoo" / folder).mkdir(parents=True)
        (tmp_path / "zoo" / folder / "config.json").write_text(json.dumps(config))
    save(dense(4), tmp_path / "zoo/both/model.onnx")
    store.ingest(tmp_path / "zoo", jobs=1)
    rows = store.sql("SELECT model, format, metadata->>'built_from', config FROM models ORDER BY model").rows
    assert [row[:3] for row in rows] == [("both", "onnx", None), ("plain", "llm_config", "config")]
    assert json.loads(rows[1][3]) == config


def assumptions_of(store, tmp_path, dims=None, **keys):
    (tmp_path / "net.json").write_text(json.dumps({"model_type": "llama", "dtype": "float16", **SMALL, **keys}))
    store.ingest(tmp_path / "net.json", dims=dims or {"seq": 1})
    return " ".join(summary_of(store, "net")["assumptions"])


def test_what_a_config_leaves_open_is_listed(store, tmp_path):
    listed = partial(assumptions_of, store, tmp_path, max_position_embeddings=100)
    assert listed({"seq": 1, "past": 99}) == listed(architectures=["LlamaModel"]) == ""
    assert "100 positions" in listed({"seq": 2, "past": 99})
    assert "--dtype" in listed(dtype=None)
    assert "head of Qwen2ForRewardModel" in listed(
        model_type="qwen2", num_key_value_heads=2, architectures=["Qwen2ForRewardModel"]
    )


def test_gemmas_window_lies_on_both_sides_of_a_token(built):
    keys = SMALL | {"head_dim": 8, "sliding_window": 16, "use_bidirectional_attention": True}
    assert built({"seq": 100}, "gemma3_text", **keys).kv_cache_bytes == 2 * 8 * (2 * 4 * 8 * 4)


@pytest.mark.parametrize(
    ("pattern", "is_exempt"),
    [
        ("model.layers.1", True), ("model.layers.*.mlp", True), (r".*\.mlp\.", True), ("p_proj", True),
        ("mlp", False), ("layers.1", True), ("model.layers.1.ml", False), ("*.gate", False),
    ],
)  # fmt: skip
def test_modules_to_not_convert(pattern, is_exempt, built):
    model = built(**SMALL, quantization_config={"quant_method": "gptq", "modules_to_not_convert": [pattern]})
    assert model.specs["model.layers.1.mlp.up_proj.weight"].dtype == ("float16" if is_exempt else "uint4")


@pytest.mark.parametrize(("listed", "is_assumed"), [(None, False), (["lm_head"], False), (["o_proj"], True)])
def test_head_that_an_fp8_list_omits_is_an_assumption(listed, is_assumed, built):
    model = built(**SMALL, quantization_config={"quant_method": "fp8", "modules_to_not_convert": listed})
    assert any("lm_head" in text for text in model.graph.assumptions) == is_assumed


@pytest.mark.parametrize(
    "scheme",
    [
        {},
        {"weight_block_size": None, "activation_scheme": "static"},
        {"weight_block_size": [16, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
        {"modules_to_convert": ["embed_tokens"], "weight_block_size": [32, 32]},
    ],
)
def test_fp8_takes_the_bytes_of_transformers_modules(scheme, built):
    keys = SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 160, "dtype": "float32"}
    module = transformers_model("qwen3_moe", keys, "meta")
    from transformers import FineGrainedFP8Config
    from transformers.integrations import finegrained_fp8

    finegrained_fp8.replace_with_fp8_embedding(module, scheme.get("modules_to_convert", []))
    finegrained_fp8.replace_with_fp8_linear(module, ["lm_head"], FineGrainedFP8Config(**scheme), pre_quantized=True)
    model = built(model_type="qwen3_moe", **keys, quantization_config={"quant_method": "fp8", **scheme})
    assert model.weight_bytes == sum(weight.nbytes for weight in module.parameters())


def test_other_schemes(built):
    def up_bytes(**keys):
        return built(**SMALL, dtype="float16", **keys).specs["model.layers.0.mlp.up_proj.weight"].bytes

    values = 48 * 32
    gptq = {"quant_method": "gptq", "bits": 3, "group_size": 32}
    assert up_bytes(quantization_config=gptq) == (values + 48) * 3 // 8 + 48 * 2 + 32 * 4
    assert up_bytes(quantization={"bits": 4, "group_size": 32}) == values // 2 + 2 * 48 * 2
    assert up_bytes(compression_config={"format": "pack-quantized"}) is None
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    assert built(**SMALL, quantization_config=scheme).kv_cache_bytes == 2 * 2 * 32
    with pytest.raises(ModelError, match="too intricate"):
        up_bytes(quantization_config=gptq | {"modules_to_not_convert": ["(.*)*x"]})


@pytest.mark.parametrize("kind", WRAPPERS)
def test_multimodal_model_gives_its_text_model_without_torch(kind, built, monkeypatch):
    monkeypatch.setattr(llm, "can_trace", lambda: False)
    text = SMALL | {"num_key_value_heads": 2}
    shared = {"torch_dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}, "tie_word_embeddings": False}
    model = built(model_type=kind, text_config=text, architectures=["XForConditionalGeneration"], **shared)
    alone = built(model_type=WRAPPERS[kind].family, **WRAPPERS[kind].defaults | text | shared)
    assert (model.macs, model.weight_bytes) == (alone.macs, alone.weight_bytes)
    assert "only the language model" in model.graph.assumptions[0]


def test_valid_type_is_not_taken_for_a_misspelling(built, monkeypatch):
    monkeypatch.setattr(llm, "can_trace", lambda: False)
    with pytest.raises(ModelError, match="'torch' extra") as caught:
        built(model_type="mamba")
    assert "llama" not in str(caught.value)


HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
TINY = SMALL | HYBRID | {"num_key_value_heads": 2, "head_dim": 8, "full_attention_interval": 2, "vocab_size": 64}
TINY |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}


@pytest.mark.parametrize("dims", [{"seq": 1, "past": 9}, {"seq": 70, "past": 0}])
def test_each_path_of_the_delta_rule_equals_its_trace(dims, built):
    pytest.importorskip("transformers")
    from graphstore.formats.trace.export import graph_of_config

    keys = TINY | {"model_type": "qwen3_5_text", "pad_token_id": 0}
    traced = graph_of_config(Field(keys), None, dims, is_static=True)
    costs, model = analyse(traced, Sizes(dims)).costs, built(dims, **keys)
    assert model.macs == sum(
        c.macs for node, c in zip(traced.nodes, costs.nodes) if "rotary" not in (node.module or "")
    )
    assert model.kv_cache_bytes == costs.totals["kv_cache_bytes"]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("bert", "nemotron-nas")])
def test_family_can_be_served_and_trained(family, built):
    base = built({"seq": 4}, family, **TINY)
    base.graph.dims = base.binding.dims

    def derived(**steps):
        return Deriver(base.graph).variant(Recipe(**steps).checked(), Sizes()).costs.totals

    whole, rank = derived(serving=True, fuse=True), derived(serving=True, fuse=True, tensor_parallel=2)
    defaults = FAMILIES[family].defaults
    # Every rank has a whole indexer, and a whole latent.
    assert whole["macs"] / 2 <= rank["macs"] < whole["macs"] * (1 if "index_topk" in defaults else 0.7)
    if family != "nemotron_h":
        assert rank["kv_cache_bytes"] * (1 if "kv_lora_rank" in defaults else 2) == whole["kv_cache_bytes"]
    if "index_topk" not in defaults:  # no gradient passes through the choice of positions
        # Fused attention works out its scores again, which is at most its forward work.
        attention = sum(cost.macs for cost in base.nodes if cost.op == "Attention")
        assert 3 * base.macs < derived(train=True)["macs"] < 3 * base.macs + attention


def test_null_for_a_main_size_is_not_the_default(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": null}')
    with pytest.raises(ModelError, match="vocab_size must be a whole number, not null"):
        Analysed(tmp_path / "config.json")
