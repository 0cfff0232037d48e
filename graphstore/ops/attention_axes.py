"""The one signature of the attention operators, which differ only in how they order and pack their operands."""

from typing import NamedTuple

from graphstore.ops.axes import aligned, numbered, rank_of
from graphstore.ops.registry import Axes, Described, Layout, Op, UnknownError, traits_of

# The factor of an axis that holds the heads of every sequence of the batch, with nothing to say how many each has.
BATCH_AND_HEADS = "batch_head"
_PACKED = "head*d+kv_head*d+kv_head*v"
_COUNTS = {"q_num_heads": "head", "num_heads": "head", "kv_num_heads": "kv_head"}
_ALWAYS_CAUSAL = ("GroupQueryAttention", "SparseAttention", "DecoderMaskedSelfAttention")


class Heads(NamedTuple):
    query: int
    key: int
    key_size: int
    value_size: int


def _names(op: Op) -> tuple[str, ...]:
    return traits_of(op.costed_as).signature.operands


def heads_of(op: Op) -> Heads:
    query, result = op.input(0).axes, op.output().axes
    stated = op.attribute("q_num_heads", op.attribute("num_heads", None))
    has_keys = _names(op)[1] == "key" and op.has_input(1)
    sizes: list[int | None]
    if len(query) == 5:  # [batch, query, head, 3, d]
        sizes = [query[2], query[2], query[4], query[4]]
    elif len(query) > 3 or not stated:
        heads = query[-3] if len(query) > 3 else 1
        sizes = [heads, op.input(1).axes[-3] if has_keys and len(query) > 3 else heads, query[-1], result[-1]]
    else:
        value = op.output().shape[-1] // stated
        key = op.input(0).shape[-1] // stated if has_keys or "latent" in _names(op) else value
        if widths := op.attribute("qkv_hidden_sizes", None):
            key = widths[0] // stated
        sizes = [stated, op.attribute("kv_num_heads", stated), key, value]
    known = [size for size in sizes if size]
    if len(known) < len(sizes):
        raise UnknownError
    return Heads(*known)


def window_of(op: Op) -> int:
    """0 if every earlier position is seen."""
    return max(op.attribute("sliding_window", 0) or 0, op.attribute("local_window_size", 0), 0)


def attention_attributes(op: Op) -> Described:
    is_stated = op.attribute("is_causal", 0) or op.attribute("unidirectional", 0)
    yield "is_causal", 1 if is_stated or op.costed_as.endswith(_ALWAYS_CAUSAL) else 0
    yield "sliding_window", window_of(op)
    yield from zip(("q_num_heads", "kv_num_heads", "head_size", "v_head_size"), heads_of(op))


def attention_axes(op: Op) -> Axes:
    heads, rank = heads_of(op), rank_of(op)
    is_flattened = rank == 3 and not _COUNTS.keys().isdisjoint(op.attributes)
    if rank == 5 or ("qkv_hidden_sizes" in op.attributes and heads.key_size != heads.value_size):
        raise UnknownError

    def per_head(rank: int, head: str, position: str, size: str) -> Layout:
        if rank > 3:
            return [*numbered(rank - 3, "batch"), head, position, size]
        return ["batch0", position, f"{head}*{size}"] if is_flattened else [BATCH_AND_HEADS, position, size][-rank:]

    caches = [per_head(4, "kv_head", "_", size) for size in "dv"]
    scores = [*numbered(max(rank - 3, 1), "batch"), "head", "query", "_"] if rank > 3 or is_flattened else []
    layouts: dict[str, Layout | None] = {
        "data": ["batch0", "query", "hidden"],
        "query": per_head(rank, "head", "query", "d") if op.has_input(1) else ["batch0", "query", _PACKED],
        "past_key": caches[0],
        "past_value": caches[1],
        "past": ["_", *caches[0]],
        "weight": ["hidden", _PACKED],
        "bias": [_PACKED],
        "weight_scale": [_PACKED],
        "weight_zero_point": [_PACKED],
        "sinks": ["head"],
    }
    if "latent" in _names(op):
        layouts["weight"] = ["head*up", "rank"] if op.attribute("transB", 0) else ["rank", "head*up"]
    inputs = []
    # Operands after the named ones are added to the scores, as the mask is.
    for slot, name in enumerate([*_names(op), *["mask"] * len(op.inputs)][: len(op.inputs)]):
        if name in ("key", "value") and op.has_input(slot):
            layouts[name] = per_head(rank_of(op, slot), "kv_head", "key", "d" if name == "key" else "v")
        elif name == "mask":
            is_positions = "top_k" in op.attributes
            layouts[name] = None if is_positions else _mask_layout(op, slot, scores or [BATCH_AND_HEADS, "query", "_"])
        inputs.append(layouts.get(name) if op.has_input(slot) and rank_of(op, slot) else None)
    outputs = [per_head(rank, "head", "query", "v"), *([layouts["past"]] if "past" in _names(op) else caches)]
    sizes = {"head": heads.query, "kv_head": heads.key, "d": heads.key_size, "v": heads.value_size}
    counts = {name: factor for name, factor in _COUNTS.items() if name in op.attributes}
    whole = ["query", "key", "d", "v", "up"]
    return Axes(inputs, outputs[: len(op.outputs)], summed=["hidden", "rank"], whole=whole, sizes=sizes, counts=counts)


def _mask_layout(op: Op, slot: int, scores: Layout) -> Layout | None:
    """A mask that was made for the scores under another shape has no axis in common with them."""
    layout = aligned(op, slot, scores)
    return (
        layout
        if layout and (len(layout) < 3 or op.input(slot).axes[-3] in (1, op.output().axes[-3], heads_of(op).query))
        else None
    )
