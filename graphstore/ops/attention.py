"""Attention. As written it is counted in full, whatever its mask. As served, only the pairs that the mask allows."""

from collections.abc import Sequence
from functools import partial
from math import prod

from graphstore.ir.spec import Spec, spec_of
from graphstore.ops.attention_axes import attention_attributes, attention_axes, heads_of, window_of
from graphstore.ops.axes import numbered, rank_of
from graphstore.ops.normalization import RMS_NORM_FLOPS, SOFTMAX_FLOPS
from graphstore.ops.registry import (
    Axes,
    Cost,
    Op,
    Operand,
    UnknownError,
    free,
    mark,
    microsoft,
    rule,
    sign,
    slots,
    traits_of,
)
from graphstore.ops.training import FROM_BOTH, forward_cost

# Attributes of attention as a server runs it. It computes only the scores that its causal mask allows;
SKIPS_MASKED = "skips_masked"
# and it adds the new keys and values to the cache where that lies.
UPDATES_CACHE = "updates_cache"
LATENT_ATTENTION = "graphstore::LatentAttention"
# The cache before the step. The outputs after the first hold it afterwards, in the same order.
PAST_OPERANDS = ("past", "past_key", "past_value")

attention_rule = partial(rule, op="Attention", family="attention", layers=2)
# Two products and a sum for each rotated element.
ROTARY_FLOPS = 3

rotary_rule = partial(rule, op="RotaryEmbedding", family="embedding")


def _attend(scores: int, key_head: int, value_head: int, masked: bool) -> Cost:
    """Q x K, then for each score a scaling, any mask and the softmax, then P x V."""
    each = 1 + SOFTMAX_FLOPS + (1 if masked else 0)
    return Cost(macs=scores * (key_head + value_head)) + Cost(flops=scores * each)


def _pairs(op: Op, queries: int, keys: int) -> int:
    """A query that chooses its keys has as many as a window of that length would give it."""
    return allowed_pairs(op, queries, keys, op.attribute("top_k", 0) or window_of(op))


def allowed_pairs(op: Op, queries: int, keys: int, window: int = 0) -> int:
    """The queries are the last positions of the keys. A window holds the token itself."""
    if not op.attributes.get(SKIPS_MASKED) or keys < queries:
        return queries * keys
    chunk = op.attribute("chunk_size", 0)
    start = op.attribute("position", None) if chunk else None
    start = keys - queries if start is None else start

    def up_to(length: int) -> int:
        if chunk:
            return length // chunk * _triangle(chunk) + _triangle(length % chunk)
        return _triangle(length) - (_triangle(length - window) if window and length > window else 0)

    return up_to(start + queries) - up_to(start)


def _triangle(side: int) -> int:
    return side * (side + 1) // 2


def _past_length(op: Op, slot: int) -> int:
    return op.input(slot).shape[-2] if op.has_input(slot) else 0


