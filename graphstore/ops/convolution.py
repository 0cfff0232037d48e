"""Convolutions, dense and with padded taps counted."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from graphstore.ir.spec import Shape
from graphstore.ops.axes import numbered, rank_of
from graphstore.ops.matmul import extras
from graphstore.ops.onnx_schema import channels_first, image_axis_names, in_layout, is_channels_last
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Layout,
    MismatchError,
    Op,
    Output,
    Signature,
    UnknownError,
    expect_multiple,
    expect_shape,
    mark,
    microsoft,
    nchwc,
    rule,
    shapes,
    slots,
    traits_of,
)
from graphstore.ops.sampling import BILINEAR_FLOPS
from graphstore.ops.training import PRODUCT
from graphstore.ops.windows import Window, convolved, pads_to_same, window_attributes, windows_of

conv_rule = partial(rule, op="Conv", family="convolution", layers=1)


def _filtered(op: Op, filter_slot: int) -> Cost:
    return Cost(macs=op.output().elements * prod(op.input(filter_slot).shape[1:]))


@conv_rule(*nchwc("Conv"), slots=slots(weight=(1, 2)))
@conv_rule("Conv", *microsoft("FusedConv", "NhwcConv", "NhwcFusedConv"), slots=slots(weight=(1, 2)))
def conv(op: Op) -> Cost:
    return _filtered(op, 1) + extras(op, 2, 3)


@conv_rule("ConvInteger", slots=slots(weight=(1,), quantization=(2, 3)))
def integer_conv(op: Op) -> Cost:
    return _filtered(op, 1)


@conv_rule("QLinearConv", *microsoft("QLinearConv"), slots=slots(weight=(3, 8), quantization=(1, 2, 4, 5, 6, 7)))
def quantized_conv(op: Op) -> Cost:
    return _filtered(op, 3) + extras(op, 8)


@conv_rule("CausalConvWithState", *microsoft("CausalConvWithState"), slots=slots(weight=(1, 2), buffer=(3,)))
def causal_conv(op: Op) -> Cost:
    steps = op.count_inputs(2) + (0 if op.attribute("activation", "none") == "none" else 1)
    return _filtered(op, 1) + Cost(flops=steps * op.output().elements)


@conv_rule("ConvTranspose", op="ConvTranspose", slots=slots(weight=(1, 2)))
def conv_transpose(op: Op) -> Cost:
    # Each input element is spread through the filters of its group, so the work follows the input.
    return Cost(macs=op.input(0).elements * prod(op.input(1).shape[1:])) + extras(op, 2)


@conv_rule("DeformConv", op="DeformConv", slots=slots(weight=(1, 3)))
def deformable_conv(op: Op) -> Cost:
    filters = op.input(1).shape
    samples = op.output().elements // filters[0] * op.input(0).shape[1] * prod(filters[2:])
    return _filtered(op, 1) + extras(op, 3) + Cost(flops=samples * (BILINEAR_FLOPS + op.count_inputs(4)))


def conv_shape(op: Op, filters: Sequence[int | None], bias_slot: int | None = 2) -> Shape:
    """`filters` is in ONNX's order: outputs, inputs of one group, then the kernel."""
    batch, channels, *sizes = channels_first(op)
    outputs, inputs, *kernel = filters
    group = op.attribute("group", 1)
    if channels is not None and inputs is not None and channels != inputs * group:
        raise MismatchError(f"the filters expect {inputs * group} channels, not {channels}")
    expect_multiple(outputs, group, "the number of filters")
    if bias_slot is not None:
        expect_shape(op, bias_slot, outputs)
    windows = windows_of(op, sizes, _kernel(op, kernel))
    return in_layout(op, [batch, outputs, *(convolved(op, window) for window in windows)])


def _kernel(op: Op, stored: Sequence[int | None]) -> list[int]:
    kernel = op.attribute("kernel_shape", None) or list(stored)
    if None in kernel:
        raise UnknownError
    if len(kernel) != len(stored) or any(size not in (None, taps) for size, taps in zip(stored, kernel)):
        raise MismatchError(f"kernel_shape is {kernel}, which is not that of the filters")
    return kernel


