"""A language model's config with its family's defaults filled in, checked and in one spelling."""

from dataclasses import dataclass, fields, replace
from typing import Any

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.formats.llm.families import FAMILIES, Family, family_name, letters_of
from graphstore.formats.llm.layer_lists import MAX_SIZE, UnsupportedConfigError
from graphstore.limits import MAX_LAYERS, check_limit

# For these, null in a config means "none" or "follows from the others", not "the default".
_NULL_IS_MEANT = ("num_key_value_heads", "head_dim", "sliding_window", "q_lora_rank", "final_logit_softcapping")
_NEVER_NULL = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_MAY_BE_ZERO = (
    "max_window_layers", "first_k_dense_replace", "n_shared_experts", "num_local_experts", "sliding_window",
    "q_lora_rank", "shared_expert_intermediate_size", "type_vocab_size",
)  # fmt: skip
# By the ending of the class that a config names.
_DECODER_HEADS = {"ForCausalLM": "language", "LMHeadModel": "language", "ForSequenceClassification": "sequence"}
_ENCODER_HEADS = {
    "ForMaskedLM": "language", "ForPreTraining": "pretraining", "ForSequenceClassification": "sequence",
    "ForTokenClassification": "tokens", "ForQuestionAnswering": "spans",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Settings:
    """By the keys of Hugging Face's configs. A size of 0 means that the model has no such part."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    hidden_act: str
    tie_word_embeddings: bool
    intermediate_size: int = 0
    num_key_value_heads: int = 0
    head_dim: int = 0
    attention_bias: bool = False
    use_qkv_bias: bool = False
    mlp_bias: bool = False
    qk_layernorm: bool = False
    use_parallel_residual: bool = False
    add_cross_attention: bool = False
    partial_rotary_factor: float = 1.0
    final_logit_softcapping: float = 0.0
    max_position_embeddings: int = 0
    use_bidirectional_attention: bool = False
    is_causal: bool = True
    embd_pdrop: float = 0.0
    resid_pdrop: float = 0.0
    hidden_dropout_prob: float = 0.0
    rotary_dim: int = 0
    type_vocab_size: int = 0
    is_decoder: bool = False
    position_embedding_type: str = "absolute"

    use_sliding_window: bool = True
    sliding_window: int = 0
    # Every so many layers, one sees everything.
    sliding_window_pattern: int = 0
    max_window_layers: int = 0
    layer_types: tuple[str, ...] = ()

    q_lora_rank: int = 0
    kv_lora_rank: int = 0
    qk_rope_head_dim: int = 0
    qk_nope_head_dim: int = 0
    v_head_dim: int = 0
    # Sparse attention: an indexer chooses this many positions for each query.
    index_topk: int = 0
    index_n_heads: int = 0
    index_head_dim: int = 0

    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    n_shared_experts: int = 0
    first_k_dense_replace: int = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()
    # A shared expert with a gate of its own.
    shared_expert_intermediate_size: int = 0
    # One with none.
    moe_shared_expert_intermediate_size: int = 0
    # The routed experts work on a projection of this width.
    moe_latent_size: int = 0
    mlp_layer_types: tuple[str, ...] = ()

    # Every so many layers, one has attention. The others have a recurrent state.
    full_attention_interval: int = 0
    linear_conv_kernel_dim: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    chunk_size: int = 0
    use_bias: bool = False
    use_conv_bias: bool = False

    # What a family's code does, and no config says.
    uses_layer_norm: bool = False
    has_qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    has_pre_norms: bool = True
    has_post_norms: bool = False
    is_encoder: bool = False
    learns_positions: bool = False
    has_sinks: bool = False
    gates_attention: bool = False
    has_expert_biases: bool = False
    transposes_experts: bool = False
    # It scales what each block adds to the residual stream, and the logits.
    has_multipliers: bool = False
    # `max_window_layers` counts the layers that may have a window, not those that have none.
    windows_come_first: bool = False
    window_spans_both_sides: bool = False
    fuses_qkvz: bool = False
    fuses_ba: bool = False
    has_router_bias: bool = False
    scales_embeddings: bool = False
    is_gated: bool = True
    fuses_qkv: bool = False
    fuses_gate: bool = False
    stores_transposed: bool = False

    # What follows the last layer: "none", "pooler", or one of the heads in the tables above.
    head: str = "language"
    num_labels: int = 0
    # The class whose head is not known.
    omitted_head: str = ""

    # What only a GGUF file has: llama.cpp's forms of the cache.
    caches_latent: bool = True
    has_compact_state: bool = False

    # What differs from layer to layer: any of the above, and these.
    by_layer: tuple[dict[str, Any], ...] = ()
    has_mixer: bool = True
    has_feed_forward: bool = True
    is_state_space: bool = False
    shares_indexer: bool = False

    def of_layer(self, layer: int) -> "Settings":
        return replace(self, **self.by_layer[layer]) if self.by_layer else self

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return self.full_attention_interval > 0 and (layer + 1) % self.full_attention_interval != 0

    def window_of(self, layer: int) -> int:
        """The positions that a token attends to, itself included; 0 for all."""
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            is_global = self.sliding_window_pattern and (layer + 1) % self.sliding_window_pattern == 0
            slides = (layer < self.max_window_layers) == self.windows_come_first and not is_global
        sides = 2 if self.window_spans_both_sides and self.use_bidirectional_attention else 1
        return self.sliding_window // sides if slides and self.use_sliding_window else 0

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "sparse"
        is_dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers
        return self.num_local_experts > 0 and not is_dense and (layer + 1) % self.decoder_sparse_step == 0


def family_of(config: Field) -> Family:
    if (name := family_name(config)) is None:
        raise UnsupportedConfigError(f"the model type {config['model_type'].text()!r} is not built in")
    return FAMILIES[name]


def settings_of(config: Field, family: Family) -> Settings:
    given = config.entries() | config.get("rope_parameters", {}).entries()
    given |= {key: given[old] for old, key in family.spellings.items() if given.get(old)}
    kinds = {field.name: field.type for field in fields(Settings)}
    values = dict(family.defaults)
    for key in values.keys() & given.keys():
        if given[key] or key in _NEVER_NULL:
            values[key] = _checked(given[key], key, kinds[key])
        elif key in _NULL_IS_MEANT:
            values[key] = None
    values |= family.fixed | _head(config, "is_encoder" in family.fixed)
    check_limit(values["num_hidden_layers"], MAX_LAYERS, "layers")
    if family.layer_list:
        by_layer = tuple(family.layer_list(config, values))
        values |= {"by_layer": by_layer, "num_hidden_layers": len(by_layer)}
    settings = Settings(**{key: value for key, value in values.items() if value is not None})
    heads = settings.num_attention_heads
    settings = replace(
        settings,
        num_key_value_heads=settings.num_key_value_heads or heads,
        head_dim=settings.head_dim or settings.hidden_size // heads,
        intermediate_size=settings.intermediate_size or 4 * settings.hidden_size,
        moe_intermediate_size=settings.moe_intermediate_size or settings.intermediate_size,
    )
    if settings.add_cross_attention:
        raise UnsupportedConfigError("cross-attention is not built in")
    if settings.is_decoder or settings.position_embedding_type != "absolute":
        raise UnsupportedConfigError("an encoder with a cache or with relative positions is not built in")
    return consistent(settings)


def consistent(settings: Settings) -> Settings:
    for layer in range(len(settings.by_layer) or 1):
        if problem := _contradiction(settings.of_layer(layer)):
            raise ModelError(f"the config cannot be built: {problem}")
    return settings


def _checked(field: Field, key: str, kind: Any) -> Any:
    if kind is int:
        return field.integer(0 if key in _MAY_BE_ZERO else 1, MAX_SIZE)
    if kind == tuple[str, ...]:
        return tuple(item.text() for item in field.items())
    return {bool: field.flag, str: field.text, float: field.number}.get(kind, field.integers)()


def _head(config: Field, is_encoder: bool) -> dict[str, Any]:
    name = next((item.text() for item in config.get("architectures", []).items()), None)
    if name is None:
        return {"head": "pooler" if is_encoder else "language"}
    heads = _ENCODER_HEADS if is_encoder else _DECODER_HEADS
    if head := next((head for ending, head in heads.items() if name.endswith(ending)), None):
        labels = config.get("num_labels", len(config.get("id2label", {}).object()) or 2)
        return {"head": head, "num_labels": labels.integer(1, MAX_SIZE)}
    if not name.endswith("Model") or name.endswith(("HeadModel", "HeadsModel")):
        raise UnsupportedConfigError(f"the head of {name} is not built in")
    # Any other class than the family's own adds a head, with code that the model brings.
    is_bare = letters_of(name) == letters_of(family_name(config) or "")
    return {"head": "pooler" if is_encoder else "none", "omitted_head": "" if is_bare else name}


def _contradiction(settings: Settings) -> str | None:
    heads, layer_types = settings.num_attention_heads, settings.layer_types
    if not settings.head_dim:
        return f"{heads} heads do not fit in a hidden_size of {settings.hidden_size}"
    if heads % settings.num_key_value_heads and not settings.kv_lora_rank:
        return f"{heads} attention heads cannot share {settings.num_key_value_heads} key-value heads"
    if settings.num_experts_per_tok > settings.num_local_experts > 0:
        return f"each token takes {settings.num_experts_per_tok} of only {settings.num_local_experts} experts"
    for key, listed in (("layer_types", layer_types), ("mlp_layer_types", settings.mlp_layer_types)):
        if 0 < len(listed) < settings.num_hidden_layers:
            return f"{key} has {len(listed)} entries for {settings.num_hidden_layers} layers"
    if settings.index_topk and not settings.q_lora_rank:
        return "its indexer reads the queries' latent, and q_lora_rank gives none"
    if settings.linear_num_value_heads % (settings.linear_num_key_heads or 1):
        return "linear_num_value_heads is no multiple of linear_num_key_heads"
    other = "linear_attention" if settings.full_attention_interval else "sliding_attention"
    if odd := set(layer_types) - {"full_attention", other}:
        return f"layers of type {min(odd)!r} are not known"
    return "partial_rotary_factor is above 1" if settings.partial_rotary_factor > 1 else None