@attention_rule("Attention", slots=slots(buffer=(3, 4, 5)))
@attention_rule("ai.onnx.preview::FlexAttention")
def scaled_dot_product(op: Op) -> Cost:
    query, key, result = op.input(0).shape, op.input(1).shape, op.output().shape
    # Heads are an axis of their own, or, where their number is stated, flattened into the last one.
    heads = op.attribute("q_num_heads", 1) if len(query) == 3 else 1
    # In torch, one set of queries may broadcast over a batch of keys.
    scores = prod(result[:-2]) * heads * _pairs(op, query[-2], key[-2] + _past_length(op, 4))
    return _attend(scores, query[-1] // heads, result[-1] // heads, op.has_input(3))


def _projected(op: Op, past: int, masked: bool) -> Cost:
    batch, steps, hidden = op.input(0).shape
    heads, width = op.attribute("num_heads"), op.input(1).shape[1]
    key_width, _, value_width = op.attribute("qkv_hidden_sizes", None) or [width // 3] * 3
    projection = Cost(macs=batch * steps * hidden * width) + Cost(flops=batch * steps * width if op.has_input(2) else 0)
    scores = batch * heads * _pairs(op, steps, steps + past)
    return projection + _attend(scores, key_width // heads, value_width // heads, masked)


@attention_rule(
    *microsoft("Attention", "DecoderMaskedSelfAttention"),
    layers=3,
    slots=slots(weight=(1, 2), buffer=(3, 4)),
)
def projected_attention(op: Op) -> Cost:
    shared = op.attribute("past_present_share_buffer", 0) and op.has_input(6)
    return _projected(op, _stated(op, 6) if shared else _past_length(op, 4), op.has_input(3) or op.has_input(5))


@attention_rule(
    *microsoft("QAttention"),
    layers=3,
    slots=slots(weight=(1, 2), quantization=(3, 4, 6, 7)),
)
def quantized_attention(op: Op) -> Cost:
    return _projected(op, _past_length(op, 8), op.has_input(5))


def _stated(op: Op, slot: int) -> int:
    try:
        return op.input(slot).values[0]
    except UnknownError:
        raise UnknownError(f"takes its cache length from input {slot}; give it with --dim INPUT=N") from None


def _multi_head(op: Op, bias: int, masks: tuple[int, int], past: int, stated_past: int) -> Cost:
    query, heads = op.input(0).shape, op.attribute("num_heads")
    key = op.input(1).shape if op.has_input(1) else query
    key_head = query[-1] if len(query) == 5 else query[-1] // heads // (1 if op.has_input(1) else 3)
    value_head = op.output().shape[-1] // heads
    new = key[2 if len(key) == 4 else 1]
    length = new + (_stated(op, stated_past) if op.has_input(stated_past) else _past_length(op, past))
    biased = query[1] * key_head + (0 if len(key) == 4 else new * (key_head + value_head))
    cost = _attend(query[0] * heads * _pairs(op, query[1], length), key_head, value_head, any(map(op.has_input, masks)))
    return cost + Cost(flops=query[0] * heads * biased if op.has_input(bias) else 0)


@attention_rule(*microsoft("MultiHeadAttention"), slots=slots(weight=(3,), buffer=(4, 6, 7)))
def multi_head_attention(op: Op) -> Cost:
    return _multi_head(op, bias=3, masks=(4, 5), past=6, stated_past=8)


@attention_rule(*microsoft("DecoderMaskedMultiHeadAttention"), slots=slots(weight=(10,)))
def decoder_multi_head_attention(op: Op) -> Cost:
    return _multi_head(op, bias=10, masks=(3, 4), past=5, stated_past=7)


def _rows_for_tokens(op: Op, slot: int) -> int:
    """A rotary table is read only at the tokens' positions."""
    table, data = op.input(slot), op.input(0).shape
    if len(table.shape) != 2:
        return table.bytes
    return table.bytes // table.shape[0] * min(table.shape[0], data[0] * data[-2])


def _grouped(op: Op, stated_total: int, masked: bool, normalized: bool) -> Cost:
    batch, steps, width = op.output().shape
    heads = op.attribute("num_heads")
    head = width // heads
    new = op.input(1).shape[1] if op.has_input(1) else steps
    try:
        length = op.input(stated_total).values[0]
    except UnknownError:
        length = _past_length(op, 3) + new
    if op.attribute("sliding_window_cache", 0) and op.has_input(3):
        # The first new token takes the place of the oldest one in the cache.
        length = min(length, _past_length(op, 3) + new - 1)
    rotated = batch * head * (steps * heads + new * op.attribute("kv_num_heads"))
    per_element = ROTARY_FLOPS * op.attribute("do_rotary", 0) + (RMS_NORM_FLOPS if normalized else 0)
    return _attend(batch * heads * _pairs(op, steps, length), head, head, masked) + Cost(flops=rotated * per_element)


@attention_rule(
    *microsoft("GroupQueryAttention"),
    slots=slots(buffer=(3, 4, 7, 8), weight=(11, 14, 15), quantization=(12, 13)),
    reads=dict.fromkeys((7, 8), _rows_for_tokens),
)
def group_query_attention(op: Op) -> Cost:
    return _grouped(op, 6, masked=op.has_input(10), normalized=op.has_input(14))


@attention_rule(
    *microsoft("SparseAttention"),
    slots=slots(buffer=(9, 10)),
    reads=dict.fromkeys((9, 10), _rows_for_tokens),
)
def block_sparse_attention(op: Op) -> Cost:
    return _grouped(op, 7, masked=False, normalized=False)


@attention_rule(*microsoft("PackedAttention", "LongformerAttention"), layers=3, slots=slots(weight=(1, 2)))
@attention_rule(*microsoft("PackedMultiHeadAttention", "PagedAttention"), slots=slots(buffer=(8, 9)))
def ragged_attention(op: Op) -> Cost:
    raise UnknownError("attends over lengths that depend on the data")


@rule("LinearAttention", *microsoft("LinearAttention"), family="attention", layers=2, slots=slots(buffer=(3,)))
def linear_attention(op: Op) -> Cost:
    batch, steps, _ = op.input(1).shape
    key_head = op.input(0).shape[-1] // op.attribute("q_num_heads")
    state = batch * steps * key_head * op.input(2).shape[-1]
    update = op.attribute("update_rule", "gated_delta")
    # Each token writes the state and reads it with its query; the delta rule first reads it with its key.
    macs = state * (2 if "delta" in update else 1) + op.output().elements * key_head
    return Cost(macs=macs) + Cost(flops=(state if "gated" in update else 0) + op.output().elements)


@rotary_rule("RotaryEmbedding", slots=slots(buffer=(1, 2)), reads=dict.fromkeys((1, 2), _rows_for_tokens))
@rotary_rule(
    *microsoft("RotaryEmbedding", "MRotaryEmbedding"),
    slots=slots(buffer=(2, 3)),
    reads=dict.fromkeys((2, 3), _rows_for_tokens),
)
@rotary_rule(*microsoft("GemmaRotaryEmbedding"))
def rotary_embedding(op: Op) -> Cost:
    elements = sum(op.output(slot).elements for slot in range(len(op.outputs)))
    if rotated := op.attribute("rotary_embedding_dim", 0):
        shape = op.output().shape
        head = shape[-1] // (op.attribute("num_heads") if len(shape) == 3 else 1)
        elements = elements // head * rotated
    return Cost(flops=ROTARY_FLOPS * elements)


rule(*microsoft("RelativePositionBias"), family="embedding", slots=slots(weight=(0,)))(free)


mark(*microsoft("SparseAttention"), total_length_slot=7)


def _chosen_rows(op: Op, slot: int) -> int:
    """Sparse attention reads only the positions that its queries chose."""
    chosen = op.attribute("top_k", 0)
    return _cache_rows(op.input(slot), chosen * op.input(0).shape[-2]) if chosen else op.input(slot).bytes


@attention_rule(LATENT_ATTENTION, layers=3, slots=slots(weight=(1,)), reads=dict.fromkeys((2, 3), _chosen_rows))
def latent_attention(op: Op) -> Cost:
    """Takes the queries, the weight that expands the latent, the cached latent and any cached rotary key.

    The weight expands every cached position, or is absorbed into the queries and the result: whichever is cheaper.
    """
    query, heads = op.input(0), op.attribute("q_num_heads")
    batch, steps, (*_, length, rank) = query.shape[0], query.shape[-2], op.input(2).shape
    rotated = op.input(3).shape[-1] if op.has_input(3) else 0
    key_head, value_head = (side.elements // (batch * steps * heads or 1) for side in (query, op.output()))
    scores, weight = batch * heads * _pairs(op, steps, length), op.input(1).elements
    expanded = Cost(macs=batch * length * weight) + _attend(scores, key_head, value_head, False)
    absorbed = Cost(macs=batch * steps * weight) + _attend(scores, rank + rotated, rank, False)
    return min(expanded, absorbed, key=lambda cost: cost.macs)


def _cache_rows(cache: Operand, rows: int) -> int:
    length = cache.shape[-2]
    return cache.bytes * min(rows, length) // (length or 1)


def _past_read(op: Op, slot: int) -> int:
    window = window_of(op) if op.attributes.get(SKIPS_MASKED) else 0
    return _cache_rows(op.input(slot), window - 1) if window else op.input(slot).bytes


def _present_written(op: Op, slot: int) -> int:
    """A server adds the new rows to the cache where it lies."""
    present = op.output(slot)
    return _cache_rows(present, op.input(0).shape[-2]) if op.attributes.get(UPDATES_CACHE) else present.bytes


def _attention_gradient(op: Op, slots: Sequence[int]) -> Cost:
    """The scores are not kept, so their product is done again.

    It then gives the gradients of queries and keys. The values' product gives theirs and the scores'.
    """
    forward, heads = forward_cost(op), heads_of(op)
    names = traits_of(op.costed_as).signature.operands
    if "weight" in names:
        projection = op.input(0).elements * op.input(1).shape[1]
        products = projection * len({0, 1}.intersection(slots))
        forward, slots = Cost(forward.macs - projection, forward.flops - 2 * projection), (0, 1, 2)
    else:
        products, slots = 0, slots if op.has_input(1) else (0, 1, 2)
    scoring = forward.macs * heads.key_size // (heads.key_size + heads.value_size)
    mixing = forward.macs - scoring
    products += scoring * (1 + len({0, 1}.intersection(slots)))
    products += mixing * len({slot == 2 for slot in slots})
    return Cost(macs=products) + Cost(flops=2 * (forward.flops - 2 * forward.macs))


def _row_sums(op: Op, slots: Sequence[int]) -> list[Spec]:
    """The logarithm of each softmax's sum, from which the backward pass has the probabilities again."""
    return [spec_of("float32", (op.output().elements // heads_of(op).value_size,))]


def _rotary_axes(op: Op) -> Axes:
    """Its heads are an axis of their own, or are flattened into the last one."""
    if rank_of(op) != 3:
        axes = numbered(rank_of(op))
        return Axes([axes], [axes], whole=axes[-1:])
    heads, layout = op.attribute("num_heads"), ["batch", "step", "head*d"]
    sizes = {"head": heads, "d": op.input(0).shape[-1] // heads}
    return Axes([layout], [layout], whole=["d"], sizes=sizes, counts={"num_heads": "head"})


_GROUPED = "query key value past_key past_value"
_OPERANDS = {
    "Attention": "query key value mask past_key past_value lengths sinks",
    "MultiHeadAttention": "query key value bias padding mask past_key past_value past_length",
    "DecoderMaskedMultiHeadAttention": "query key value padding mask past_key past_value past_length beams order bias",
    "GroupQueryAttention": f"{_GROUPED} lengths total_length cos sin positions mask sinks",
    "SparseAttention": f"{_GROUPED} block_rows block_columns total_length lengths cos sin",
    "DecoderMaskedSelfAttention": "data weight bias padding past mask past_length",
    "com.microsoft::Attention": "data weight bias padding past mask past_length",
    "QAttention": "data weight bias data_scale weight_scale padding data_zero_point weight_zero_point past",
}
for _name, _operands in _OPERANDS.items():
    _operator = _name if _name.endswith("::Attention") or _name == "Attention" else f"com.microsoft::{_name}"
    _pasts = [slot for slot, operand in enumerate(_operands.split()) if operand in PAST_OPERANDS]
    sign(_operator, _operands, attention_axes, attention_attributes)
    mark(
        _operator,
        reads={**traits_of(_operator).traffic.reads, **dict.fromkeys(_pasts, _past_read)},
        writes=dict.fromkeys(range(1, 1 + len(_pasts)), _present_written),
        gradient=FROM_BOTH._replace(cost=_attention_gradient, keeps=_row_sums),
    )
sign(LATENT_ATTENTION, "query weight latent rotary_key positions", attention_axes, attention_attributes)
sign("RotaryEmbedding", "data cos sin positions", _rotary_axes)
sign(microsoft("RotaryEmbedding", "MRotaryEmbedding"), "data positions cos sin", _rotary_axes)
