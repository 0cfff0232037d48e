"""Conversions between floats and quantised values."""

from functools import partial

from graphstore.ops.axes import axis_of, like_first, numbered, rank_of
from graphstore.ops.registry import Axes, Cost, Op, Output, mark, microsoft, rule, shapes, sign, slots

conversion_rule = partial(rule, family="quantization", carries_weight=True)


@conversion_rule(
    "QuantizeLinear",
    "DequantizeLinear",
    *microsoft("QuantizeLinear", "DequantizeLinear"),
    slots=slots(quantization=(1, 2)),
)
def scale_and_offset(op: Op) -> Cost:
    return Cost(flops=2 * op.output().elements)


@rule("DynamicQuantizeLinear", family="quantization")
def dynamic_quantization(op: Op) -> Cost:
    # A minimum and a maximum come first.
    return Cost(flops=2 * op.input(0).elements) + scale_and_offset(op)


def _as_many_as_come_out(op: Op, slot: int) -> int:
    return op.output().elements


@conversion_rule("DequantizePacked", op="DequantizeLinear", unpacked=_as_many_as_come_out)
def dequantize_blocks(op: Op) -> Cost:
    return scale_and_offset(op)


@conversion_rule("Pack")
@conversion_rule("Unpack", unpacked=_as_many_as_come_out)
def repack(op: Op) -> Cost:
    return Cost()


def _table_elements(op: Op, slot: int) -> int:
    packed = op.input(0).dtype == "uint8"
    return op.input(0).elements * (8 // op.attribute("bits", 4) if packed else 1)


def _selected_share(op: Op, slot: int) -> int:
    return op.input(slot).bytes * op.output().elements // _table_elements(op, 0)


@rule(
    *microsoft("GatherBlockQuantized"),
    op="Gather",
    family="movement",
    slots=slots(weight=(0,), quantization=(2, 3)),
    reads=dict.fromkeys((0, 2, 3), _selected_share),
    unpacked=_table_elements,
)
def quantized_gather(op: Op) -> Cost:
    return scale_and_offset(op)


@shapes(*microsoft("GatherBlockQuantized"))
def packed_gather_shape(op: Op) -> list[Output]:
    table, axis = list(op.input(0).shape), op.attribute("gather_axis", 0)
    if op.input(0).dtype == "uint8":
        table[-1] *= 8 // op.attribute("bits", 4)
    axis = range(len(table))[axis]
    return [(op.input(2).dtype, [*table[:axis], *op.input(1).axes, *table[axis + 1 :]])]


@shapes(*microsoft("QuantizeLinear"))
def quantize_shape(op: Op) -> list[Output]:
    return [(op.input(2).dtype if op.has_input(2) else "uint8", op.input(0).axes)]


@shapes(*microsoft("DequantizeLinear"))
def dequantize_shape(op: Op) -> list[Output]:
    return [(op.input(1).dtype, op.input(0).axes)]


mark("DequantizeLinear", *microsoft("DequantizeLinear"), "Unpack", dequantizes=True)
mark("DynamicQuantizeLinear", awaits_scale=True)

mark("QuantizeLinear", *microsoft("QuantizeLinear"), "DynamicQuantizeLinear", quantizes=True)


def _scaled_axes(op: Op) -> Axes:
    """A scale is one number, one for each position of an axis, or one for each block."""
    layout = numbered(rank_of(op))

    def scale(slot: int) -> list[str] | None:
        if not op.has_input(slot) or op.input(slot).elements == 1:
            return None
        if op.attribute("block_size", 0):
            axis = axis_of(op, 1)
            return [*layout[:axis], f"block{axis}", *layout[axis + 1 :]]
        return [layout[axis_of(op, 1)]]

    if size := op.attribute("block_size", 0):
        axis = axis_of(op, 1)
        sizes = {f"block{axis}": -(-op.input(0).shape[axis] // size), "within": size}
        blocked = [*layout[:axis], f"block{axis}*within", *layout[axis + 1 :]]
        return Axes([blocked, scale(1), scale(2)][: len(op.inputs)], [blocked], sizes=sizes)
    return Axes([layout, scale(1), scale(2)][: len(op.inputs)], [layout])


_LINEAR = ["QuantizeLinear", "DequantizeLinear", *microsoft("QuantizeLinear", "DequantizeLinear")]
sign(_LINEAR, "data scale zero_point", _scaled_axes)
sign("DynamicQuantizeLinear", "data", lambda op: like_first(op)._replace(outputs=[numbered(rank_of(op))]))
