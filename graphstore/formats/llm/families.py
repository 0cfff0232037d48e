"""How the families of language models differ. A new family is a new entry here."""

import re
from dataclasses import dataclass, field
from typing import Any

from graphstore.formats.fields import Field
from graphstore.formats.llm.layer_lists import LayerList, nemotron_blocks, searched_blocks, shared_indexers


@dataclass(frozen=True)
class Family:
    # The keys of `Settings` that its config may set, each with the family's default. Other keys are ignored.
    defaults: dict[str, Any]
    # The keys that it always has at one value.
    fixed: dict[str, Any] = field(default_factory=dict)
    # Its own spelling of a key, or an older one, and the standard one.
    spellings: dict[str, str] = field(default_factory=dict)
    # Module paths that differ from Llama's.
    paths: dict[str, str] = field(default_factory=dict)
    # Its `general.architecture` in a GGUF file.
    gguf: str | None = None
    layer_list: LayerList | None = None


# Parts go by their names in GGUF. Those of a layer are below the layer's path.
LLAMA_PATHS = {
    "root": "model", "token_embd": "model.embed_tokens", "layer": "model.layers", "output_norm": "model.norm",
    "output": "lm_head", "cls.output": "score",
    "attn_norm": "input_layernorm", "attn": "self_attn", "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_q_a_norm": "self_attn.q_a_layernorm", "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "ffn_norm": "post_attention_layernorm", "ffn": "mlp", "ffn_shexp": "mlp.shared_experts",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate", "exp_probs_b": "mlp.gate.e_score_correction_bias", "experts": "mlp.experts",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj", "ffn_down_exps": "mlp.experts.down_proj",
    "attn_sinks": "self_attn.sinks", "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ssm": "linear_attn", "ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj", "ssm_dt": "linear_attn.dt", "ssm_a": "linear_attn.A_log",
    "ssm_in": "linear_attn.in_proj_qkvz", "ssm_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z",
    "ssm_ba": "linear_attn.in_proj_ba", "ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a",
    "indexer": "self_attn.indexer", "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk", "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}  # fmt: skip


def sizes(
    vocab: int, hidden: int, inner: int | None, layers: int, heads: int, positions: int, **more: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu",
        "tie_word_embeddings": False, "max_position_embeddings": positions, "is_causal": True,
    } | more  # fmt: skip


_QWEN_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None}
_GEMMA = {"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "attention_bias": False}
_GEMMA |= {"use_bidirectional_attention": False}
_GEMMA2 = _GEMMA | {"num_key_value_heads": 4, "sliding_window": 4096, "layer_types": None}
_GEMMA2_FIXED = {"scales_embeddings": True, "has_post_norms": True}
_GEMMA2_PATHS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QWEN_EXPERTS = {"num_experts": "num_local_experts"}
_SHARED_EXPERT_PATHS = {
    "ffn_shexp": "mlp.shared_expert",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_HYBRID = {
    "head_dim": 256, "attention_bias": False, "partial_rotary_factor": 0.25, "layer_types": None,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
}  # fmt: skip
_HYBRID_EXPERTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_HYBRID_FIXED = {"has_qk_norm": True, "gates_attention": True}
_LATENT = {
    "attention_bias": False, "num_local_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "n_shared_experts": 1, "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
_SPARSE = _LATENT | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64, "mlp_layer_types": None}
_GLM_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256}
_ROUTED_EXPERTS = {"n_routed_experts": "num_local_experts"}
_NEMOTRON_H_PATHS = {
    **{part: re.sub(r"^(self_attn|mlp|linear_attn)", "mixer", path) for part, path in LLAMA_PATHS.items()},
    "token_embd": "model.embeddings", "output_norm": "model.norm_f", "attn_norm": "norm", "ffn_norm": "norm",
    "ssm_in": "mixer.in_proj", "ssm_d": "mixer.D", "ffn_gate_up_exps": "mixer.experts.up_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj", "ffn_latent_up": "mixer.fc2_latent_proj",
}  # fmt: skip
_BERT_PATHS = {
    "root": "bert", "embeddings": "bert.embeddings", "token_embd": "bert.embeddings.word_embeddings",
    "position_embd": "bert.embeddings.position_embeddings", "token_types": "bert.embeddings.token_type_embeddings",
    "token_embd_norm": "bert.embeddings.LayerNorm", "layer": "bert.encoder.layer", "attn": "attention.self",
    "attn_q": "attention.self.query", "attn_k": "attention.self.key", "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense", "attn_output_norm": "attention.output.LayerNorm", "ffn": "intermediate",
    "ffn_up": "intermediate.dense", "ffn_down": "output.dense", "layer_output_norm": "output.LayerNorm",
    "pooler": "bert.pooler", "cls": "bert.pooler.dense", "cls.output": "classifier", "spans": "qa_outputs",
    "transform": "cls.predictions.transform.dense", "output_norm": "cls.predictions.transform.LayerNorm",
    "output": "cls.predictions.decoder", "predictions": "cls.predictions", "next_sentence": "cls.seq_relationship",
}  # fmt: skip

FAMILIES = {
    "llama": Family(sizes(32000, 4096, 11008, 32, 32, 2048, attention_bias=False, mlp_bias=False), gguf="llama"),
    "mistral": Family(
        sizes(32000, 4096, 14336, 32, 32, 131072, num_key_value_heads=8, sliding_window=4096, layer_types=None)
    ),
    "qwen2": Family(
        sizes(151936, 4096, 22016, 32, 32, 32768, num_key_value_heads=32, **_QWEN_WINDOWS),
        {"use_qkv_bias": True},
        gguf="qwen2",
    ),
    "qwen3": Family(
        sizes(151936, 4096, 22016, 32, 32, 32768, num_key_value_heads=32, head_dim=128, attention_bias=False)
        | _QWEN_WINDOWS,
        {"has_qk_norm": True},
        gguf="qwen3",
    ),
    "gemma": Family(
        sizes(256000, 3072, 24576, 28, 16, 8192, num_key_value_heads=16, **_GEMMA),
        {"scales_embeddings": True},
        gguf="gemma",
    ),
    "gemma2": Family(
        sizes(256000, 2304, 9216, 26, 8, 8192, final_logit_softcapping=30.0, **_GEMMA2),
        _GEMMA2_FIXED | {"sliding_window_pattern": 2},
        {"hidden_activation": "hidden_act"},
        _GEMMA2_PATHS,
        "gemma2",
    ),
    "gemma3_text": Family(
        sizes(262208, 2304, 9216, 26, 8, 131072, final_logit_softcapping=None, sliding_window_pattern=6, **_GEMMA2),
        _GEMMA2_FIXED | {"has_qk_norm": True, "window_spans_both_sides": True},
        {"hidden_activation": "hidden_act", "_sliding_window_pattern": "sliding_window_pattern"},
        _GEMMA2_PATHS,
        "gemma3",
    ),
    "phi3": Family(
        sizes(32064, 3072, 8192, 32, 32, 4096, sliding_window=None, partial_rotary_factor=1.0, resid_pdrop=0.0),
        {"fuses_qkv": True, "fuses_gate": True},
        paths={"ffn_up": "mlp.gate_up_proj"},
        gguf="phi3",
    ),
    "stablelm": Family(
        sizes(50304, 2560, 6912, 32, 32, 4096, num_key_value_heads=32, partial_rotary_factor=0.25)
        | {"use_qkv_bias": False, "qk_layernorm": False, "use_parallel_residual": False},
        {"uses_layer_norm": True, "head_dim": None},
        {"rope_pct": "partial_rotary_factor"},
        {"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"},
        "stablelm",
    ),
    "gpt2": Family(
        sizes(50257, 768, None, 12, 12, 1024, hidden_act="gelu_new", tie_word_embeddings=True)
        | {"add_cross_attention": False, "embd_pdrop": 0.1, "resid_pdrop": 0.1},
        dict.fromkeys(["uses_layer_norm", "attention_bias", "mlp_bias", "fuses_qkv", "stores_transposed"], True)
        | {"is_gated": False, "partial_rotary_factor": 0, "head_dim": None, "num_key_value_heads": None}
        | {"learns_positions": True},
        {
            "n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads", "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
        },
        {
            "root": "transformer", "token_embd": "transformer.wte", "position_embd": "transformer.wpe",
            "layer": "transformer.h", "output_norm": "transformer.ln_f", "attn_norm": "ln_1", "attn": "attn",
            "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_norm": "ln_2", "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        "gpt2",
    ),
    "mixtral": Family(
        sizes(32000, 4096, 14336, 32, 32, 131072, num_key_value_heads=8, sliding_window=None)
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        spellings={"num_experts": "num_local_experts"},
    ),
    "qwen3_moe": Family(
        sizes(151936, 2048, 6144, 24, 32, 32768, num_key_value_heads=4, attention_bias=False)
        | {"use_sliding_window": False, "sliding_window": 4096, "num_local_experts": 128, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": None},
        {"has_qk_norm": True},
        _QWEN_EXPERTS,
        gguf="qwen3moe",
    ),
    "deepseek_v2": Family(
        sizes(102400, 4096, 11008, 32, 32, 2048, **_LATENT, mlp_bias=False)
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1407, "n_shared_experts": 2}
        | {"first_k_dense_replace": 0},
        spellings=_ROUTED_EXPERTS,
    ),
    "deepseek_v3": Family(
        sizes(129280, 7168, 18432, 61, 128, 4096, **_LATENT),
        {"has_router_bias": True},
        _ROUTED_EXPERTS,
        gguf="deepseek2",
    ),
    "deepseek_v32": Family(
        sizes(129280, 7168, 18432, 61, 128, 163840, **_SPARSE),
        {"has_router_bias": True},
        _ROUTED_EXPERTS | _QWEN_EXPERTS,
    ),
    "glm_moe_dsa": Family(
        sizes(154880, 6144, 12288, 78, 64, 202752, **_SPARSE) | _GLM_HEADS | {"q_lora_rank": 2048, "index_n_heads": 32},
        {"has_router_bias": True},
        _ROUTED_EXPERTS | _QWEN_EXPERTS,
        layer_list=shared_indexers,
    ),
    "glm4_moe_lite": Family(
        sizes(154880, 2048, 10240, 47, 20, 202752, **_LATENT, mlp_layer_types=None) | _GLM_HEADS
        | {"num_local_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "q_lora_rank": 768},
        {"has_router_bias": True, "first_k_dense_replace": 1},
        _ROUTED_EXPERTS,
    ),
    "minimax_m2": Family(
        sizes(200064, 3072, 1536, 62, 48, 196608, num_key_value_heads=8, head_dim=128, partial_rotary_factor=1.0)
        | {"num_local_experts": 256, "num_experts_per_tok": 8, "rotary_dim": None},
        {"has_router_bias": True, "has_qk_norm": True, "qk_norm_spans_heads": True},
        _QWEN_EXPERTS,
        {"exp_probs_b": "mlp.e_score_correction_bias"},
    ),
    "nemotron": Family(
        sizes(256000, 6144, 24576, 32, 48, 4096, hidden_act="relu2", partial_rotary_factor=0.5)
        | {"attention_bias": False, "mlp_bias": False},
        {"uses_layer_norm": True, "is_gated": False},
    ),
    "nemotron-nas": Family(
        sizes(32000, 4096, 11008, 32, 32, 2048, attention_bias=False, mlp_bias=False), layer_list=searched_blocks
    ),
    "nemotron_h": Family(
        sizes(131072, 4096, 21504, 4, 32, 4096, num_key_value_heads=8, head_dim=128, hidden_act="relu2")
        | {"mlp_bias": False, "use_bias": False, "use_conv_bias": True, "chunk_size": 128, "linear_conv_kernel_dim": 4}
        | {"linear_num_value_heads": 128, "linear_value_head_dim": 64, "linear_num_key_heads": 8}
        | {"linear_key_head_dim": 128, "num_local_experts": 8, "num_experts_per_tok": 2, "moe_latent_size": None}
        | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
        {"has_router_bias": True, "is_gated": False, "partial_rotary_factor": 0},
        _ROUTED_EXPERTS | {
            "mlp_hidden_act": "hidden_act", "mamba_num_heads": "linear_num_value_heads",
            "mamba_head_dim": "linear_value_head_dim", "ssm_state_size": "linear_key_head_dim",
            "n_groups": "linear_num_key_heads", "mamba_n_groups": "linear_num_key_heads",
            "conv_kernel": "linear_conv_kernel_dim", "mamba_d_conv": "linear_conv_kernel_dim",
            "mamba_conv_bias": "use_conv_bias", "mamba_chunk_size": "chunk_size",
        },
        _NEMOTRON_H_PATHS,
        layer_list=nemotron_blocks,
    ),
    "glm4": Family(
        sizes(151552, 4096, 13696, 40, 32, 131072, num_key_value_heads=2, head_dim=128, partial_rotary_factor=0.5)
        | {"use_qkv_bias": True},
        {"fuses_gate": True, "has_post_norms": True},
        {"attention_bias": "use_qkv_bias"},
        {
            "ffn_up": "mlp.gate_up_proj", "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
        },
    ),
    "gpt_oss": Family(
        sizes(201088, 2880, 2880, 36, 64, 131072, num_key_value_heads=8, head_dim=64, attention_bias=True)
        | {"sliding_window": 128, "layer_types": None, "num_local_experts": 128, "num_experts_per_tok": 4},
        {"sliding_window_pattern": 2, "has_sinks": True, "has_expert_biases": True, "transposes_experts": True},
        {"num_experts": "num_local_experts"},
        {"ffn_gate_inp": "mlp.router"},
        "gpt-oss",
    ),
    "qwen2_moe": Family(
        sizes(151936, 2048, 5632, 24, 16, 32768, num_key_value_heads=16, use_qkv_bias=True, **_QWEN_WINDOWS)
        | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        | {"shared_expert_intermediate_size": 5632, "decoder_sparse_step": 1, "mlp_only_layers": None},
        {"sliding_window_pattern": 2, "windows_come_first": True},
        _QWEN_EXPERTS | {"qkv_bias": "use_qkv_bias"},
        _SHARED_EXPERT_PATHS,
        "qwen2moe",
    ),
    "glm4_moe": Family(
        sizes(151552, 4096, 10944, 46, 96, 131072, num_key_value_heads=8, partial_rotary_factor=0.5)
        | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1}
        | {"first_k_dense_replace": 1, "use_qkv_bias": False, "has_qk_norm": False},
        {"has_router_bias": True},
        {"n_routed_experts": "num_local_experts", "attention_bias": "use_qkv_bias", "use_qk_norm": "has_qk_norm"},
        gguf="glm4moe",
    ),
    "qwen3_next": Family(
        sizes(151936, 2048, 5632, 48, 16, 32768, **_HYBRID, **_HYBRID_EXPERTS)
        | {"num_local_experts": 512, "num_experts_per_tok": 10, "decoder_sparse_step": 1, "mlp_only_layers": None},
        _HYBRID_FIXED | {"fuses_qkvz": True, "fuses_ba": True},
        _QWEN_EXPERTS,
        _SHARED_EXPERT_PATHS,
        "qwen3next",
    ),
    "qwen3_5_text": Family(
        sizes(248320, 4096, 12288, 32, 16, 32768, num_key_value_heads=4, **_HYBRID), _HYBRID_FIXED, gguf="qwen35"
    ),
    "qwen3_5_moe_text": Family(
        sizes(248320, 2048, None, 40, 16, 32768, **_HYBRID, **_HYBRID_EXPERTS)
        | {"num_local_experts": 256, "num_experts_per_tok": 8},
        _HYBRID_FIXED,
        _QWEN_EXPERTS,
        _SHARED_EXPERT_PATHS,
        "qwen35moe",
    ),
    "olmo2": Family(
        sizes(50304, 4096, 11008, 32, 32, 2048, attention_bias=False),
        {"has_pre_norms": False, "has_post_norms": True, "has_qk_norm": True, "qk_norm_spans_heads": True},
        paths=_GEMMA2_PATHS,
        gguf="olmo2",
    ),
    "granite": Family(
        sizes(32000, 4096, 11008, 32, 32, 2048, attention_bias=False, mlp_bias=False),
        {"scales_embeddings": True, "has_multipliers": True},
        gguf="granite",
    ),
    "bert": Family(
        sizes(30522, 768, 3072, 12, 12, 512, hidden_act="gelu", tie_word_embeddings=True, type_vocab_size=2)
        | {"add_cross_attention": False, "is_decoder": False, "position_embedding_type": "absolute"}
        | {"hidden_dropout_prob": 0.1},
        dict.fromkeys(["is_encoder", "uses_layer_norm", "attention_bias", "mlp_bias", "learns_positions"], True)
        | {"is_gated": False, "partial_rotary_factor": 0, "head_dim": None, "num_key_value_heads": None},
        paths=_BERT_PATHS,
        gguf="bert",
    ),
}  # fmt: skip


def family_name(config: Field) -> str | None:
    """By its `model_type` or else by its class: Kimi-K2 is DeepSeek-V3 under a type of its own."""
    if (kind := config["model_type"].text()) in FAMILIES:
        return kind
    # A config that keeps its sizes in a part of its own describes more than its class's name says.
    if config.get("text_config") or not config.get("hidden_size"):
        return None
    by_letters = {letters_of(name): name for name in FAMILIES}
    stems = (item.text().partition("For")[0] for item in config.get("architectures", []).items())
    return next((by_letters[stem] for stem in map(letters_of, stems) if stem in by_letters), None)


def letters_of(name: str) -> str:
    """What a model type and the name of its class have in common."""
    return name.lower().replace("_", "").removesuffix("model").removesuffix("text")
