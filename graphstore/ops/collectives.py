"""What ranks exchange. `link_bytes` is what each sends, in a ring.

A collective has the attribute `ranks`, and `stride`: how far apart their cards are in the order of all cards. It may
carry several tensors at once. Parts are padded to one size, so they may add up to more than the whole.
"""

from functools import partial

from graphstore.ops.axes import numbered, rank_of, replaced
from graphstore.ops.indexing import selected_rows
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Gradient,
    MismatchError,
    Op,
    free,
    like_input,
    mark,
    rule,
    shapes,
    sign,
)
from graphstore.ops.training import saving

ALL_REDUCE = "graphstore::AllReduce"
ALL_GATHER = "graphstore::AllGather"
# Each rank already holds the whole tensor, and has changed its own part.
ALL_GATHER_IN_PLACE = "graphstore::AllGatherInPlace"
REDUCE_SCATTER = "graphstore::ReduceScatter"
# Between the stages of a pipeline.
SEND, RECEIVE = "graphstore::Send", "graphstore::Receive"
# These two send nothing, but their gradients do. A rank takes its own part of a tensor that all hold;
OWN_PART = "graphstore::OwnPart"
# or all ranks use the same tensor, each for its part of the work.
REPLICATE = "graphstore::Replicate"

collective = partial(rule, family="communication", is_pure=False)


def _others_share(op: Op, amount: int) -> int:
    return amount * (op.attribute("ranks") - 1) // op.attribute("ranks")


def _bytes_in(op: Op) -> int:
    return sum(op.input(slot).bytes for slot in range(len(op.inputs)))


def _bytes_out(op: Op) -> int:
    return sum(op.output(slot).bytes for slot in range(len(op.outputs)))


# An all-reduce is a reduce-scatter, then an all-gather.
@collective(ALL_REDUCE, is_in_place=True, sends=lambda op: _others_share(op, 2 * _bytes_in(op)))
@collective(REDUCE_SCATTER, sends=lambda op: (op.attribute("ranks") - 1) * _bytes_out(op))
def reduce(op: Op) -> Cost:
    return Cost(flops=_others_share(op, sum(op.input(slot).elements for slot in range(len(op.inputs)))))


collective(ALL_GATHER, sends=lambda op: (op.attribute("ranks") - 1) * _bytes_in(op))(free)
collective(ALL_GATHER_IN_PLACE, op="AllGather", is_in_place=True, sends=lambda op: _others_share(op, _bytes_in(op)))(
    free
)
collective(SEND, sends=_bytes_in)(free)
collective(RECEIVE)(free)
rule(OWN_PART, op="Slice", family="movement", reads={0: selected_rows}, carries_weight=True)(free)
rule(REPLICATE, op="Identity", family="movement", is_view=True)(free)
shapes(ALL_REDUCE, REPLICATE)(like_input)


def _check_parts(op: Op, is_gathering: bool) -> None:
    for slot in range(len(op.inputs)):
        part, whole = (op.input(slot), op.output(slot)) if is_gathering else (op.output(slot), op.input(slot))
        if part.elements * op.attribute("ranks") < whole.elements:
            raise MismatchError("the ranks' parts do not make up the whole")


def _exchanged_axes(op: Op) -> Axes:
    changed = [op.attribute("axis")] if "axis" in op.attributes else []
    layouts = [replaced(numbered(rank_of(op, slot), f"t{slot}a"), changed, "_") for slot in range(len(op.inputs))]
    return Axes(layouts, layouts[: len(op.outputs)])


def _received_axes(op: Op) -> Axes:
    return Axes([], [numbered(len(op.output(slot).axes), f"t{slot}a") for slot in range(len(op.outputs))])


def _group(op: Op) -> Described:
    yield from ((name, op.attribute(name)) for name in ("ranks", "stride", "axis") if name in op.attributes)


def _adjoint(operator: str) -> Gradient:
    return Gradient(saving(), adjoint=lambda op: operator)


sign(
    [ALL_REDUCE, ALL_GATHER, ALL_GATHER_IN_PLACE, REDUCE_SCATTER, SEND, OWN_PART, REPLICATE],
    "",
    _exchanged_axes,
    _group,
)
sign(RECEIVE, "", _received_axes, _group)
mark(REDUCE_SCATTER, OWN_PART, gradient=_adjoint(ALL_GATHER), check=partial(_check_parts, is_gathering=False))
mark(REPLICATE, gradient=_adjoint(ALL_REDUCE))
mark(ALL_REDUCE, gradient=_adjoint("Identity"))
# Where every rank does the same with the gathered tensor, each has the whole of its gradient already.
mark(
    ALL_GATHER,
    gradient=Gradient(saving(), adjoint=lambda op: OWN_PART if op.attribute("replicated", 0) else REDUCE_SCATTER),
    check=partial(_check_parts, is_gathering=True),
)