def _typed(dtype: str | None, shape: Callable[[], Shape]) -> list[Output]:
    try:
        return [(dtype, shape())]
    except UnknownError:
        return [(dtype, None)]


@shapes("Conv", *microsoft("FusedConv"))
def plain_conv_shape(op: Op) -> list[Output]:
    return _typed(op.input(0).dtype, lambda: conv_shape(op, op.input(1).axes))


@shapes("ConvInteger")
def integer_conv_shape(op: Op) -> list[Output]:
    return _typed("int32", lambda: conv_shape(op, op.input(1).axes, None))


@shapes("QLinearConv", *microsoft("QLinearConv"))
def quantized_conv_shape(op: Op) -> list[Output]:
    return _typed(op.input(7).dtype, lambda: conv_shape(op, op.input(3).axes, 8))


@shapes(*microsoft("NhwcConv", "NhwcFusedConv"))
def nhwc_conv_shape(op: Op) -> list[Output]:
    filters = op.input(1).axes
    return [(op.input(0).dtype, conv_shape(op, (filters[0], filters[-1], *filters[1:-1])))]


@shapes(*nchwc("Conv"))
def blocked_conv_shape(op: Op) -> list[Output]:
    # The channels of the input and of the filters are each padded to whole blocks, so they need not match.
    outputs, _, *kernel = op.input(1).axes
    return [(op.input(0).dtype, conv_shape(op, (outputs, None, *kernel)))]


def _spread(op: Op, window: Window, extra: int) -> int | None:
    size, span, stride, before, after = window
    if size is None:
        return None
    whole = (size - 1) * stride + span + extra
    # SAME only ever crops, so a kernel shorter than its stride gives less than size x stride.
    result = min(whole, size * stride) if pads_to_same(op) else whole - before - after
    if result < 1:
        raise MismatchError("the pads leave no output")
    return result


def _transposed_shape(op: Op) -> Shape:
    batch, channels, *sizes = op.input(0).axes
    inputs, per_group, *kernel = op.input(1).axes
    if None not in (channels, inputs) and channels != inputs:
        raise MismatchError(f"the filters expect {inputs} channels, not {channels}")
    expect_multiple(inputs, op.attribute("group", 1), "the number of channels")
    outputs = per_group and per_group * op.attribute("group", 1)
    expect_shape(op, 2, outputs)
    windows = windows_of(op, sizes, _kernel(op, kernel))
    if stated := op.attribute("output_shape", None):
        return batch, outputs, *stated[-len(sizes) :]
    extra = op.attribute("output_padding", None) or [0] * len(sizes)
    return batch, outputs, *(_spread(op, window, more) for window, more in zip(windows, extra, strict=True))


@shapes("ConvTranspose")
def conv_transpose_shape(op: Op) -> list[Output]:
    return _typed(op.input(0).dtype, lambda: _transposed_shape(op))


@shapes(*microsoft("CausalConvWithState"))
def causal_conv_shape(op: Op) -> list[Output]:
    data, filters = op.input(0), op.input(1).shape
    batch, *others = data.axes
    held = op.attribute("state_length", 0) or (filters[-1] - 1) * op.attribute("dilation", 1)
    if selected := op.attribute("input_channels", 0):
        others[-1] = selected
    is_last, state_is_last = op.attribute("channels_last", 0), op.attribute("state_channels_last", -1)
    channels = others[1:] if is_last else others[:1]
    if None not in channels and prod(size or 0 for size in channels) != filters[0]:
        raise MismatchError(f"the filters expect {filters[0]} channels")
    expect_shape(op, 1, None, 1, *filters[2:])
    expect_shape(op, 2, filters[0])
    if is_last if state_is_last < 0 else state_is_last:
        state = [batch, held, *channels]
    else:
        state = [batch, filters[0], *([] if is_last else others[1:-1]), held]
    if window := op.attribute("state_window", 0):
        state.insert(0, window)
    expect_shape(op, 3, *state)
    update = [batch, op.attribute("state_update_capacity", 0), filters[0]]
    return [(data.dtype, shape) for shape in ([batch, *others], state, update)]


