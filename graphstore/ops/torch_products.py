"""Products that only torch has: grouped, packed, bilinear and triangular."""

from fractions import Fraction

from graphstore.ops.axes import numbered, rank_of
from graphstore.ops.experts import UNIFORM_ROUTING, bytes_reached, grouped_axes, held_share
from graphstore.ops.indexing import selected_rows
from graphstore.ops.matmul import extras, matmul, product_rule
from graphstore.ops.registry import Axes, Cost, Op, free, mark, rule, sign, slots
from graphstore.ops.training import PRODUCT


def _routed_share(op: Op) -> Fraction:
    """The rows come already repeated for each of their experts, so only a config tells how many a token takes."""
    return Fraction(op.attribute("k"), op.attribute("experts"))


def _groups_reached(op: Op, slot: int) -> int:
    """At most: as if no two rows chose the same expert until all are in use."""
    if (len(op.input(0).axes), len(op.input(1).axes)) != (2, 3):
        return op.input(slot).bytes
    groups = op.input(1).shape[0]
    if chosen := op.attribute("k", 0):
        return bytes_reached(op, slot, op.input(0).shape[0] // chosen, _routed_share(op))
    return op.input(slot).bytes * min(groups, op.input(0).shape[0]) // groups


@product_rule(
    "graphstore::GroupedMatMul",
    slots=slots(weight=(1, 3)),
    reads=dict.fromkeys((1, 3), _groups_reached),
    active_share=_routed_share,
)
def grouped_product(op: Op) -> Cost:
    left, right = op.input(0).shape, op.input(1).shape
    # In a weight's gradient the groups divide the shared axis between them.
    outputs = left[0] * right[1] if len(left) == len(right) == 2 else op.output().elements
    share = held_share(op, 1) if len(right) == 3 else 1
    return Cost(macs=int(outputs * left[-1] * share)) + extras(op, 3)


def _stack_read(op: Op, slot: int) -> int:
    is_routed = UNIFORM_ROUTING in op.attributes
    return bytes_reached(op, slot, op.input(0).shape[-2], _routed_share(op)) if is_routed else op.input(slot).bytes


# Stacked experts that are run as one batched product, and their biases, picked by each row's expert.
@product_rule(
    "graphstore::ExpertMatMul", slots=slots(weight=(0, 1)), reads={1: _stack_read}, active_share=_routed_share
)
def stacked_product(op: Op) -> Cost:
    """Every expert runs on every token, but for a server."""
    return Cost(macs=int(matmul(op).macs * (_routed_share(op) if UNIFORM_ROUTING in op.attributes else 1)))


mark("graphstore::GroupedMatMul", "graphstore::ExpertMatMul", gradient=PRODUCT)
rule("graphstore::ExpertGather", op="Gather", family="movement", reads={0: selected_rows}, active_share=_routed_share)(
    free
)


def _stacked_axes(op: Op) -> Axes:
    left = ["expert", "m", "k"][-rank_of(op) :]
    return Axes([left, ["expert", "k", "n"]], [["expert", "m", "n"]], summed=["k"])


def _picked_axes(op: Op) -> Axes:
    inner, rows = numbered(rank_of(op) - 1), numbered(rank_of(op, 1), "row")
    return Axes([["expert", *inner], rows], [[*rows, *inner]])


sign("graphstore::GroupedMatMul", "left right groups bias offsets", grouped_axes)
sign("graphstore::ExpertMatMul", "left right", _stacked_axes)
sign("graphstore::ExpertGather", "data indices", _picked_axes)


def _unpacked(op: Op, slot: int) -> int:
    depth, width = op.input(0).axes[-1], op.output().axes[-1]
    return depth * width if slot == 1 and depth and width else op.input(slot).elements


@product_rule("graphstore::PackedMatMul", slots=slots(weight=(1,), quantization=(2, 3)), unpacked=_unpacked)
def packed_product(op: Op) -> Cost:
    return matmul(op)


@rule("graphstore::Bilinear", family="matmul", layers=1, slots=slots(weight=(2, 3)))
def bilinear(op: Op) -> Cost:
    # The first input times the weight, then a dot product with the second.
    _, first, second = op.input(2).shape
    return Cost(macs=op.output().elements * (first + 1) * second) + extras(op, 3)


@rule("graphstore::TriangularSolve", family="matmul")
def triangular_solve(op: Op) -> Cost:
    # Substitution takes n^2 for each right-hand side. Like a determinant, it is no contraction.
    return Cost(flops=op.output().elements * op.input(0).shape[-1])
