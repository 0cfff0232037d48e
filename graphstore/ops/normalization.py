"""Normalisations and softmax, by the passes that they make over each element."""

from collections.abc import Sequence
from functools import partial
from math import prod

from graphstore.ir.spec import Spec, spec_of
from graphstore.ops.axes import UNRELATED, along, axis_of, numbered, rank_of
from graphstore.ops.indexing import selected_rows
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Gradient,
    MismatchError,
    Op,
    Output,
    expect_broadcast,
    expect_multiple,
    expect_shape,
    like_input,
    mark,
    microsoft,
    rule,
    shapes,
    sign,
    slots,
    traits_of,
)
from graphstore.ops.training import FROM_INPUTS, FROM_OUTPUT

LAYER_NORM_FLOPS = 5
# Square, sum, divide, scale.
RMS_NORM_FLOPS = 4
# Maximum, subtract, exponential, sum, divide.
SOFTMAX_FLOPS = 5

norm_rule = partial(rule, family="normalization")
_AFFINE = slots(weight=(1, 2))


def _per_element(op: Op, flops: int) -> Cost:
    return Cost(flops=flops * op.output().elements)


@norm_rule("LayerNormalization", "InstanceNormalization", "GroupNormalization", slots=_AFFINE)
@norm_rule("MeanVarianceNormalization")
@norm_rule(*microsoft("GroupNorm"), op="GroupNormalization", slots=_AFFINE)
@norm_rule(*microsoft("SkipGroupNorm"), op="GroupNormalization", slots=slots(weight=(1, 2, 4)))
def layer_normalization(op: Op) -> Cost:
    fused = op.count_inputs(3, 4) + op.attribute("activation", 0)
    return _per_element(op, LAYER_NORM_FLOPS + fused)


@norm_rule("RMSNormalization", "SimplifiedLayerNormalization", op="RMSNormalization", slots=_AFFINE)
def rms_normalization(op: Op) -> Cost:
    return _per_element(op, RMS_NORM_FLOPS)


@norm_rule(*microsoft("GatedRMSNorm"), op="RMSNormalization", slots=slots(weight=(1,)))
def gated_rms_normalization(op: Op) -> Cost:
    return _per_element(op, RMS_NORM_FLOPS + 2)


@norm_rule(*microsoft("SkipLayerNormalization"), op="LayerNormalization", slots=slots(weight=(2, 3, 4)))
def skip_layer_normalization(op: Op) -> Cost:
    return _per_element(op, LAYER_NORM_FLOPS + 1 + op.count_inputs(4))


@norm_rule(*microsoft("SkipSimplifiedLayerNormalization"), op="RMSNormalization", slots=slots(weight=(2, 3)))
def skip_rms_normalization(op: Op) -> Cost:
    return _per_element(op, RMS_NORM_FLOPS + 1 + op.count_inputs(3))


@rule(
    *microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization"),
    op="EmbedLayerNormalization",
    family="embedding",
    slots=slots(weight=range(2, 7), quantization=range(8, 18)),
    reads=dict.fromkeys((2, 3, 4), selected_rows),
)
def embed_layer_normalization(op: Op) -> Cost:
    return _per_element(op, LAYER_NORM_FLOPS + 1 + op.count_inputs(4))


@norm_rule("BatchNormalization", slots=slots(weight=(1, 2), buffer=(3, 4)))
def batch_normalization(op: Op) -> Cost:
    # At inference the statistics fold into one scale and one shift.
    return _per_element(op, LAYER_NORM_FLOPS if op.attribute("training_mode", 0) else 2)


@norm_rule("LpNormalization")
def lp_normalization(op: Op) -> Cost:
    return _per_element(op, 3)


@norm_rule("LRN")
def local_response_normalization(op: Op) -> Cost:
    # A square, a sum over the window, then scale, bias, power and divide.
    return _per_element(op, op.attribute("size") + 5)


@rule("Softmax", "LogSoftmax", family="activation")
@rule(*microsoft("QLinearSoftmax"), op="Softmax", family="activation", slots=slots(quantization=range(1, 5)))
def softmax(op: Op) -> Cost:
    return _per_element(op, SOFTMAX_FLOPS)


@rule(*microsoft("BiasSoftmax"), op="Softmax", family="activation")
def bias_softmax(op: Op) -> Cost:
    return _per_element(op, SOFTMAX_FLOPS + 1)


@shapes(*microsoft("SkipGroupNorm"))
def skip_group_norm_shape(op: Op) -> list[Output]:
    return like_input(op) * 2


