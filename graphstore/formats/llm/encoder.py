"""BERT, from token ids to the outputs of its head, with the dimensions batch and seq."""

from graphstore.formats.llm.attention import attention
from graphstore.formats.llm.decoder import feed_forward
from graphstore.formats.llm.parts import TOKENS, Parts


def build_encoder(parts: Parts) -> None:
    s = parts.settings
    table, x = parts.look_up("token_embd", "input_ids", s.vocab_size)
    for part, name, rows in (
        ("token_types", "token_type_ids", s.type_vocab_size),
        ("position_embd", "position_ids", s.max_position_embeddings),
    ):
        if rows:
            x = parts.same_shape("Add", "embeddings", [x, parts.look_up(part, name, rows)[1]], f"add_{part}")
    x = parts.drop("embeddings", parts.norm("token_embd_norm", x), s.hidden_dropout_prob)
    for _ in parts.layers():
        mixed = parts.drop("", attention(parts, x), s.hidden_dropout_prob, "dropout_attention")
        x = parts.norm("attn_output_norm", parts.same_shape("Add", "", [x, mixed], "add_attention"))
        fed = feed_forward(parts, x, parts.settings.intermediate_size)
        fed = parts.drop("", fed, s.hidden_dropout_prob, "dropout_mlp")
        x = parts.norm("layer_output_norm", parts.same_shape("Add", "", [x, fed], "add_mlp"))

    if s.head in ("none", "pooler"):
        parts.output(x, "last_hidden_state")
    if s.head in ("language", "pretraining"):
        parts.output(_predictions(parts, x, table), "logits")
    if s.head in ("pooler", "sequence", "pretraining"):
        x = _pooled(parts, x)
    if s.head == "pooler":
        parts.output(x, "pooler_output")
    elif s.head == "pretraining":
        parts.output(parts.project("next_sentence", x, 2, True, is_projection=False), "seq_relationship_logits")
    elif s.head in ("sequence", "tokens", "spans"):
        part = "spans" if s.head == "spans" else "cls.output"
        parts.output(parts.project(part, x, s.num_labels, True, is_projection=False), "logits")


def _pooled(parts: Parts, x: int) -> int:
    width = parts.settings.hidden_size
    (first,) = parts.node("Slice", "pooler", [x], [("batch", width)], "first_token")
    if not parts.has("cls", "weight", True):
        return first
    return parts.same_shape("Tanh", "pooler", [parts.project("cls", first, width, True, is_projection=False)], "tanh")


def _predictions(parts: Parts, x: int, table: int) -> int:
    s = parts.settings
    x = parts.project("transform", x, s.hidden_size, True, is_projection=False)
    x = parts.norm("output_norm", parts.activate("transform", x))
    bias = parts.stored("predictions", "bias", (s.vocab_size,))
    if not s.tie_word_embeddings:
        # Untied, the decoder has a bias of its own, and the other one is idle.
        return parts.project("output", x, s.vocab_size, True, is_projection=False)
    return parts.node("Gemm", "output", [x, table, bias], [(*TOKENS, s.vocab_size)], transB=1)[0]
