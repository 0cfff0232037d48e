"""Mixtures of experts: every expert is stored, but a token runs only the few that it is routed to."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from math import prod

from graphstore.ir.spec import Spec, spec_of
from graphstore.ops.axes import numbered, rank_of
from graphstore.ops.matmul import extras
from graphstore.ops.normalization import SOFTMAX_FLOPS
from graphstore.ops.registry import (
    Axes,
    Cost,
    Layout,
    Op,
    UnknownError,
    like_input,
    mark,
    microsoft,
    rule,
    shapes,
    sign,
    slots,
    traits_of,
)
from graphstore.ops.training import FROM_INPUTS, PRODUCT, layered_cost

# An attribute: each token chooses its experts at random, so the expected number of them is read.
UNIFORM_ROUTING = "uniform_routing"

_MATRICES = {"MoE": (2, 4, 6), "QMoE": (2, 5, 8)}
_BIASES = {"MoE": (3, 5, 7), "QMoE": (4, 7, 10)}


def _kind(op: Op) -> str:
    return op.costed_as.rpartition("::")[2]


def _share(op: Op) -> Fraction:
    return Fraction(op.attribute("k", 1), op.attribute("experts", op.input(2).shape[0]))


def held_share(op: Op, slot: int) -> Fraction:
    """The attribute `experts` counts those of all ranks. This one holds some, and gets as large a share of the rows."""
    held = op.input(slot).shape[0]
    return Fraction(held, op.attribute("experts", held))


def _unpacked(op: Op, slot: int) -> int:
    matrices = _MATRICES[_kind(op)]
    if _kind(op) == "MoE" or slot not in matrices or op.input(slot).dtype != "uint8":
        return op.input(slot).elements
    bits = op.attribute(f"fc{matrices.index(slot) + 1}_expert_weight_bits", 0)
    return op.input(slot).elements * 8 // (bits or op.attribute("expert_weight_bits", 4))


def _experts_reached(op: Op, slot: int) -> int:
    return bytes_reached(op, slot, prod(op.input(0).shape[:-1]), _share(op))


def bytes_reached(op: Op, slot: int, tokens: int, share: Fraction) -> int:
    """At most: as if no two tokens chose the same expert until all are in use. A server's is the expected number."""
    if UNIFORM_ROUTING in op.attributes and tokens > 1:
        return round(op.input(slot).bytes * (1 - float(1 - share) ** tokens))
    return int(op.input(slot).bytes * min(Fraction(1), tokens * share))


expert_rule = partial(rule, op="MoE", family="matmul", layers=2, unpacked=_unpacked, active_share=_share)