@shapes(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_layer_normalization_shape(op: Op) -> list[Output]:
    statistics = ("float32", [*op.input(0).axes[:-1], 1])
    return [*like_input(op), statistics, statistics, *like_input(op)]


@shapes(*microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization"))
def embed_layer_normalization_shape(op: Op) -> list[Output]:
    dtype = op.input(8 if "QEmbed" in op.costed_as else 2).dtype
    hidden = (dtype, [*op.input(0).axes, op.input(2).axes[-1]])
    return [hidden, ("int32", op.input(0).axes[:1]), hidden]


@shapes("SimplifiedLayerNormalization")
def simplified_layer_normalization_shape(op: Op) -> list[Output]:
    shape = op.input(0).axes
    kept = shape[: op.attribute("axis", -1)]
    return [(op.input(1).dtype, shape), ("float32", kept + (1,) * (len(shape) - len(kept)))]


shapes("GroupNormalization", "MeanVarianceNormalization")(like_input)
shapes(*microsoft("BiasSoftmax", "GroupNorm", "QLinearSoftmax", "GatedRMSNorm"))(like_input)


def _check_channels(op: Op) -> None:
    if op.attribute("spatial", 1) and len(op.input(0).axes) > 1:
        for slot in range(1, len(op.inputs)):
            expect_shape(op, slot, op.input(0).axes[1])


def _check_affine(op: Op) -> None:
    for slot in range(1, len(op.inputs)):
        # Runtimes also take the normalised axes flattened.
        if op.has_input(slot) and op.input(slot).elements != prod(op.input(0).shape[op.attribute("axis", -1) :]):
            expect_broadcast(op, slot, op.input(0).axes)


def _check_skip(op: Op) -> None:
    for slot in range(1, len(op.inputs)):
        expect_broadcast(op, slot, (None, *op.input(0).axes[-2:]))


def _check_groups(op: Op) -> None:
    expect_multiple(op.input(0).axes[1], op.attribute("num_groups"), "the number of channels")


def _check_positions(op: Op) -> None:
    length, rows = op.input(0).shape[1], op.input(3).shape[0]
    if length > rows and not op.has_input(8):
        raise MismatchError(f"the position table has {rows} rows, not {length}")


mark("BatchNormalization", "InstanceNormalization", check=_check_channels)
mark("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", check=_check_affine)
mark(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), check=_check_skip)
mark("GroupNormalization", check=_check_groups)
mark(*microsoft("EmbedLayerNormalization"), check=_check_positions)

mark("Softmax", "LogSoftmax", gradient=FROM_OUTPUT)


def _first_normalised(op: Op) -> int:
    return (
        rank_of(op) - len(op.attribute("normalized_shape", ()))
        if "normalized_shape" in op.attributes
        else axis_of(op, -1)
    )


def _norm_axes(op: Op) -> Axes:
    """A scale that is shorter than the last axis, or has an axis more, shows that each head is normalised apart."""
    first, slot = _first_normalised(op), traits_of(op.costed_as).signature.operands.index("scale")
    width = op.input(0).axes[-1]
    scale = op.input(slot).shape if op.has_input(slot) else (width,)
    if width and (groups := op.attribute("num_groups", 1)) > 1:
        layout, sizes = [*numbered(first), "group*d"], {"group": groups, "d": width // groups}
        return Axes([layout, layout[-1:]], [layout], whole=["d"], sizes=sizes, counts={"num_groups": "group"})
    if first < rank_of(op) - 1 or not width or not scale or scale[-1] in (1, width, None):
        return along(op, range(first, rank_of(op)))
    layout, head = [*numbered(first), "head*d"], scale[-1] or 1
    own = ["head", "d"][-len(scale) :]
    inputs = [layout if spec and spec.shape == op.input(0).axes else own for spec in op.inputs]
    return Axes(inputs, [layout], whole=["d"], sizes={"head": width // head, "d": head})


def _norm_attributes(op: Op) -> Described:
    yield "axis", _first_normalised(op)
    yield "epsilon", op.attribute("epsilon", op.attribute("eps", 1e-5))


def _channel_axes(op: Op) -> Axes:
    layout = ["batch", "channel", *numbered(rank_of(op) - 2)]
    return Axes([layout, *[["channel"]] * (len(op.inputs) - 1)], [layout], whole=["batch", *layout[2:]])


def _skip_norm_axes(op: Op) -> Axes:
    found = _norm_axes(op)
    layout = found.outputs[0] or ()
    statistics = [*layout[:-1], UNRELATED]
    return found._replace(outputs=[layout, statistics, statistics, layout][: len(op.outputs)])


sign(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization", "data scale bias", _norm_axes, _norm_attributes
)
sign(microsoft("GatedRMSNorm"), "data scale gate", _norm_axes, _norm_attributes)
sign(
    microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    "data residual scale bias data_bias",
    _skip_norm_axes,
    _norm_attributes,
)
sign("BatchNormalization InstanceNormalization", "data scale bias mean variance", _channel_axes)
sign("GroupNormalization", "data scale bias", None, lambda op: [("num_groups", op.attribute("num_groups"))])
sign("Softmax LogSoftmax", "data", lambda op: along(op, [axis_of(op, -1)]), lambda op: [("axis", axis_of(op, -1))])


def _written_out_norm_keeps(op: Op, slots: Sequence[int]) -> list[Spec]:
    """transformers normalises a float32 copy, and casts the result back before it scales it."""
    data = op.input(0)
    copies = [spec_of("float32", data.axes)] if 0 in slots and data.dtype != "float32" else []
    return copies + ([spec_of(data.dtype, data.axes)] if 1 in slots else [])


_WRITTEN_OUT_NORM = Gradient(
    saves=lambda op, slot: [0, 1] if slot == 0 and op.input(0).dtype == "float32" else [1],
    keeps=_written_out_norm_keeps,
    scratch=lambda op: [spec_of("float32", (3, *op.input(0).axes))],
)
mark("RMSNormalization", "SimplifiedLayerNormalization", gradient=FROM_INPUTS._replace(eager=_WRITTEN_OUT_NORM))
