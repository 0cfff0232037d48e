"""A GGUF header's keys as a config, read as llama.cpp reads them."""

from dataclasses import replace
from typing import Any

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.formats.llm.families import FAMILIES
from graphstore.formats.llm.gguf_header import Header
from graphstore.formats.llm.layer_lists import MAX_SIZE, UnsupportedConfigError
from graphstore.formats.llm.settings import Settings, consistent

_ARCHITECTURES = {family.gguf: name for name, family in FAMILIES.items() if family.gguf} | {
    # The language models of multimodal ones, whose other parts are in a file of their own.
    "mistral3": "llama", "qwen2vl": "qwen2", "qwen3vl": "qwen3", "qwen3vlmoe": "qwen3_moe",
}  # fmt: skip
# The architectures that have windows: the default one, and every how many layers one sees everything.
_WINDOWS = {"gemma2": (4096, 2), "gemma3": (0, 6), "gpt-oss": (0, 2), "olmo2": (0, 4)}
# Each of these is one size, or a list with one for each layer.
_BY_LAYER = {
    "num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv",
    "intermediate_size": "feed_forward_length", "moe_intermediate_size": "expert_feed_forward_length",
}  # fmt: skip
_OPTIONAL = {
    "head_dim": "attention.key_length", "max_position_embeddings": "context_length",
    "final_logit_softcapping": "final_logit_softcapping", "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count", "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank", "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "full_attention_interval": "full_attention_interval", "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size", "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
}  # fmt: skip


class _Keys:
    """Those of the file's own architecture."""

    def __init__(self, header: Header) -> None:
        self._values = Field(header.values, key="header")
        self.architecture = self._values["general.architecture"].text()

    def __getitem__(self, key: str) -> Field:
        return self._values[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Field:
        return self._values.get(f"{self.architecture}.{key}", default)

    def size(self, *keys: str) -> int:
        return next((field.integer() for field in map(self.get, keys) if field), 0)

    def for_layers(self, key: str, layers: int) -> list[int] | None:
        """None unless it is a list. A truth value is 0 or 1."""
        if not isinstance((field := self.get(key)).value, list):
            return None
        if len(field.value) < layers:
            raise field.error(f"has {len(field.value)} entries for {layers} layers", "Convert the model again")
        items = field.items()[:layers]
        return [int(item.value) if isinstance(item.value, bool) else item.integer(0, MAX_SIZE) for item in items]


def config_of(header: Header) -> dict[str, Any]:
    keys = _Keys(header)
    if keys.architecture not in _ARCHITECTURES:
        raise UnsupportedConfigError(f"the GGUF architecture {keys.architecture!r} is not built in")
    if "token_embd.weight" not in header.tensors:
        raise ModelError("it has no tensor token_embd.weight, so it is an adapter or a vocabulary. Ingest the model")

    layers = keys["block_count"].integer(1) - keys.size("nextn_predict_layers")
    config: dict[str, Any] = {"model_type": _ARCHITECTURES[keys.architecture], "num_hidden_layers": layers}
    config["hidden_size"] = keys["embedding_length"].integer(1)
    config |= {name: keys.get(key).value for name, key in _OPTIONAL.items()}
    for name, key in _BY_LAYER.items():
        sizes = keys.for_layers(key, layers)
        config[name] = (max(sizes) or None) if sizes else keys.get(key).value
    if config["num_attention_heads"] is None:
        keys["attention.head_count"].integer(1)
    config["vocab_size"] = _rows(header, "token_embd")
    config["type_vocab_size"] = _rows(header, "token_types") if keys.architecture == "bert" else None
    config["tie_word_embeddings"] = "output.weight" not in header.tensors
    config["n_shared_experts"] = keys.size("expert_shared_count")
    config["first_k_dense_replace"] = keys.size("leading_dense_block_count")
    if not config["num_local_experts"]:
        config["num_experts_per_tok"] = None
    elif config["model_type"] == "llama":
        config["model_type"] = "mixtral"
    elif "num_local_experts" not in FAMILIES[config["model_type"]].defaults:
        raise UnsupportedConfigError(f"the GGUF architecture {keys.architecture!r} with experts is not built in")
    if recurrent := keys.for_layers("attention.recurrent_layers", layers):
        config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in recurrent]
    if rotated := keys.size("rope.dimension_count"):
        config["qk_rope_head_dim"] = rotated
    if keys.architecture == "deepseek2":
        config["qk_nope_head_dim"] = keys.size("attention.key_length_mla", "attention.key_length") - rotated
        config["v_head_dim"] = keys.size("attention.value_length_mla", "attention.value_length")
    return config


def _rows(header: Header, part: str) -> int:
    stored = header.tensors.get(f"{part}.weight")
    return 0 if stored is None else stored.shape[0] if len(stored.shape) > 1 else 1


def as_in_file(settings: Settings, header: Header) -> Settings:
    """What a config has no key for, or the header has none, so that its tensors tell."""
    keys, layers = _Keys(header), settings.num_hidden_layers
    lists = {name: sizes for name, key in _BY_LAYER.items() if (sizes := keys.for_layers(key, layers))}
    changes: dict[str, Any] = {
        # A layer that lacks the part has 0.
        "by_layer": tuple({name: size for name, size in zip(lists, row) if size} for row in zip(*lists.values())),
        "use_parallel_residual": settings.uses_layer_norm and "blk.0.ffn_norm.weight" not in header.tensors,
        "stores_transposed": False,
        "transposes_experts": False,
        "has_compact_state": True,
        "caches_latent": all(keys.size(f"attention.{side}_length_mla") for side in ("key", "value")),
    }
    if (rotated := keys.size("rope.dimension_count")) and not (settings.kv_lora_rank or settings.learns_positions):
        changes["partial_rotary_factor"] = rotated / settings.head_dim
    if settings.num_local_experts and not keys.get("expert_feed_forward_length"):
        # Older files give the experts' widths only by their tensors.
        down = next((t for name, t in header.tensors.items() if name.endswith("ffn_down_exps.weight")), None)
        changes["moe_intermediate_size"] = down.shape[-1] if down and down.shape else settings.intermediate_size
    if settings.shared_expert_intermediate_size and not keys.get("expert_shared_feed_forward_length"):
        changes["shared_expert_intermediate_size"] = settings.intermediate_size
    if labels := _rows(header, "cls.output"):
        changes |= {"head": "sequence", "num_labels": labels}
    elif settings.is_encoder and "cls.weight" not in header.tensors:
        changes["head"] = "none"
    return consistent(replace(settings, **changes, **_windows(keys, settings)))


def _windows(keys: _Keys, settings: Settings) -> dict[str, Any]:
    """llama.cpp gives the other architectures none, whatever the header says. A stated pattern is still followed."""
    window, period = _WINDOWS.get(keys.architecture, (0, 1))
    changes: dict[str, Any] = {"use_sliding_window": True, "max_window_layers": 0, "windows_come_first": False}
    changes["sliding_window"] = keys.get("attention.sliding_window", window).integer(0, MAX_SIZE)
    if slides := keys.for_layers("attention.sliding_window_pattern", settings.num_hidden_layers):
        return changes | {"layer_types": tuple("sliding_attention" if flag else "full_attention" for flag in slides)}
    return changes | {"sliding_window_pattern": keys.get("attention.sliding_window_pattern", period).integer()}
