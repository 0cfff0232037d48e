"""Operators of OpenVINO, Core ML and StableHLO that neither ONNX nor TFLite has."""

from math import prod

import numpy as np

from graphstore.ir.spec import spec_with_value
from graphstore.ops import indexing  # noqa: F401  (its rules are copied here)
from graphstore.ops.axes import like_first
from graphstore.ops.convolution import conv_rule, conv_shape, conv_signature
from graphstore.ops.onnx_schema import channels_first, image_axis_names, in_layout
from graphstore.ops.quantization import conversion_rule, scale_and_offset
from graphstore.ops.reduction import one_pass
from graphstore.ops.registry import (
    RULES,
    Cost,
    Op,
    Output,
    Signature,
    free,
    like_input,
    mark,
    nothing,
    rule,
    shapes,
    sign,
    sizes_in,
    slots,
)
from graphstore.ops.training import PRODUCT
from graphstore.ops.windows import windows_of

# The attribute `filters` orders the weight's axes, as in "taps in out".
CONV, CONV_TRANSPOSE = "graphstore::Conv", "graphstore::ConvTranspose"
# A weight from its stored form, with any scales, palette or mask as further operands. `shape` is the result's.
DECOMPRESS = "graphstore::Decompress"
FAKE_QUANTIZE = "graphstore::FakeQuantize"
GATHER_SLICES = "graphstore::GatherSlices"
DYNAMIC_SLICE = "graphstore::DynamicSlice"
# Their operands are the data, up to six weights and biases, and then the states.
RECURRENT = {name: f"graphstore::Recurrent{name}" for name in ("LSTM", "GRU", "RNN")}
RECURRENT_WEIGHTS = range(1, 7)


def _filters(op: Op) -> tuple[int, int, list[int]]:
    """The output channels, the input channels of a group, and the kernel."""
    order, kernel = op.attribute("filters").split(), list(op.input(1).shape)
    places = {name: place if place < order.index("taps") else place - len(order) for place, name in enumerate(order)}
    outputs, inputs = kernel[places["out"]], kernel[places["in"]]
    first = order.index("taps")
    return outputs, inputs, kernel[first : first + len(kernel) - 2]


@conv_rule(CONV, slots=slots(weight=(1,)))
def general_conv(op: Op) -> Cost:
    _, inputs, kernel = _filters(op)
    return Cost(macs=op.output().elements * inputs * prod(kernel))