mark("Conv", "ConvInteger", "QLinearConv", "ConvTranspose", "DeformConv", *nchwc("Conv"), axis_names=image_axis_names)
mark(*microsoft("FusedConv", "NhwcConv", "NhwcFusedConv", "QLinearConv"), axis_names=image_axis_names)
mark("ConvInteger", awaits_scale=True)


_FLOAT_CONVOLUTIONS = ["Conv", "CausalConvWithState", *microsoft("FusedConv", "NhwcConv", "NhwcFusedConv")]
mark(*_FLOAT_CONVOLUTIONS, gradient=PRODUCT)
mark("ConvTranspose", gradient=PRODUCT)


def conv_signature(operands: str, filters: str, is_transposed: bool = False) -> Signature:
    """`filters` orders the weight's axes: `out`, `in`, `taps` for the kernel's, and `_` for one of size 1."""
    return Signature(
        tuple(operands.split()),
        partial(_conv_axes, filters=filters),
        partial(_conv_attributes, filters=filters, is_transposed=is_transposed),
    )


def _filter_layout(op: Op, filters: str) -> tuple[int, Layout]:
    slot = traits_of(op.costed_as).signature.operands.index("weight")
    return slot, filters.replace("taps", " ".join(numbered(rank_of(op, slot) - 2, "tap"))).split()


def _group_count(op: Op, filters: str) -> int:
    return channels_first(op)[1] or 1 if "_" in filters else op.attribute("group", 1)


def _conv_axes(op: Op, filters: str) -> Axes:
    slot, weight = _filter_layout(op, filters)
    taps, groups = [name for name in weight if name.startswith("tap")], _group_count(op, filters)
    channels = {"in": "in", "out": "out"}
    sizes = {}
    if groups > 1:
        channels = {"in": "group*in", "out": "group*out"}
        sizes = {"group": groups, "in": op.input(0).shape[in_layout(op, range(rank_of(op))).index(1)] // groups}
        sizes["out"] = op.output().shape[in_layout(op, range(rank_of(op))).index(1)] // groups
        outermost = "in" if weight[0] == "in" else "out"
        weight = [channels[name] if name == outermost else name for name in weight]
    data, result = (in_layout(op, ["batch", channels[side], *["_"] * len(taps)]) for side in ("in", "out"))
    names = traits_of(op.costed_as).signature.operands[: len(op.inputs)]
    layouts = {"data": data, "bias": [channels["out"]], "residual": result, names[slot]: weight}
    counts = {"group": "group"} if "group" in op.attributes else {}
    return Axes([layouts.get(name) for name in names], [result], ["in", *taps], sizes=sizes, counts=counts)


def _conv_attributes(op: Op, filters: str, is_transposed: bool) -> Described:
    slot, weight = _filter_layout(op, filters)
    sizes = dict(zip(weight, op.input(slot).shape))
    groups = _group_count(op, filters)
    is_inputs_first = weight[0] == "in"
    yield "group", groups
    yield "in_channels", sizes.get("in", 1) * (1 if is_inputs_first else groups)
    yield "out_channels", sizes["out"] * (groups if is_inputs_first else 1)
    spatial = (op.outputs if is_transposed else op.inputs)[0]
    image = spatial.shape if spatial and spatial.shape else (None,) * len(weight)
    kernel = [size for name, size in sizes.items() if name.startswith("tap")]
    yield from window_attributes(op, image[1:-1] if is_channels_last(op) else image[2:], kernel)


_SCALED = "data data_scale data_zero_point weight weight_scale weight_zero_point scale zero_point bias"
for _names, _operands, _filters in (
    (["Conv", *microsoft("FusedConv"), *nchwc("Conv")], "data weight bias residual", "out in taps"),
    (microsoft("NhwcConv", "NhwcFusedConv"), "data weight bias residual", "out taps in"),
    (["ConvInteger"], "data weight data_zero_point weight_zero_point", "out in taps"),
    (["QLinearConv", *microsoft("QLinearConv")], _SCALED, "out in taps"),
    (["DeformConv"], "data weight offsets bias mask", "out in taps"),
):
    mark(*_names, signature=conv_signature(_operands, _filters))
mark("ConvTranspose", signature=conv_signature("data weight bias", "in out taps", is_transposed=True))