@expert_rule(*microsoft("MoE"), slots=slots(weight=range(2, 8)), reads=dict.fromkeys(range(2, 8), _experts_reached))
@expert_rule(
    *microsoft("QMoE"),
    slots=slots(weight=(2, 4, 5, 7, 8, 10), quantization=(3, 6, 9, 11, 12, 13, *range(15, 21))),
    reads=dict.fromkeys(range(2, 14), _experts_reached),
)
def mixture_of_experts(op: Op) -> Cost:
    *leading, hidden = op.input(0).shape
    tokens, chosen, experts = prod(leading), op.attribute("k", 1), op.input(2).shape[0]
    matrices = [_unpacked(op, slot) // experts for slot in _MATRICES[_kind(op)] if op.has_input(slot)]
    biases = sum(op.input(slot).elements // experts for slot in _BIASES[_kind(op)] if op.has_input(slot))
    # The activation and the gate touch each inner value once; the results are weighted and summed.
    inner_values = (sum(matrices) - matrices[1]) // hidden
    rows = int(tokens * chosen * held_share(op, 2))
    routing = tokens * SOFTMAX_FLOPS * op.attribute("experts", experts)
    macs = int(tokens * chosen * sum(matrices) * held_share(op, 2))
    return Cost(macs=macs) + Cost(flops=rows * (biases + inner_values + 2 * hidden) + routing)


def _groups_share(op: Op) -> Fraction:
    chosen = op.input(2).axes[-1]
    if not chosen or chosen == 1:
        raise UnknownError  # the rows may be tokens already repeated for each of their experts
    return Fraction(chosen, op.input(1).shape[0])


def _groups_reached(op: Op, slot: int) -> int:
    groups = op.input(1).shape[0]
    choices = op.input(2).elements if op.has_input(2) else prod(op.input(0).shape[:-1])
    return op.input(slot).bytes * min(groups, choices) // groups


@rule(
    "GroupedMatMul",
    op="MatMul",
    family="matmul",
    layers=1,
    slots=slots(weight=(1, 3)),
    reads=dict.fromkeys((1, 3), _groups_reached),
    active_share=_groups_share,
)
def grouped_matmul(op: Op) -> Cost:
    return Cost(macs=op.output().elements * op.input(0).shape[-1]) + extras(op, 3)


shapes(*microsoft("MoE", "QMoE"))(like_input)


def _inner_values(op: Op, slots: Sequence[int]) -> list[Spec]:
    """Each chosen expert keeps its input, its projections, their activation and product, and its output."""
    *leading, hidden = op.input(0).shape
    inward, outward = (op.input(slot).elements // op.input(2).shape[0] // hidden for slot in (2, 4))
    rows = int(prod(leading) * op.attribute("k", 1) * held_share(op, 2))
    return [spec_of(op.output().dtype, (rows, 2 * hidden + inward + 2 * outward))]


def _matrix_layout(op: Op, slot: int, name: str) -> Layout:
    """A matrix is [experts, outputs, inputs], unless the node or its sizes show that it is the other way round."""
    inputs, outputs = ("inner", "hidden") if name.startswith("down") else ("hidden", "inner")
    if not name.endswith("weight"):
        return ["expert", outputs, inputs][: rank_of(op, slot)]
    rows, columns = op.input(slot).shape[-2:]
    is_transposed = op.attribute("transposed", 0)
    if _kind(op) == "MoE" and rows != columns:
        is_transposed = (columns if outputs == "hidden" else rows) == op.input(0).axes[-1]
    return ["expert", inputs, outputs] if is_transposed else ["expert", outputs, inputs]


def _mixture_axes(op: Op) -> Axes:
    """The first matrix may hold both halves of a gated unit, which are split alike."""
    tokens, names = numbered(rank_of(op) - 1, "token"), traits_of(op.costed_as).signature.operands
    inputs: list[Layout | None] = [[*tokens, "hidden"], [*tokens, "_"] if rank_of(op, 1) == rank_of(op) else None]
    for slot, name in enumerate(names[2 : len(op.inputs)], 2):
        layout = _matrix_layout(op, slot, name) if op.has_input(slot) else None
        inputs.append(
            layout and [axis if name.startswith("down") or axis != "inner" else "half*inner" for axis in layout]
        )
    inner = op.input(names.index("down_weight")).shape[list(inputs[names.index("down_weight")] or ()).index("inner")]
    halves = max(op.input(2).shape[list(inputs[2] or ()).index("half*inner")] // inner, 1)
    sizes = {"half": halves, "inner": inner} if _kind(op) == "MoE" else {}
    depths = {names.index(f"{part}_weight"): "inner" if part == "down" else "hidden" for part in _PARTS}
    return Axes(inputs, [inputs[0]], summed=["expert", "inner"], whole=["hidden"], sizes=sizes, depths=depths)


def grouped_axes(op: Op) -> Axes:
    rows = numbered(rank_of(op) - 1, "row")
    result = [*numbered(len(op.output().axes) - 1, "row"), "n"]
    if rank_of(op, 1) != 3:
        raise UnknownError  # a weight's gradient
    return Axes([[*rows, "k"], ["expert", "k", "n"], None, ["expert", "n"]][: len(op.inputs)], [result], summed=["k"])


def _mixture_attributes(op: Op) -> list[tuple[str, int]]:
    return [("k", op.attribute("k", 1)), ("experts", op.attribute("experts", op.input(2).shape[0]))]


_PARTS = ("up", "down", "gate")
sign(
    microsoft("MoE"),
    "data scores " + " ".join(f"{part}_weight {part}_bias" for part in _PARTS),
    _mixture_axes,
    _mixture_attributes,
)
sign(
    microsoft("QMoE"),
    "data scores " + " ".join(f"{part}_weight {part}_scale {part}_bias" for part in _PARTS),
    _mixture_axes,
    _mixture_attributes,
)
sign("GroupedMatMul", "left right groups bias", grouped_axes)
mark(*microsoft("MoE"), gradient=FROM_INPUTS._replace(cost=layered_cost, keeps=_inner_values))
mark("GroupedMatMul", gradient=PRODUCT)