@conv_rule(CONV_TRANSPOSE, op="ConvTranspose", slots=slots(weight=(1,)))
def general_conv_transpose(op: Op) -> Cost:
    # The zeros that dilation puts between the input's elements take no work.
    outputs, _, kernel = _filters(op)
    return Cost(macs=op.input(0).elements * outputs // op.attribute("group", 1) * prod(kernel))


@shapes(CONV)
def general_conv_shape(op: Op) -> list[Output]:
    outputs, inputs, kernel = _filters(op)
    return [(op.attribute("dtype", op.input(0).dtype), conv_shape(op, (outputs, inputs, *kernel), None))]


@shapes(CONV_TRANSPOSE)
def general_conv_transpose_shape(op: Op) -> list[Output]:
    (batch, _, *sizes), (outputs, _, kernel) = channels_first(op), _filters(op)
    spread = [
        size and (size - 1) * stride + span - before - after
        for size, span, stride, before, after in windows_of(op, sizes, kernel)
    ]
    return [(op.attribute("dtype", op.input(0).dtype), in_layout(op, [batch, outputs, *spread]))]


def _conv_signature(is_transposed: bool) -> Signature:
    def of(op: Op) -> Signature:
        return conv_signature("data weight", op.attribute("filters"), is_transposed)

    return Signature(("data", "weight"), lambda op: of(op).axes(op), lambda op: of(op).attributes(op))  # type: ignore[misc]


mark(CONV, signature=_conv_signature(False), axis_names=image_axis_names, gradient=PRODUCT)
mark(CONV_TRANSPOSE, signature=_conv_signature(True), axis_names=image_axis_names, gradient=PRODUCT)

_SCALES = slots(quantization=(1, 2, 3, 4))
conversion_rule(
    DECOMPRESS, op="DequantizeLinear", slots=_SCALES, dequantizes=True, unpacked=lambda op, slot: op.output().elements
)(scale_and_offset)


@shapes(DECOMPRESS)
def decompressed_shape(op: Op) -> list[Output]:
    dtype = op.attribute("dtype", op.input(0).dtype)
    return [
        (dtype, op.attribute("shape", None) or op.input(0).axes),
        *((s.dtype, s.shape) for s in op.inputs[1:2] if s),
    ]


@conversion_rule(FAKE_QUANTIZE, slots=_SCALES)
def fake_quantize(op: Op) -> Cost:
    return scale_and_offset(op) + scale_and_offset(op)


shapes(FAKE_QUANTIZE)(like_input)
sign([DECOMPRESS, FAKE_QUANTIZE], "data", like_first)

RULES[GATHER_SLICES] = RULES["Gather"].changed(signature=Signature(("data", "indices")), fold=None, check=None)
RULES[DYNAMIC_SLICE] = RULES["Slice"].changed(signature=Signature(("data",)), fold=None, check=None)


@shapes(GATHER_SLICES)
def gathered_slices_shape(op: Op) -> list[Output]:
    """As StableHLO's `gather`: the slices' axes stand at `offset_dims`, and the indices' axes around them."""
    dropped = op.attribute("collapsed_slice_dims", []) + op.attribute("operand_batching_dims", [])
    sizes = sizes_in(op, 2) if op.has_input(2) else op.attribute("slice_sizes")
    shape = [size for axis, size in enumerate(op.input(1).axes) if axis != op.attribute("index_vector_dim", 0)]
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    for axis, size in zip(op.attribute("offset_dims", []), kept, strict=True):
        shape.insert(axis, size)
    return [(op.input(0).dtype, shape)]


@shapes(DYNAMIC_SLICE)
def dynamic_slice_shape(op: Op) -> list[Output]:
    return [(op.input(0).dtype, op.attribute("sizes"))]


def _recurrent(op: Op) -> Cost:
    tokens, steps = prod(op.input(0).shape[:-1]), {"LSTM": 9, "GRU": 7, "RNN": 1}[RULES[op.costed_as].op]
    matrices = sum(op.input(slot).elements for slot in (1, 2, 4, 5) if op.has_input(slot))
    biases = sum(op.input(slot).elements for slot in (3, 6) if op.has_input(slot))
    units = op.attribute("hidden_size") * op.attribute("directions")
    return Cost(macs=tokens * matrices) + Cost(flops=tokens * (biases + steps * units))


@shapes(*RECURRENT.values())
def recurrent_shape(op: Op) -> list[Output]:
    """`layouts` names the axes of the data, then of each output: batch, seq, directions, hidden, and wide for both."""
    data, *results = op.attribute("layouts")
    sizes = dict(zip(data, op.input(0).axes)) | {"d": op.attribute("directions"), "h": op.attribute("hidden_size")}
    sizes |= {"w": op.attribute("directions") * op.attribute("hidden_size"), "1": 1}
    return [(op.input(0).dtype, [sizes[letter] for letter in layout]) for layout in results]


def _recurrent_axis_names(op: Op) -> list[str | None]:
    return [{"b": "batch", "s": "seq"}.get(letter) for letter in op.attribute("layouts")[0]]


for _name, _operator in RECURRENT.items():
    rule(_operator, op=_name, family="recurrent", layers=1, slots=slots(weight=RECURRENT_WEIGHTS))(_recurrent)
    mark(_operator, axis_names=_recurrent_axis_names)


RULES["graphstore::ScatterSlices"] = RULES["ScatterND"].changed(signature=Signature(), fold=None, check=None)
shapes("graphstore::ScatterSlices")(like_input)
rule("graphstore::Sort", op="TopK", family="reduction")(one_pass)
rule("graphstore::Iota", op="Range", family="shape")(free)
rule("graphstore::DimensionSize", op="Shape", family="shape", reads={0: nothing}, reads_only_shape=True)(free)


@shapes("graphstore::Sort")
def sorted_shapes(op: Op) -> list[Output]:
    return [(op.input(slot).dtype, op.input(slot).axes) for slot in range(len(op.inputs))]


@shapes("graphstore::Iota")
def iota_shape(op: Op) -> list[Output]:
    return [(op.attribute("dtype"), sizes_in(op, 0))]


@shapes("graphstore::DimensionSize")
def dimension_size(op: Op) -> list[Output]:
    size = op.input(0).axes[op.attribute("axis")]
    return [("int32", []) if size is None or size >= 2**31 else spec_with_value(np.array(size, np.int32))]
