"""The indexer of DeepSeek's sparse attention, which chooses the positions that each query attends to."""

from graphstore.ops.attention import allowed_pairs
from graphstore.ops.registry import Cost, Op, Output, rule, shapes, sign

SPARSE_INDEXER = "graphstore::SparseIndexer"


@rule(SPARSE_INDEXER, family="attention", layers=2)
def sparse_indexer(op: Op) -> Cost:
    """Takes queries of [batch, seq, heads * width], keys of [batch, length, width] and a weight for each head.

    A kernel sums over the heads as it goes, so their scores are never in memory.
    """
    (batch, steps, heads), (_, length, width) = op.input(2).shape, op.input(1).shape
    pairs = batch * allowed_pairs(op, steps, length)
    # Each head's score is scaled, rectified and weighted. Choosing the best takes a comparison for each sum.
    return Cost(macs=pairs * heads * (width + 1)) + Cost(flops=pairs * (2 * heads + 1))


@shapes(SPARSE_INDEXER)
def chosen_positions(op: Op) -> list[Output]:
    length = op.input(1).axes[1]
    return [("int32", [*op.input(0).axes[:2], None if length is None else min(length, op.attribute("top_k"))])]


sign(SPARSE_INDEXER, "query key head_weights")
