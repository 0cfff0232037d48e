"""The layers that mix positions: grouped, latent and sparse attention."""

from graphstore.formats.llm.parts import TOKENS, Parts
from graphstore.ops.sparse_attention import SPARSE_INDEXER

_TOTAL = "past + seq"


def attention(parts: Parts, x: int, window: int = 0) -> int:
    settings = parts.settings
    mixed = _latent(parts, x) if settings.kv_lora_rank else _grouped(parts, x, window)
    return parts.project("attn_output", mixed, settings.hidden_size, settings.attention_bias)


def _grouped(parts: Parts, x: int, window: int) -> int:
    s = parts.settings
    heads = {"q": s.num_attention_heads, "k": s.num_key_value_heads, "v": s.num_key_value_heads}
    widths, bias = [count * s.head_dim for count in heads.values()], s.attention_bias or s.use_qkv_bias
    query_width, gate = widths[0], None
    if s.gates_attention:
        widths[0] *= 2
    if parts.has("attn_qkv", "weight", s.fuses_qkv):
        found = dict(zip(heads, parts.split("attn", parts.project("attn_qkv", x, sum(widths), bias), widths)))
    else:
        found = {name: parts.project(f"attn_{name}", x, width, bias) for name, width in zip(heads, widths)}
    if s.gates_attention:
        found["q"], gate = parts.split("attn", found["q"], [query_width] * 2, "split_gate")
    for name in "qk":
        if parts.has(f"attn_{name}_norm", "weight", s.has_qk_norm or s.qk_layernorm):
            scale = (heads[name], s.head_dim) if s.uses_layer_norm else (s.head_dim,)
            found[name] = parts.norm(f"attn_{name}_norm", found[name], None if s.qk_norm_spans_heads else scale)
        if rotated := s.rotary_dim or int(s.head_dim * s.partial_rotary_factor):
            found[name] = _rotate(parts, found[name], name, heads[name], rotated)
    if s.is_encoder:
        return parts.same_shape("Attention", "attn", [*found.values()], q_num_heads=heads["q"], kv_num_heads=heads["k"])
    mixed = _attend(parts, [*found.values()], heads["k"], (s.head_dim, s.head_dim), window)
    if gate is None:
        return mixed
    return parts.same_shape("Mul", "attn", [mixed, parts.same_shape("Sigmoid", "attn", [gate], "gate")], "gating")


def _attend(parts: Parts, operands: list[int], kv_heads: int, head_widths: tuple[int, int], window: int) -> int:
    """`operands` are the new queries, keys and values."""
    s, kinds = parts.settings, ("key", "value")
    # A window holds the token itself, so one position fewer of the past.
    before, after = (f"min(past, {window - 1})", f"min({_TOTAL}, {window})") if window else ("past", _TOTAL)
    pasts = [parts.past(kind, ("batch", kv_heads, before, width)) for kind, width in zip(kinds, head_widths)]
    sinks = [None, parts.stored("attn_sinks", "weight", (s.num_attention_heads,), ending="")] if s.has_sinks else []
    mixed, *presents = parts.node(
        "Attention",
        "attn",
        [*operands, None, *pasts, *sinks],
        [(*TOKENS, s.num_attention_heads * head_widths[1]), *[("batch", kv_heads, after, w) for w in head_widths]],
        q_num_heads=s.num_attention_heads,
        kv_num_heads=kv_heads,
        is_causal=int(s.is_causal and not s.use_bidirectional_attention),
        sliding_window=window,
    )
    for kind, present in zip(kinds, presents):
        parts.present(kind, present)
    return mixed


def _latent(parts: Parts, x: int) -> int:
    """Only the latent and the rotated key are cached. Each step expands all of them, as transformers does."""
    s = parts.settings
    heads, plain, rotated = s.num_attention_heads, s.qk_nope_head_dim, s.qk_rope_head_dim
    key_width, value_width = heads * (plain + rotated), heads * s.v_head_dim
    if s.q_lora_rank:
        low_rank = parts.norm("attn_q_a_norm", parts.project("attn_q_a", x, s.q_lora_rank, s.attention_bias))
        query = parts.project("attn_q_b", low_rank, key_width)
        if s.index_topk and not s.shares_indexer:
            parts.chosen_positions = _choose_positions(parts, x, low_rank)
    else:
        query = parts.project("attn_q", x, key_width)
    query = _rotate(parts, query, "q", heads, rotated)

    compressed = parts.project("attn_kv_a_mqa", x, s.kv_lora_rank + rotated, s.attention_bias)
    latent, position = parts.split("attn", compressed, [s.kv_lora_rank, rotated])
    latent, position = parts.norm("attn_kv_a_norm", latent), _rotate(parts, position, "k", 1, rotated)
    if s.caches_latent:
        latent, position = _extend_cache(parts, "latent", latent), _extend_cache(parts, "rotary_key", position)
    expanded = parts.project("attn_kv_b", latent, heads * plain + value_width)
    plain_key, value = parts.split("attn", expanded, [heads * plain, value_width], "split_kv")
    (key,) = parts.node(
        "Concat", "attn", [plain_key, position], [(*parts.shape(latent)[:2], key_width)], "key", axis=-1
    )
    if not s.caches_latent:
        return _attend(parts, [query, key, value], heads, (plain + rotated, s.v_head_dim), 0)
    operands, values = [query, key, value], {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": int(s.is_causal)}
    if parts.chosen_positions is not None:
        # They stand in the place of a mask.
        operands.append(parts.chosen_positions)
        values["top_k"] = s.index_topk
    return parts.node("Attention", "attn", operands, [(*TOKENS, value_width)], "", **values)[0]


def _rotate(parts: Parts, x: int, name: str, heads: int, rotated: int) -> int:
    values = {"num_heads": heads, "rotary_embedding_dim": rotated}
    return parts.same_shape("RotaryEmbedding", "attn", [x], f"rotary_{name}", **values)


def _extend_cache(parts: Parts, kind: str, new: int) -> int:
    width = parts.shape(new)[-1]
    past = parts.past(kind, ("batch", "past", width))
    (present,) = parts.node("Concat", "attn", [past, new], [("batch", _TOTAL, width)], f"cache_{kind}", axis=1)
    parts.present(kind, present)
    return present


def _choose_positions(parts: Parts, x: int, low_rank: int) -> int:
    """The indexer has small heads of its own, which share one cached key."""
    s = parts.settings
    heads, width, rotated = s.index_n_heads, s.index_head_dim, s.qk_rope_head_dim
    query = _rotate(parts, parts.project("indexer.attn_q_b", low_rank, heads * width), "index_q", heads, rotated)
    key = parts.project("indexer.attn_k", x, width)
    scale_and_bias = [parts.stored("indexer.k_norm", kind, (width,)) for kind in ("weight", "bias")]
    key = parts.same_shape("LayerNormalization", "indexer.k_norm", [key, *scale_and_bias])
    keys = _extend_cache(parts, "index_key", _rotate(parts, key, "index_k", 1, rotated))
    operands = [query, keys, parts.project("indexer.proj", x, heads, is_projection=False)]
    shape = (*TOKENS, f"min({_TOTAL}, {s.index_topk})")
    (chosen,) = parts.node(SPARSE_INDEXER, "indexer", operands, [shape], top_k=s.index_topk, is_causal=int(s.is_causal))
    parts.graph.tensors[chosen].dtype = "int32"
    return chosen
