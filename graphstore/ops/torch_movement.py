"""Copies, bags and searches that only torch has."""

from graphstore.ops.axes import like_first, pointwise, reshaped
from graphstore.ops.reduction import one_pass
from graphstore.ops.registry import Cost, Op, free, nothing, rule, sign, slots

rule("graphstore::Copy", op="Identity", family="movement", carries_weight=True, is_identity=True)(free)
# A reshape of a tensor whose strides do not allow a view.
rule("graphstore::CopyingReshape", op="Reshape", family="movement", carries_weight=True)(free)
rule("graphstore::Overwrite", op="Expand", family="movement", reads={0: nothing})(free)
rule("graphstore::CumMax", family="reduction")(one_pass)


def _bagged_rows(op: Op, slot: int) -> int:
    return op.input(0).bytes // op.input(0).shape[0] * op.input(1).elements


@rule("graphstore::EmbeddingBag", family="embedding", slots=slots(weight=(0,)), reads={0: _bagged_rows}, is_lookup=True)
def embedding_bag(op: Op) -> Cost:
    # Each row is folded into its bag, after any weight of its own.
    return Cost(flops=(1 + op.count_inputs(3)) * op.input(1).elements * op.input(0).shape[-1])


@rule("graphstore::SearchSorted", family="reduction")
def binary_search(op: Op) -> Cost:
    return Cost(flops=op.output().elements * op.input(0).shape[-1].bit_length())


sign("graphstore::Copy", "data", like_first)
sign("graphstore::Overwrite", "data values", pointwise)
sign("graphstore::CopyingReshape", "data", reshaped)
